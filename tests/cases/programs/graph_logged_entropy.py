"""A policy's entropy is logged as a tensor. It is no part of the loss, so its branch is never freed.

kind: graph-retained
edit: safe
holder: scalars
says: item|detach
avoids: empty_cache
mib: 100-180
"""

import collections
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Logger:
    def __init__(self):
        self.scalars = collections.defaultdict(list)

    def log(self, **values):
        for name, value in values.items():
            self.scalars[name].append(value)  # blamed


def update(policy, logger):
    states = torch.randn(512, 8, device=DEVICE)
    log_probs = policy(states).log_softmax(1)  # blamed
    loss = -log_probs[:, 0].mean()
    entropy = -(log_probs.exp() * log_probs).sum(1).mean()  # blamed
    loss.backward()
    logger.log(loss=loss.item(), entropy=entropy.item() if FIXED else entropy)  # blamed


def main():
    policy, logger = nn.Linear(8, 1024, device=DEVICE), Logger()
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    for _ in range(40):
        update(policy, logger)
        optimizer.step()
        optimizer.zero_grad()


main()
