"""Under DDP on 16 GiB cards, this model fits its first step and runs out of memory in its second."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
with torch.device("cuda"):
    network = nn.Sequential(*(nn.Sequential(nn.Linear(4096, 4096), nn.Tanh()) for _ in range(32)))
model = DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for _ in range(3):
    loss = model(torch.randn(9216, 4096, device="cuda")).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
