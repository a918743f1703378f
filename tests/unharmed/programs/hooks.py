"""Audit hooks, profilers, tracers and autograd's hooks hear of nothing but the job."""

import gc
import sys

import torch
from forcing import censuses, device

events = []


def deferred(tensor, scale=2):
    return lambda offset=tensor + 1: tensor * scale + offset


def suspended():
    held = torch.ones(1 << 16, device=device)
    yield held.sum()


async def waiting(held):
    yield held


def unpack(saved):
    events.append("unpack")
    return saved


def step():
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, unpack):
        return (weight * weight).sum()


weight = torch.ones(1 << 16, device=device, requires_grad=True)
kept = [
    deferred(weight * 2),
    deferred(weight.detach() + 1).__get__(weight),
    suspended(),
    waiting(weight + 1),
    step(),
]
next(kept[2])
gc.callbacks.append(lambda phase, _: events.append(phase))
gc.disable()
with torch.autograd.profiler.profile() as profile:
    sys.addaudithook(lambda event, _: events.append(event))
    with censuses():
        kept.append(step())
    sys.setprofile(lambda frame, event, _: events.append(f"{event} {frame.f_code.co_name}"))
    # While it profiles, Python 3.11 stays at one safe point for as long as calls are pending.
    with censuses(most=5):
        kept.append(step())
    sys.setprofile(None)
    print(events)
print([event.name for event in profile.function_events])
