"""Self-distillation keeps a running mean of the teacher's output, and updates it with history.

The loss detaches its target, so no backward pass frees the teacher's activations.

kind: graph-retained
edit: safe
holder: center
says: detach|no_grad
avoids: empty_cache
mib: 100-180
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class DistillationLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(8))

    def forward(self, student, teacher):
        target = (teacher - self.center).softmax(1).detach()
        mean = (teacher.detach() if FIXED else teacher).mean(0)
        self.center = 0.9 * self.center + 0.1 * mean  # blamed
        return nn.functional.cross_entropy(student, target)


network = nn.Sequential(nn.Linear(8, 1024), nn.ReLU(), nn.Linear(1024, 8)).to(DEVICE)
criterion = DistillationLoss().to(DEVICE)
optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
for _ in range(40):
    images = torch.randn(1024, 8, device=DEVICE)
    teacher = network(images)  # blamed
    loss = criterion(network(images + 0.1), teacher)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
