"""The longest pause of a census, in CPU time, on heaps that are built to be awkward.

python benchmarks/census.py [HEAP...]
"""

import collections
import ctypes
import gc
import os
import subprocess
import sys
import tempfile
import time
import types

CENSUS, SEARCH, OOM = 2, 4, 16
HEAPS = {}


def heap(build):
    HEAPS[build.__name__] = build
    return build


class Node:
    def __init__(self, value=None, next=None):
        self.value, self.next = value, next


def chain(count, value):
    head = None
    for index in range(count):
        head = Node(value(index), head)
    return head


@heap
def nothing(tensor):
    return None


@heap
def many_objects(tensor):
    return [[{"id": index, "tags": [index]} for index in range(200)] for _ in range(5000)]


@heap
def many_tensors(tensor):
    return [tensor() for _ in range(200_000)]


@heap
def many_views(tensor):
    return list(tensor(200_000).unbind())


@heap
def linked_list(tensor):
    return chain(300_000, lambda index: tensor() if index % 100 == 0 else None)


@heap
def doubly_linked_ring(tensor):
    nodes = [Node(tensor()) for _ in range(20_000)]
    for before, node in zip(nodes, nodes[1:] + nodes[:1], strict=True):
        before.next, node.previous = node, before
    return nodes[0]


@heap
def many_attributes(tensor):
    return types.SimpleNamespace(**{f"a{index}": tensor() for index in range(50_000)})


@heap
def many_long_paths(tensor):
    wide = [types.SimpleNamespace(**{f"a{index}": tensor()}) for index in range(30_000)]
    for depth in range(45):
        wide = types.SimpleNamespace(**{f"level_{depth}": wide})
    return wide


@heap
def many_globals(tensor):
    globals().update({f"g{index}": [index] for index in range(500_000)})


@heap
def huge_containers(tensor):
    numbers = range(3_000_000)
    return [[*numbers, tensor()], set(numbers), collections.deque(numbers), dict.fromkeys(numbers)]


@heap
def deep_graph(tensor):
    weight = total = tensor().requires_grad_()
    for index in range(300_000):
        total = total * weight if index % 1000 == 0 else total + 1
    return total


@heap
def many_modules(tensor):
    return sys.modules["torch"].nn.ModuleList(sys.modules["torch"].nn.Linear(2, 2) for _ in range(20_000))


@heap
def much_garbage(tensor):
    for _ in range(100_000):
        node = Node(tensor())
        node.next = node


@heap
def one_long_cycle(tensor):
    last = head = chain(90_000, lambda _: tensor())
    while last.next:
        last = last.next
    last.next = head


@heap
def deep_calls(tensor):
    return 100_000


def longest_pause(depth):
    if depth:
        return longest_pause(depth - 1)
    census, pauses = ctypes.PyDLL(None).vramscope_run_tasks_now, []
    for tasks in CENSUS | SEARCH, CENSUS | OOM, CENSUS:
        # No name reaches this, so the census goes on to search.
        cycle = [sys.modules["torch"].empty(16 << 20)]
        cycle.append(cycle)
        del cycle
        began = time.thread_time()
        census(tasks)
        pauses.append(time.thread_time() - began)
    return pauses


def measure(names):
    import torch

    gc.disable()
    sys.setrecursionlimit(1_000_000)
    for name in names:
        if os.fork() == 0:
            kept = HEAPS[name](lambda size=8: torch.ones(size))
            pauses = longest_pause(kept if isinstance(kept, int) else 0)
            print(f"{name:20} {max(pauses) * 1e3:5.1f} ms, at least {min(pauses) * 1e3:.1f}", flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    if "VRAMSCOPE_SUPERVISOR" in os.environ:
        measure(sys.argv[1:] or HEAPS)
    else:
        with tempfile.TemporaryDirectory() as folder:
            record = ["vramscope", "run", "--output", f"{folder}/recording", "--"]
            subprocess.run([*record, sys.executable, *sys.argv], stderr=subprocess.DEVNULL, check=True)
