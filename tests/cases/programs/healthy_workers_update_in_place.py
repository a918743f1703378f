"""A worker decays a table that it was started with. It allocates nothing, but it works on the GPU.

kind: none
gpus: 1
"""

import torch
import torch.multiprocessing as mp


def decay(table):
    for _ in range(20):
        table.mul_(0.99)


if __name__ == "__main__":
    table = torch.ones(1024, 1024, device="cuda")
    worker = mp.get_context("spawn").Process(target=decay, args=(table,))
    worker.start()
    worker.join()
    print(table.mean().item())
