"""A deep teacher labels each batch with autograd on, and only its result is detached.

The student's backward pass runs in every step, but never reaches what the teacher saved.

kind: grad-in-eval
edit: safe
says: no_grad|inference_mode|requires_grad
avoids: empty_cache
mib: 70-140
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
teacher = nn.Sequential(*[layer for _ in range(24) for layer in (nn.Linear(16, 16), nn.ReLU())]).to(DEVICE)
teacher.requires_grad_(not FIXED)
student = nn.Linear(16, 16, device=DEVICE)
optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
for _ in range(10):
    points = torch.rand(65536, 16, device=DEVICE)
    targets = teacher(points).detach()  # blamed
    optimizer.zero_grad()
    nn.functional.mse_loss(student(points), targets).backward()
    optimizer.step()
