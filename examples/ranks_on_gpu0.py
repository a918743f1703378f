"""Each rank moves its model to its own GPU, and yet nvidia-smi lists all of them on GPU 0."""

import os

import torch
import torch.distributed as dist
from torch import nn

local_rank = int(os.environ["LOCAL_RANK"])
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
model = nn.Linear(4096, 4096).to(device)

with torch.no_grad():
    for _ in range(20):
        score = model(torch.randn(1024, 4096, device=device)).mean()
        torch.cuda.synchronize()
        dist.all_reduce(score)
dist.destroy_process_group()
