"""Each step is made orthogonal to all the steps before it, so every one of them has to be kept.

kind: none
"""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

weights = torch.randn(1 << 19, device=DEVICE, requires_grad=True)
directions = []
for _ in range(30):
    weights.grad = None
    weights.sin().sum().backward()
    residual = weights.grad.clone()
    for earlier in directions:
        residual.sub_(earlier, alpha=earlier.dot(residual).item())
    direction = residual / residual.norm()
    directions.append(direction)
    with torch.no_grad():
        weights -= 10 * direction
