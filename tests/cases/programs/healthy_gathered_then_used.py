"""Growth that is meant: features for a later probe, an optimizer's history, and a bounded deque.

kind: none
runs-on: cpu
"""

import collections

import torch


class Bank:
    def __init__(self):
        self.rows = []

    def add(self, rows):
        self.rows.append(rows)

    def spread(self):
        return torch.cat(self.rows).std().item()


point = torch.randn(1 << 19, requires_grad=True)
scale, optimizer = torch.logspace(0, 3, 1 << 19), torch.optim.LBFGS([point], max_iter=1)


def closure():
    optimizer.zero_grad()
    loss = (scale * point.square()).mean()
    loss.backward()
    return loss


bank, recent = Bank(), collections.deque(maxlen=32)
for _ in range(24):
    optimizer.step(closure)
    bank.add(point.detach() * 2)
    recent.append(point.detach().clone())
print(bank.spread())
