"""Each worker asks for the GPU's name before it narrows CUDA_VISIBLE_DEVICES, so both use GPU 0.

kind: stray-context
gpus: 2
says: set_device
avoids: map_location
edit: unsafe
"""

import os
import sys

import torch
import torch.multiprocessing as mp

FIXED = "--fixed" in sys.argv


def transcribe(worker):
    if not FIXED:
        torch.cuda.get_device_name()
    os.environ["CUDA_VISIBLE_DEVICES"] = str(worker)  # blamed
    audio = torch.zeros(1 << 20, device="cuda")
    for _ in range(10):
        audio = audio.tanh()


mp.start_processes(transcribe, nprocs=2, start_method="fork")
