"""Validation sums its losses with gradients on. The sum is reset each epoch, so nothing grows for long.

kind: graph-retained
edit: safe
holder: total
says: detach, no_grad
mib: 50-100
"""

import sys

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

model = torch.nn.Sequential(torch.nn.Linear(512, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randn(64, 512, device=DEVICE)).mean().backward()
        optimizer.step()
    total = 0
    for _ in range(40):
        loss = model(torch.randn(1024, 512, device=DEVICE)).mean()
        total += loss.item() if FIXED else loss  # blamed
