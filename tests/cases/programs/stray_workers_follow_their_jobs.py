"""Two workers render scenes, and each scene says which GPU it is for. Both end up with a context on both.

kind: stray-context
gpus: 2
says: one GPU
avoids: map_location, empty_cache
mib: 500-700
"""

import sys
import time

import torch
import torch.multiprocessing as mp

FIXED = "--fixed" in sys.argv


def render(gpu):
    canvas = torch.zeros(512, 512, device=f"cuda:{gpu}")  # blamed
    for _ in range(10):
        canvas = canvas.cos()
        time.sleep(0.05)


def work(worker, both):
    for scene in range(4):
        render(worker if FIXED else (worker + scene) % 2)
    both.wait()


mp.start_processes(work, (mp.get_context("fork").Barrier(2),), nprocs=2, start_method="fork")
