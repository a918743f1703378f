"""A trace holds the model's operations and no others."""

import torch
from forcing import censuses, device
from torch import nn

model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)).to(device)
unrelated = torch.randn(64, 3, 32, 32, device=device)
example = torch.randn(2, 4, 8, 8, device=device)
with censuses(gap=10):
    print(torch.fx.symbolic_trace(model).code)


def observed(_, inputs):
    """A finished trace has lost the nodes that nothing uses, so they are counted while it is made."""
    with censuses():
        for _ in range(20):
            tracer = torch._C._get_tracing_state()
    print(tracer and [node.kind() for node in tracer.graph().nodes()])


# The newest PyTorch has no JIT tracer.
if hasattr(torch.jit, "trace"):
    model[2].register_forward_pre_hook(observed)
    traced = torch.jit.trace(model, example)
    print([node.kind() for node in traced.inlined_graph.nodes()], traced(example).tolist())
