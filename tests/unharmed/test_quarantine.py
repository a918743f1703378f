"""What other threads drop during a census is freed only after it."""

import os
import subprocess
import sys
from pathlib import Path

JOB = """
import ctypes, os, threading, torch, vramscope
watcher = ctypes.CDLL(os.environ["LD_PRELOAD"])
deleted, deferred = (ctypes.c_long.in_dll(watcher, name) for name in ("deleted", "deferred"))
weight = torch.ones(64, requires_grad=True)
chains, is_done = [weight + 1 for _ in range(200)], False

def replace_graphs_and_storages():
    while not is_done:
        for chain in chains:
            for _ in range(20):
                chain.mul_(weight).sin_()
            chain.detach_().set_(torch.ones(64))

def deferred_in_a_while():
    def wait():
        goal = deleted.value + 1000
        while deleted.value < goal:
            os.sched_yield()
    wait()
    before = deferred.value
    wait()
    return deferred.value - before

thread = threading.Thread(target=replace_graphs_and_storages)
thread.start(), watcher.start()
for census in range(30):
    vramscope.holders()
    if deferred.value and census >= 2:
        break
is_done = True
thread.join()
print(deferred.value > 0, deferred_in_a_while(), flush=True)
os._exit(0)
"""


def test_nothing_is_freed_during_a_census_and_everything_is_afterwards(tmp_path):
    library, source = tmp_path / "watch_frees.so", Path(__file__).with_name("watch_frees.c")
    build = ["cc", "-shared", "-fPIC", "-ftls-model=initial-exec", "-o", library, source, "-l:libstdc++.so.6"]
    subprocess.run(build, check=True)
    environment = {**os.environ, "LD_PRELOAD": str(library), "MALLOC_PERTURB_": "165"}
    assert subprocess.check_output([sys.executable, "-c", JOB], env=environment, text=True) == "True 0\n"
