"""On a shared GPU: a long, quiet job with one brief spike, a line with two holders, and a late failure."""

import contextlib
import os
import subprocess
import sys
import time

import torch

MIB = 1 << 20
NEIGHBOUR = """
from ctypes import CDLL, byref, c_size_t, c_uint64, c_void_p
cuda, context = CDLL("libcuda.so.1"), c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(byref(context), 0), cuda.cuCtxSetCurrent(context)
cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(1500 << 20))
print(flush=True), input()
"""


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def await_in_recording(text):
    while text not in subprocess.check_output(["vramscope", "report", "recording", "--json", "-"], text=True):
        pass


def stir(times):
    for _ in range(times):
        block(2)
        time.sleep(0.005)


single = block(300)
several = [block(200)]
several += [block(200)]
several += [block(200)]
stir(200)
block(11_000)
torch.cuda.empty_cache()
stir(200)
options = {
    "env": {**os.environ, "VRAMSCOPE_SUPERVISOR": ""},
    "stdin": subprocess.PIPE,
    "stdout": subprocess.PIPE,
}
neighbours = [subprocess.Popen([sys.executable, "-S", "-c", NEIGHBOUR], **options) for _ in range(7)]
for neighbour in neighbours:
    neighbour.stdout.readline()
    await_in_recording(f'"pid": {neighbour.pid}')
with contextlib.ExitStack() as stack:
    for neighbour in neighbours:
        stack.callback(neighbour.communicate, b"\n")
    block(4000)
