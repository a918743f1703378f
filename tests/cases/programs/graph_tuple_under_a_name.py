"""What is stored is a name, and only the census shows that it stands for a tuple.

kind: graph-retained
holder: states
says: detach
edit: safe
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

cell = nn.LSTMCell(8, 1024).to(DEVICE).requires_grad_(not FIXED)
states = []
for _ in range(40):
    state = cell(torch.randn(64, 8, device=DEVICE))
    states.append(state)  # blamed
hidden, memory = states[-1]
