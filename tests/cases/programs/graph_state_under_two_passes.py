"""A running state is carried from step to step, and two gradients are taken through each step's graph.

kind: graph-retained
holder: state
says: detach, has to stay
avoids: remove retain_graph
"""

import sys

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

state = torch.zeros(2, device=DEVICE)
for _ in range(40):
    inputs = torch.rand(2, 1 << 18, device=DEVICE, requires_grad=True)
    state = state + inputs.tanh().mean(1)  # blamed
    for output in state:
        torch.autograd.grad(output, inputs, retain_graph=True)
    if FIXED:
        state = state.detach()
