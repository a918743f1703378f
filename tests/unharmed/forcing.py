"""Runs each program in a child of one process that has imported PyTorch, and prints what became of it.

    python forcing.py LIBRARY SEED DEVICE PROGRAM...

A program imports `device` from here, and `censuses(gap)`, inside which censuses are forced.
"""

import contextlib
import ctypes
import json
import os
import runpy
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch._dynamo

library, seed, device, *programs = sys.argv[1:]
force = ctypes.PyDLL(library).force


@contextlib.contextmanager
def censuses(gap=1, most=2000):
    force(int(seed), gap, most)
    try:
        yield
    finally:
        force(0, 1, 0)


def run(program, output):
    os.dup2(output.fileno(), 1)
    signal.alarm(300)
    torch.manual_seed(int(seed))
    torch.set_num_threads(1)
    # The agent takes no census of a process that holds little.
    ballast = torch.empty(40 << 20, dtype=torch.uint8, device=device)
    sys.modules["forcing"] = sys.modules["__main__"]
    runpy.run_path(program, {"ballast": ballast}, "__main__")
    sys.exit()


warnings.simplefilter("ignore")
results = {}
for program in programs:
    with tempfile.TemporaryFile("w+") as output:
        if (pid := os.fork()) == 0:
            run(program, output)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        results[Path(program).stem] = {"pid": pid, "status": status, "output": output.read()}
print(json.dumps(results))
