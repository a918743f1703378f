"""Objects die when they would, and a census leaves no object, reference or dict behind."""

import gc
import sys
import weakref

import torch
from forcing import censuses, device


class Holder:
    def __init__(self, name):
        self.name, self.tensor = name, torch.ones(1 << 16, device=device, requires_grad=True) * 2

    def __del__(self):
        print("finalised", self.name)


def call():
    local = Holder("local")
    weakref.finalize(local.tensor, print, "its tensor too")
    with censuses():
        del local
        print("after del")


def state():
    referents = [type(found).__name__ for found in gc.get_referents(kept)]
    return len(gc.get_objects()) - before, referents, sys.getrefcount(kept.tensor), sys.getsizeof(text)


with censuses():
    call()
gc.collect()
gc.disable()
kept, cycle, text = Holder("global"), Holder("cycle"), "größe"
named = {text: kept.tensor.detach()[:8].repeat(1 << 14)}
cycle.itself = cycle
del cycle
# Its memory is missing from what names reach, which makes the census search.
hidden = [torch.empty(16 << 20, dtype=torch.uint8, device=device)]
hidden.append(hidden)
del hidden
before = len(gc.get_objects())
with censuses():
    for _ in range(5):
        pass
print(state(), gc.isenabled())
print("collected", gc.collect())
