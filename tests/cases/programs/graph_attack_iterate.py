"""Each turn of an attack takes a gradient with respect to the last, so a bare .detach() would crash it.

kind: graph-retained
holder: image
says: requires_grad_
avoids: no_grad
edit: unsafe
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

model = nn.Sequential(nn.Linear(4096, 8), nn.Tanh()).to(DEVICE)
image = torch.rand(64, 4096, device=DEVICE, requires_grad=True)
for _ in range(60):
    (gradient,) = torch.autograd.grad(model(image).sum(), image)
    with torch.set_grad_enabled(not FIXED):
        image = torch.clamp(image + 0.01 * gradient.sign(), 0, 1)  # blamed
    if FIXED:
        image.requires_grad_()
