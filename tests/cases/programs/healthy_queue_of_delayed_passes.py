"""Outputs wait for their backward pass in a queue that is drained now and then, and most are dropped unused.

kind: none
"""

import collections

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

model, waiting = torch.nn.Linear(1024, 4, device=DEVICE), collections.deque()
for step in range(90):
    waiting.append(model(torch.ones(1024, 1024, device=DEVICE)))
    if step in (9, 22, 31, 50, 64, 83):
        waiting.popleft().sum().backward()
        while len(waiting) > 1:
            waiting.popleft()
