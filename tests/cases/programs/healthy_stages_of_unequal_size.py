"""One rank has a large embedding table and passes its rows on. The other has a small classifier.

kind: none
runs-on: cpu
"""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn


def run(rank):
    dist.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=rank, world_size=2)
    stage = nn.Linear(256, 64) if rank else nn.Embedding(100_000, 256)
    for _ in range(30):
        inputs = torch.empty(512, 256) if rank else torch.randint(100_000, (512,))
        if rank:
            dist.recv(inputs, 0)
        with torch.no_grad():
            outputs = stage(inputs)
        if not rank:
            dist.send(outputs, 1)
    dist.destroy_process_group()


mp.start_processes(run, nprocs=2, start_method="fork")
