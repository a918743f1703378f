"""A worker is started with a table on the GPU, and needs only its length.

kind: stray-context
gpus: 1
says: plain values
"""

import sys

import torch
import torch.multiprocessing as mp

FIXED = "--fixed" in sys.argv


def count(table):
    total = 0
    for row in range(len(table)):
        total += row
    print(total)


if __name__ == "__main__":
    table = torch.ones(1024, 1024, device="cuda")
    worker = mp.get_context("spawn").Process(target=count, args=(table.cpu() if FIXED else table,))
    worker.start()  # blamed
    worker.join()
    print(table.mean().item())
