"""An optimizer's state is put together on the GPU, and then copied as it is loaded.

kind: oom-capacity
simulator: --memory 1300
holder: state
says: second copy, on the cpu
avoids: bfloat16, batch
exit: 1
"""

import copy
import sys

import torch

FIXED = "--fixed" in sys.argv


def resume(optimizer):
    state = optimizer.state_dict()
    for index, weight in enumerate(optimizer.param_groups[0]["params"]):
        momentum = torch.empty_like(weight, device="cpu" if FIXED else "cuda")  # blamed
        state["state"][index] = {"momentum_buffer": momentum}
    optimizer.load_state_dict(copy.deepcopy(state))


weights = [torch.empty(8 << 20, device="cuda", requires_grad=True) for _ in range(10)]
resume(torch.optim.SGD(weights, lr=0.1, momentum=0.9))
