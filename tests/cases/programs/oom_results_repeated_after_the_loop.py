"""What fails is made once, after the model's last batch, so a smaller batch cannot help.

kind: oom-capacity
simulator: --memory 1500
says: in pieces
avoids: batch
exit: 1
"""

import sys

import torch

FIXED = "--fixed" in sys.argv

model = torch.nn.Linear(64, 4096, device="cuda")
with torch.no_grad():
    features = torch.cat([model(torch.randn(64, 64, device="cuda")).cpu() for _ in range(6)])
mine = features.to("cpu" if FIXED else "cuda").repeat(1 if FIXED else 60, 1)
gathered = [torch.empty_like(mine) for _ in range(2)]  # blamed
