"""Each of two workers has half of its layers on either GPU, and so needs both of its contexts.

kind: none
gpus: 2
"""

import torch
import torch.multiprocessing as mp


def work(_, both):
    halves = [torch.ones(300, 300, device=f"cuda:{gpu}") for gpu in range(2)]
    for _ in range(10):
        hidden = torch.ones(300, 300)
        for half in halves:
            hidden = hidden.to(half.device) * half
    both.wait()


mp.start_processes(work, (mp.get_context("fork").Barrier(2),), nprocs=2, start_method="fork")
