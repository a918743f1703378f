"""Threads build, run and drop graphs, and some of their passes fail, while the main thread goes on."""

import threading

import torch
from forcing import censuses, device


def fail(_):
    raise ValueError


def work(index):
    weight = torch.full((64, 64), 0.01 * index, device=device, requires_grad=True)
    for step in range(20):
        graphs[index] = loss = (weight @ weight).tanh()[:, :8].exp().sum()
        if step % 7 == 6:
            loss.register_hook(fail)
        try:
            loss.backward()
        except ValueError:
            failures[index] += 1
    results[index] = weight.grad.sum().item()


graphs, failures, results = [None] * 3, [0] * 3, [None] * 3
threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
with censuses(gap=8):
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(0.001)
    for _ in range(100):
        pass
print(failures, results)
