"""One batch's scores fit. They are still bound while the next batch's are made, and two do not.

kind: oom-capacity
edit: safe
simulator: --memory 1100
holder: scores
says: scores = None
exit: 1
"""

import sys

import torch

FIXED = "--fixed" in sys.argv

head = torch.nn.Linear(64, 50_000, device="cuda")
with torch.no_grad():
    for _ in range(3):
        hidden = torch.zeros(1800, 64, device="cuda")
        scores = head(hidden)  # blamed
        print(scores.shape)
        if FIXED:
            del scores
