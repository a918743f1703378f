"""Trains a small language model on a batch that is too large for a 16 GiB card. Takes the batch's size."""

import sys

import torch
from torch import nn

batch = int(sys.argv[1])
with torch.device("cuda"):
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, dropout=0, batch_first=True)
    blocks = nn.TransformerEncoder(layer, 12)
    model = nn.Sequential(nn.Embedding(32000, 1024), blocks, nn.Linear(1024, 32000))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for _ in range(3):
    tokens = torch.randint(32000, (batch, 1024), device="cuda")
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
