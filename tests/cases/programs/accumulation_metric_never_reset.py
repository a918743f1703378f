"""A metric that stores every prediction is computed each epoch, and never reset.

kind: tensor-accumulation
runs-on: cpu
holder: average
says: average.reset()
edit: unsafe
mib: 60-100
"""

import sys

import torch
from torchmetrics import CatMetric

FIXED = "--fixed" in sys.argv

model, average = torch.nn.Linear(8, 512), CatMetric(nan_strategy="disable")
for _ in range(4):
    for _ in range(10):
        output = model(torch.randn(1024, 8))
        output.mean().backward()
        average.update(output.detach())
    average.compute().mean()
    if FIXED:
        average.reset()
