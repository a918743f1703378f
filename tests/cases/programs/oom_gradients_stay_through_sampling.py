"""A generator draws a large batch of samples before each epoch. The last epoch's gradients are still there.

kind: oom-capacity
simulator: --memory 1200
holder: generator|optimizer
says: zero_grad
avoids: expandable_segments
edit: unsafe
exit: 1
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv

generator = nn.Sequential(*(nn.Linear(2048, 2048, device="cuda") for _ in range(10)))
optimizer = torch.optim.SGD(generator.parameters(), lr=0.01, foreach=False)


def train_epoch():
    for _ in range(3):
        optimizer.zero_grad()  # blamed
        generator(torch.randn(16, 2048, device="cuda")).square().mean().backward()
        optimizer.step()
    if FIXED:
        optimizer.zero_grad()


@torch.no_grad()
def sample():
    sheets = [torch.empty(4096, 2048, device="cuda") for _ in range(9)]
    for sheet in sheets:
        sheet[:16] = generator(torch.randn(16, 2048, device="cuda"))


for _ in range(2):
    sample()
    train_epoch()
