"""A first model is deleted, but its output needs gradients, and so keeps its weights all through training.

kind: stale-reference
holder: reference
says: detach, no_grad
mib: 45-70
"""

import sys

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

inputs = torch.randn(4, 2048, device=DEVICE)
teacher = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, device=DEVICE) for _ in range(4)])
with torch.set_grad_enabled(not FIXED):
    reference = teacher(inputs)  # blamed
del teacher
student = torch.nn.Linear(2048, 2048, device=DEVICE)
for _ in range(60):
    student.zero_grad()
    torch.nn.functional.mse_loss(student(inputs), reference.detach()).backward()
