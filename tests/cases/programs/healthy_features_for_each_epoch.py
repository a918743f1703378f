"""Each epoch gathers features beside the last epoch's, through a cache that bounds itself and is not full.

kind: none
"""

from collections import OrderedDict

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Recent(OrderedDict):
    def put(self, key, value):
        self[key] = value
        if len(self) > 200:
            self.popitem(last=False)


@torch.no_grad()
def extract(count):
    rows = []
    for _ in range(count):
        rows.append(model(torch.randn(64, 8, device=DEVICE)))
        cache.put(len(cache), torch.rand(512, 512, device=DEVICE))
    return rows


model, cache = nn.Linear(8, 4096, device=DEVICE), Recent()
for epoch in range(2):
    for _ in range(5):
        model(torch.randn(64, 8, device=DEVICE)).sum().backward()
    features = extract(30 + 30 * epoch)
    print(torch.cat(features).mean())
