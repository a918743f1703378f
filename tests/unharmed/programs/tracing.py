"""A trace holds the model's operations and no others."""

import torch
from forcing import censuses, device
from torch import nn

model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)).to(device)
unrelated = torch.randn(64, 3, 32, 32, device=device)
example = torch.randn(2, 4, 8, 8, device=device)
with censuses(gap=10):
    print(torch.fx.symbolic_trace(model).code)
    # The newest PyTorch has no JIT tracer.
    traced = torch.jit.trace(model, example) if hasattr(torch.jit, "trace") else None
if traced is not None:
    print([node.kind() for node in traced.inlined_graph.nodes()], traced(example).tolist())
