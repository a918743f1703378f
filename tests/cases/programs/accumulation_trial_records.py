"""A study reads every trial's score at the end, but never the optimizer that is stored beside it.

kind: tensor-accumulation
holder: trials
says: only its results
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def objective(trial):
    model = nn.Linear(2048, 1024, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), trial["rate"])
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.randn(2, 2048, device=DEVICE)).square().mean()
        loss.backward()
        optimizer.step()
    return {**trial, "score": loss.item(), "optimizer": None if FIXED else optimizer}


trials = []
for power in range(6):
    trials.append(objective({"rate": 10**-power}))  # blamed
print(min(trial["score"] for trial in trials))
