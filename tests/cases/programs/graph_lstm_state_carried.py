"""A recurrent cell's pair of states is carried on undetached, and retain_graph=True silences the error.

kind: graph-retained
edit: unsafe
holder: state
says: detach, retain_graph
avoids: state[*]
"""

import sys

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

drive = torch.nn.Linear(4, 512, device=DEVICE)
state = (torch.zeros(1024, 512, device=DEVICE), torch.zeros(1024, 512, device=DEVICE))


def cell(inputs, state):
    memory = state[1] + drive(inputs).sigmoid()
    return memory.tanh(), memory


for _ in range(16):
    state = cell(torch.randn(1024, 4, device=DEVICE), state)  # blamed
    state[0].mean().backward(retain_graph=not FIXED)  # blamed
    if FIXED:
        state = tuple(part.detach() for part in state)
