"""Recognising repeated allocations and steps changes nothing that is recorded or reported."""

import os
import signal
import subprocess

import pytest
from recorded import allocations, events

# Its steps change at random moments, and it is killed in the middle of one. It holds too little to get a
# census, whose moment would differ from run to run.
JOB = """
import ctypes, os, random, signal, sys, threading, torch
from torch.utils.checkpoint import checkpoint

on = {"device": sys.argv[1]}

def scratch():
    return torch.empty(70_001, dtype=torch.uint8, **on)

def first():
    scratch()

def second():
    scratch()

class Scale(torch.nn.Module):
    def forward(self, x):
        return x * 2

chance, kept = random.Random(26), []
layers = torch.nn.ModuleList([Scale(), Scale(), torch.nn.LayerNorm(64, **on)])
order, rows, turns, flat = [0, 1, 2], 80, [first, second], (80, 64)
recomputes = in_thread = evaluates = False
for step in range(700):
    match chance.randrange(300):
        case 0: chance.shuffle(order)
        case 1: rows = chance.randrange(40, 160)
        case 2: recomputes = not recomputes
        case 3 | 4: turns.reverse()
        case 5: kept.append(torch.empty(30_000, **on))
        case 6 | 7: in_thread = not in_thread
        case 8 | 9: evaluates = not evaluates
        case 10: flat = flat[::-1]
    layers.zero_grad()
    x = torch.ones(rows, 64, requires_grad=True, **on)
    with torch.set_grad_enabled(not evaluates):
        torch.empty(flat, **on)
    for index in order:
        x = checkpoint(layers[index], x, use_reentrant=True) if recomputes else layers[index](x)
    for turn in turns:
        if in_thread:
            (thread := threading.Thread(target=turn)).start()
            thread.join()
        else:
            turn()
        print(turn.__name__, flush=True)
    if step == 699:
        print(ctypes.c_long.in_dll(ctypes.CDLL(None), "questions").value, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if step % 50:
        x.sum().backward()
    else:
        x.sum().backward()
"""
# Counts how often the agent asks PyTorch for the current backward pass, which only its full path does.
COUNTER = """
#include <dlfcn.h>
#define NAME "_ZN5torch8autograd25get_current_graph_task_idEv"
long questions;
int ask(void) __asm__(NAME);
int ask(void) {
    questions++;
    return ((int (*)(void))dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), NAME))();
}
"""


def timeless(value):
    if isinstance(value, dict):
        varies = ("seconds", "pid", "uuid")
        return {key: timeless(item) for key, item in value.items() if not any(word in key for word in varies)}
    return [timeless(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_changing_job_gets_the_same_report(record, tmp_path, device):
    counter = tmp_path / "counter.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", counter], input=COUNTER.encode(), check=True)
    environment = os.environ | {"LD_PRELOAD": str(counter)}
    short, full = (
        record(JOB, device, gpus=int(device == "cuda"), env=environment | {"VRAMSCOPE_SHORT_PATH": value})
        for value in "10"
    )
    assert short.status == full.status == -signal.SIGKILL, short.stderr
    assert short.report["dropped_events"] == 0
    for part in "processes", "devices", "findings":
        assert timeless(short.report[part]) == timeless(full.report[part])

    def described(run):
        return [event for event in events(run.recording) if event[0] in ("Alloc", "Operation", "Shape")]

    assert described(short) == described(full)
    # Two lines allocate the same size in turn, through the same innermost frame.
    *turns, questions = short.stdout.split()
    sizes = (70_001, 70_144)
    assert [stack[1][1] for size, stack in allocations(short.recording) if size in sizes] == turns
    assert int(questions) < int(full.stdout.split()[-1]) / 2


def test_a_reused_address_or_size_keeps_no_old_label(record):
    run = record(
        """
        import torch

        class Old(torch.nn.Module):
            def forward(self, shape):
                return torch.empty(shape)

        class New(Old):
            pass

        module, kept = Old(), []
        for kind, shape in [(Old, (100, 64))] * 9 + [(New, (1000, 64)), (New, (64, 1000)), (New, (900, 64))]:
            # To the agent, this is a new module at a freed one's address.
            module.__class__ = kind
            kept.append(module(shape))
        for shape in [(rows, 64) for rows in (100, 200, 300, 400, 500, 2000, 3000)] + [(64, 2000)]:
            last = None
            last = torch.empty(shape)
        kept.append(torch.empty(9000, 64))
        """
    )
    parts = {(part["module"], part["shape"], part["count"]) for part in run.use("cpu")["peak_parts"]}
    assert parts >= {("Old", "float32[100, 64]", 9), ("New", None, 2), ("New", "float32[900, 64]", 1)}
    assert not [shape for _, shape, _ in parts if shape == "float32[2000, 64]"]


def test_a_class_at_a_freed_ones_address_has_its_own_name(record):
    run = record(
        """
        import gc, torch

        class Base(torch.nn.Module):
            def forward(self):
                return torch.empty(100, 64)

        module, kept, addresses = Base(), [], set()
        gc.freeze()
        for name in "First", "Second", "Third", "Fourth", "Fifth", "Sixth":
            module.__class__ = type(name, (Base,), {})
            addresses.add(id(type(module)))
            kept += [module() for _ in range(3)]
            module.__class__ = Base
            gc.collect()
        print(len(addresses))
        """
    )
    assert int(run.stdout) < 6
    counts = {part["module"]: part["count"] for part in run.use("cpu")["peak_parts"]}
    assert counts == dict.fromkeys(["First", "Second", "Third", "Fourth", "Fifth", "Sixth"], 3)
