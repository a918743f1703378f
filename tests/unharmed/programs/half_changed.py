"""A finaliser runs while PyTorch is in the middle of replacing or freeing what a census reads."""

import torch
from forcing import censuses, device


class Finaliser:
    def __del__(self):
        print("finalised")


def marked(tensor):
    tensor.finaliser = Finaliser()
    return tensor


def ones(count=8192):
    return marked(torch.ones(count, device=device))


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, first, second):
        ctx.save_for_backward(ones(), ones(), ones())
        return first + second

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient


weight = ones().requires_grad_()
with censuses():
    result = Total.apply(weight, weight)
    result.sum().backward()
    result = Total.apply(weight, weight)
    getattr(result.grad_fn, "maybe_clear_saved_tensors", tuple)()
    weight.grad = ones()
    weight.grad = ones()
    weight.grad = None
    result = weight * ones()
    result.grad_fn._raw_saved_other.register_hooks(torch.clone, torch.clone)
    result.grad_fn.metadata["finaliser"] = Finaliser()
    result.detach_()
    result.untyped_storage().finaliser = Finaliser()
    result.data = ones(9000)
    view = (weight * ones()).view(2, -1)
    view.grad_fn.metadata["finaliser"] = Finaliser()
    view.mul_(2)
    print(view.sum().item())
