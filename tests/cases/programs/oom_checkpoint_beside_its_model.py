"""A model fits, and the checkpoint that is loaded onto the GPU beside it does not.

kind: oom-capacity
edit: safe
simulator: --memory 640
says: map_location
avoids: batch
exit: 1
"""

import sys
import tempfile

import torch

FIXED = "--fixed" in sys.argv

model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(5)])
with tempfile.NamedTemporaryFile() as file:
    torch.save(model.state_dict(), file.name)
    model.cuda()
    weights = torch.load(file.name, map_location="cpu" if FIXED else "cuda")  # blamed
    model.load_state_dict(weights)
