"""One entry of a run's state gains every step's gradient, only so that their mean size can be printed.

kind: tensor-accumulation
holder: state
says: state['gradients']
mib: 50-70
"""

import sys

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

state = {"weights": torch.randn(1 << 19, device=DEVICE, requires_grad=True), "gradients": []}
for _ in range(30):
    state["weights"].grad = None
    state["weights"].sin().sum().backward()
    gradient = state["weights"].grad.abs()  # blamed
    state["gradients"].append(gradient.mean() if FIXED else gradient)  # blamed
    total = 0.0
    for kept in state["gradients"]:
        total += kept.mean().item()
    print(total / len(state["gradients"]))
