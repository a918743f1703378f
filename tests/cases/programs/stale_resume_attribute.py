"""A trainer keeps the checkpoint that it resumed from as an attribute, to read one number from it.

kind: stale-reference
edit: safe
holder: resumed
says: del|None
avoids: empty_cache
mib: 60-70
"""

import sys
import tempfile

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Trainer:
    def __init__(self):
        self.items = nn.Embedding(131072, 128, sparse=True, device=DEVICE)
        self.optimizer = torch.optim.SGD(self.items.parameters(), lr=0.1)

    def resume(self, path):
        self.resumed = torch.load(path, map_location=DEVICE)  # blamed
        self.items.load_state_dict(self.resumed["items"])
        self.first_step = self.resumed["step"]
        if FIXED:
            del self.resumed

    def fit(self, last_step):
        for _ in range(self.first_step, last_step):
            self.optimizer.zero_grad()
            self.items(torch.randint(131072, (2048,), device=DEVICE)).square().mean().backward()
            self.optimizer.step()


trainer = Trainer()
with tempfile.NamedTemporaryFile() as file:
    torch.save({"items": trainer.items.state_dict(), "step": 100}, file.name)
    trainer.resume(file.name)  # blamed
trainer.fit(300)
