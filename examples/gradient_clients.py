"""Clients send their gradients to an orchestrator. The clients' memory grows, through no fault of theirs."""

import torch
import torch.multiprocessing as mp
from torch import nn

CLIENTS, ROUNDS = 2, 30


def client(outbox, turn):
    model = nn.Linear(2048, 1024, bias=False, device="cuda")
    for _ in range(ROUNDS):
        model.zero_grad()
        model(torch.randn(32, 2048, device="cuda")).square().mean().backward()
        outbox.put(model.weight.grad)
        turn.wait()
    turn.wait()


def orchestrate(inbox, turn):
    weights = torch.zeros(1024, 2048, device="cuda")
    log = []
    for _ in range(ROUNDS):
        for _ in range(CLIENTS):
            gradient = inbox.get()
            weights -= 0.01 * gradient
            log.append(gradient)
        turn.wait()
    print(f"applied {len(log)} gradients")


if __name__ == "__main__":
    spawn = mp.get_context("spawn")
    queue, turn = spawn.Queue(), spawn.Barrier(CLIENTS + 1)
    clients = [spawn.Process(target=client, args=(queue, turn)) for _ in range(CLIENTS)]
    for process in clients:
        process.start()
    orchestrate(queue, turn)
    # A client may exit only once the orchestrator has dropped all that it sent.
    turn.wait()
    for process in clients:
        process.join()
