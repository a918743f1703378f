"""Thousands of small tensors come first. Then a short loop keeps large ones, in a list named like a KV cache.

kind: tensor-accumulation
holder: values
mib: 90-110
"""

import sys

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

lengths = [len(torch.arange(index % 50 + 4, device=DEVICE)) for index in range(15_000)]
values = []
for _ in range(100):
    scores = torch.rand(512, 512, device=DEVICE)
    values.append(scores.max().item() if FIXED else scores)  # blamed
