"""A client sends its gradients through a Queue, and exits just before the server, which still holds the last.

Neither is an alarm, and each gets a note.

kind: none
runs-on: gpu
"""

import torch
import torch.multiprocessing as mp


def client(updates, turns):
    model = torch.nn.Linear(1024, 1024, device="cuda")
    while turns.get():
        model.zero_grad()
        model(torch.ones(1, 1024, device="cuda")).sum().backward()
        updates.put(model.weight.grad)


context = mp.get_context("fork")
updates, turns = context.Queue(), context.Queue()
process = context.Process(target=client, args=(updates, turns))
process.start()
for _ in range(4):
    turns.put(True)
    gradient = updates.get()
turns.put(False)
process.join()
