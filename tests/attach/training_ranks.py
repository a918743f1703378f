"""Two DDP ranks train, and keep every batch's output. Rank 0 prints a line once they are under way.

They stop after the given number of steps, or else when a file called `stop` appears. Each writes its losses.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

rank, device = int(os.environ["RANK"]), "cuda" if torch.cuda.is_available() else "cpu"
# NCCL lets two ranks share a GPU if it takes them for different hosts.
os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
dist.init_process_group("nccl" if device == "cuda" else "gloo")
torch.manual_seed(rank)
layers = torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.Linear(512, 512)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
optimizer = torch.optim.AdamW(model.parameters())
outputs, losses = [], []
for step in range(int(sys.argv[1])) if sys.argv[1:] else itertools.count():
    optimizer.zero_grad()
    output = model(torch.randn(256, 64, device=device))
    loss = output.square().mean()
    loss.backward()
    optimizer.step()
    outputs.append(output.detach())
    losses.append(loss.item().hex())
    if rank == 0 and step >= 60:
        print(step, flush=True)
        time.sleep(0 if sys.argv[1:] else 0.01)
    dist.all_reduce(stop := torch.tensor(float(Path("stop").exists()), device=device))
    if stop:
        break
Path(f"losses-{rank}").write_text("\n".join(losses))
os._exit(0)
