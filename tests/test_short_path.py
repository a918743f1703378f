"""Recognising repeated allocations and steps changes nothing that is recorded or reported."""

import os
import signal

from recorded import allocations, events

# Its steps change at random moments, and it is killed in the middle of one. It holds too little to get a
# census, whose moment would differ from run to run.
JOB = """
import os, random, signal, threading, torch
from torch.utils.checkpoint import checkpoint

def scratch():
    return torch.empty(70_001, dtype=torch.uint8)

def first():
    scratch()

def second():
    scratch()

chance, kept = random.Random(26), []
layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(3))
order, rows, recomputes, turns, in_thread = [0, 1, 2], 80, False, [first, second], False
for step in range(700):
    match chance.randrange(300):
        case 0: chance.shuffle(order)
        case 1: rows = chance.randrange(40, 160)
        case 2: recomputes = not recomputes
        case 3 | 4: turns.reverse()
        case 5: kept.append(torch.empty(30_000))
        case 6 | 7: in_thread = not in_thread
    layers.zero_grad()
    x = torch.ones(rows, 64, requires_grad=True)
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
        os.kill(os.getpid(), signal.SIGKILL)
    x.sum().backward()
"""


def timeless(value):
    if isinstance(value, dict):
        varies = ("seconds", "pid")
        return {key: timeless(item) for key, item in value.items() if not any(word in key for word in varies)}
    return [timeless(item) for item in value] if isinstance(value, list) else value


def test_a_changing_job_gets_the_same_report(record):
    short, full = (record(JOB, env=os.environ | {"VRAMSCOPE_SHORT_PATH": value}) for value in "10")
    assert short.status == full.status == -signal.SIGKILL
    assert short.report["dropped_events"] == 0
    for part in "processes", "devices", "findings":
        assert timeless(short.report[part]) == timeless(full.report[part])

    def described(run):
        return [event for event in events(run.recording) if event[0] in ("Alloc", "Operation", "Shape")]

    assert described(short) == described(full)
    # Two lines allocate the same size in turn, through the same innermost frame.
    callers = [stack[1][1] for size, stack in allocations(short.recording) if size == 70_001]
    assert callers == short.stdout.split()
