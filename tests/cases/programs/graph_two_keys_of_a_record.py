"""Each step's record has two tensors with history, beside numbers that have none.

kind: graph-retained
edit: safe
holder: history
mib: 80-130
"""

import sys

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

model, history = torch.nn.Linear(8, 512, device=DEVICE), []
for step in range(24):
    output = model(torch.randn(1024, 8, device=DEVICE))
    loss, spread, peak = output.mean(), (output * 2).std(), (output * 3).amax()
    loss.backward()
    if FIXED:
        spread, peak = spread.item(), peak.item()
    history.append({"step": step, "loss": loss.item(), "spread": spread, "peak": peak})  # blamed
