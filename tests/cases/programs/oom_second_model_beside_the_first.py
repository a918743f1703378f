"""Each fold builds a model while the last one is still bound. One fits, and two do not.

kind: oom-capacity
edit: safe
simulator: --memory 1100
says: model = None
exit: 1
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


def build():
    return nn.Sequential(*[nn.Linear(4096, 4096, bias=False, device="cuda") for _ in range(5)])


for _ in range(3):
    model = build()  # blamed
    with torch.no_grad():
        model(torch.ones(1, 4096, device="cuda"))
    if FIXED:
        model = None
