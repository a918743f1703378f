"""Three stages of preprocessing stay bound through training. They are one finding.

kind: stale-reference
says: del raw, del clipped, del scaled
mib: 130-150
edit: safe
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def main():
    raw = torch.randn(3000, 64 if FIXED else 4096, device=DEVICE)
    clipped = raw.clamp(-1, 1)
    scaled = clipped * 2
    data = scaled[:, :64].clone()
    model = nn.Linear(64, 4, device=DEVICE)
    for batch in data.split(30):
        model(batch).square().mean().backward()


main()
