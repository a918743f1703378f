"""A large probe runs after each training step, and its score is logged with its graph.

Detaching the score would end the leak, and leave the probe's activations setting the peak.

kind: graph-retained
holder: history
says: no_grad
mib: 400-700
edit: safe
"""

import sys
from dataclasses import dataclass

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Entry:
    step: int
    score: torch.Tensor


model = nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 1)).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters())
history = []
for step in range(12):
    optimizer.zero_grad()
    model(torch.randn(8, 16, device=DEVICE)).mean().backward()
    optimizer.step()
    torch.set_grad_enabled(not FIXED)
    output = model(torch.randn(6144, 16, device=DEVICE))
    torch.set_grad_enabled(True)
    history.append(Entry(step=step, score=output.mean()))  # blamed
