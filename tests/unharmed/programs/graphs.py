"""Graphs keep their order, nothing is computed again, and a deep one is freed without recursion."""

import resource

import torch
from forcing import censuses, device
from torch.utils.checkpoint import checkpoint


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        ctx.double = value * 2
        return value * value

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.double


def block(value):
    print("block")
    return value.sin().cos()


weight = torch.randn(128, 128, device=device, requires_grad=True)
rows = torch.arange(64, device=device)
first = weight + 1
checkpoint(block, first, use_reentrant=False)
with censuses(gap=3):
    base = weight * 2
    view = base[:4]
    base.add_(1)
    losses = [Square.apply(weight)[rows].sum(), checkpoint(block, first, use_reentrant=False).sum()]
    losses += [checkpoint(block, base, use_reentrant=True).sum(), view.sum()]
    sum(losses).backward()
print(weight.grad.sum().item())
if hasattr(view.grad_fn, "_sequence_nr"):
    print(view.grad_fn._sequence_nr() - first.grad_fn._sequence_nr())

total = weight.sum()
for _ in range(20_000):
    total = total + 1
with censuses():
    print(total.item())
resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))
del total
print("freed")
