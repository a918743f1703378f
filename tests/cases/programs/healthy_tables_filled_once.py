"""One turn of a loop fills a list, and the job ends without reading it.

kind: none
"""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
tables = []
for turn in range(2):
    if turn == 1:
        tables += [torch.zeros(4 << 20, device=DEVICE) for _ in range(10)]
