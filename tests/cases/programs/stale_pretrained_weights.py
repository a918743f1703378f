"""Pretrained weights are renamed and copied into the model. Both dictionaries stay locals of `main`.

kind: stale-reference
edit: safe
holder: pretrained|renamed
says: del, pretrained, renamed
avoids: empty_cache
mib: 60-70
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def download():
    return {f"module.{index}.weight": torch.rand(32768, 128, device=DEVICE) for index in range(4)}  # blamed


def main():
    tables = nn.ModuleList(nn.Embedding(32768, 128, device=DEVICE) for _ in range(4)).requires_grad_(False)
    pretrained = download()  # blamed
    renamed = {name.removeprefix("module."): weight for name, weight in pretrained.items()}  # blamed
    tables.load_state_dict(renamed)
    if FIXED:
        del pretrained, renamed
    head = nn.Linear(128, 2, device=DEVICE)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
    for _ in range(150):
        ids = torch.randint(32768, (1024,), device=DEVICE)
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(sum(table(ids) for table in tables)), ids % 2).backward()
        optimizer.step()


main()
