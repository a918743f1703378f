"""A compiled function deletes its spectrum once it has served, but a graph break comes first.

kind: oom-capacity
simulator: --memory 1000
says: graph break
exit: 1
"""

import sys

import torch

FIXED = "--fixed" in sys.argv


def loudness(length):
    spectrum = torch.ones(length, device="cuda")
    power = spectrum.square()
    torch._dynamo.graph_break()  # blamed
    del spectrum
    return power.log().mean()


(loudness if FIXED else torch.compile(loudness, backend="eager"))(48 << 20)
