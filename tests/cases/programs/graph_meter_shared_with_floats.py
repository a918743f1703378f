"""One meter class averages both times, which are floats, and an error that has a graph.

kind: graph-retained
edit: safe
holder: errors
mib: 60-110
"""

import sys
import time

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Average:
    def __init__(self):
        self.sum, self.count = 0, 0

    def update(self, value, weight=1):
        self.sum += value * weight  # blamed
        self.count += weight


model, errors, seconds = torch.nn.Linear(8, 512, device=DEVICE), Average(), Average()
for _ in range(40):
    began, batch = time.time(), torch.randn(1024, 8, device=DEVICE)
    output = model(batch)
    output.mean().backward()
    error = (output - 1).abs().mean()
    errors.update(error.item() if FIXED else error, batch.size(0))
    seconds.update(time.time() - began)
