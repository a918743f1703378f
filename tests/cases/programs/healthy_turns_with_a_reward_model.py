"""A policy takes turns: it samples, a reward model scores the samples, and it trains.

kind: none
"""

import torch
import vramscope
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

policy = nn.Linear(1024, 1024, bias=False, device=DEVICE)
reward_model = nn.Linear(1024, 2048, bias=False, device=DEVICE)
optimizer = torch.optim.Adam(policy.parameters())
for _ in range(3):
    with torch.no_grad():
        samples = policy(torch.randn(64, 1024, device=DEVICE))
    vramscope.mark("score")
    with torch.no_grad():
        rewards = reward_model(samples).mean(1, keepdim=True)
    optimizer.zero_grad()
    (policy(samples) * rewards).mean().backward()
    optimizer.step()
