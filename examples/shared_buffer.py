"""An actor writes each action into shared memory. That buffer never grows, but the GPU's memory does."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
policy = nn.Sequential(nn.Linear(512, 2048), nn.Tanh(), nn.Linear(2048, 8)).to(device)
actions = torch.zeros(256, 8).share_memory_()

for _ in range(100):
    observations = torch.randn(256, 512, device=device)
    actions.copy_(policy(observations))
