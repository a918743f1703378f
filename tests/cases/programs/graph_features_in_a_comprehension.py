"""Embeds a corpus in one expression, with gradients on. Nothing allocates between the model's calls.

kind: graph-retained
says: no_grad
edit: safe
"""

import sys

import torch as th
from torch import nn

DEVICE = "cuda" if th.cuda.is_available() else "cpu"
th.manual_seed(0)

encoder = nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 4)).to(DEVICE).eval()
encoder.requires_grad_("--fixed" not in sys.argv)
batches = th.randn(80, 64, 8, device=DEVICE)
index = th.cat([encoder(batch) for batch in batches])  # blamed
print((index @ index[0]).argmax())
