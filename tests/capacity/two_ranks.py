"""Runs a script as two ranks, which share one import of PyTorch."""

import os
import runpy
import socket
import sys

import torch._dynamo
import torch.distributed.optim


def run(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    runpy.run_path(sys.argv[0], run_name="__main__")


del sys.argv[0]
with socket.create_server(("127.0.0.1", 0)) as free:
    os.environ.update(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
