"""A new explainer is made for each picture, and its hook keeps it and its activation.

kind: tensor-accumulation
says: once, remove
avoids: empty model
mib: 60-90
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Explainer:
    def __init__(self, layer):
        self.handle = layer.register_forward_hook(self.save)  # blamed

    def save(self, layer, inputs, output):
        self.activation = output.detach().clone()


model = nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 1)).to(DEVICE)
for _ in range(20):
    explainer = Explainer(model[1])
    model(torch.randn(1024, 16, device=DEVICE)).sum().backward()
    if FIXED:
        explainer.handle.remove()
