"""An inference script calls `eval()` and takes that to turn autograd off. Nothing ever calls backward.

kind: grad-in-eval
edit: safe
says: no_grad|inference_mode
avoids: empty_cache
mib: 70-140
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
layers = [layer for _ in range(24) for layer in (nn.Linear(16, 16), nn.ReLU())]
upscaler = nn.Sequential(*layers).to(DEVICE).eval()
torch.set_grad_enabled(not FIXED)


def upscale(pixels):
    return upscaler(pixels).detach().cpu().numpy()  # blamed


for _ in range(10):
    print(upscale(torch.rand(65536, 16, device=DEVICE)).mean())  # blamed
