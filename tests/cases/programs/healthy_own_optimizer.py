"""An optimizer that is no torch.optim.Optimizer makes its state in the job's only step.

kind: none
"""

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Momentum:
    def __init__(self, weights):
        self.weights, self.velocity = list(weights), {}

    @torch.no_grad()
    def step(self):
        for index, weight in enumerate(self.weights):
            self.velocity[index] = 0.9 * self.velocity.get(index, 0) + weight.grad
            weight -= 1e-3 * self.velocity[index]


model = nn.Sequential(*[nn.Linear(768, 768) for _ in range(24)]).to(DEVICE)
optimizer = Momentum(model.parameters())
model(torch.randn(4, 768, device=DEVICE)).sum().backward()
optimizer.step()
