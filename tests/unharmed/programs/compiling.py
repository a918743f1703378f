"""Compiling and exporting see the same graphs, and compile as often."""

import torch
from forcing import censuses, device
from torch import nn


def backend(graph, _):
    print(graph.code)
    return graph


model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)).to(device)
batch = torch.randn(256, 64, device=device)


def compile_and_export():
    torch._dynamo.reset()
    for chosen in backend, "aot_eager":
        loss = torch.compile(lambda rows: model(rows).sum(), backend=chosen)(batch)
        loss.backward()
        print(loss.item())
    if hasattr(torch, "export"):
        print(torch.export.export(model, (batch,)).graph_module.code)


# The first time is mostly imports.
compile_and_export()
with censuses(gap=20_000):
    compile_and_export()
print(dict(torch._dynamo.utils.counters["stats"]))
