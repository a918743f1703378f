"""Keeps every loss, and trains on the latest now and then. Detaching what is stored would crash it.

kind: graph-retained
holder: losses
says: directly
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

model = nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 4)).to(DEVICE)
losses = []
for step in range(1, 81):
    losses.append(model(torch.randn(64, 8, device=DEVICE)).square().mean())  # blamed
    if step % 10 == 0:
        losses[-1].backward()
    if FIXED:
        losses.clear()
