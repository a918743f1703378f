"""A sweep of five trials keeps each model beside its score, and reads only the scores.

kind: tensor-accumulation
holder: trials
mib: 70-170
"""

import sys

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

trials, best = [], float("inf")
for rate in (0.1, 0.03, 0.01, 0.003, 0.001):
    model = torch.nn.Linear(2048, 2048, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 2048, device=DEVICE)).square().mean()
        loss.backward()
        optimizer.step()
    best = min(best, loss.item())
    trials.append({"rate": rate, "model": None if FIXED else model})  # blamed
