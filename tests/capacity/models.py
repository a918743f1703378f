"""Training jobs that can be run with changes made.

`python models.py JOB` runs one as it is. `python models.py JOB CHANGE...` runs it once with each change, or
with each set of them joined by "+", and prints the peaks as JSON.
"""

import gc
import json
import os
import sys

import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Layer(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.is_fused = "efficient-attention" in changes
        self.before, self.after = nn.LayerNorm(256), nn.LayerNorm(256)
        self.query, self.key, self.value = (nn.Linear(256, 256) for _ in range(3))
        self.up, self.down = nn.Linear(256, 1536), nn.Linear(1536, 256)

    def forward(self, x):
        normed = self.before(x)
        q, k, v = (
            f(normed).unflatten(2, (4, 64)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(q, k, v) if self.is_fused else (q @ k.mT).softmax(-1) @ v
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(self.after(x))))


class Language(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes
        self.table, self.head = nn.Embedding(5000, 256), nn.Linear(256, 5000)
        self.layers = nn.ModuleList(Layer(changes) for _ in range(10))

    def loss(self, x, tokens):
        return F.cross_entropy(self.head(x), tokens)

    def forward(self, tokens):
        x = run_each(self.layers, self.table(tokens), self.changes).flatten(0, 1)
        if "chunked-loss" not in self.changes:
            return self.loss(x, tokens.flatten())
        pieces = zip(x.chunk(16), tokens.flatten().chunk(16), strict=True)
        return sum(checkpoint(self.loss, *piece, use_reentrant=False) for piece in pieces)

    def batch(self, size):
        return torch.randint(5000, (size, 512), device="cuda")


class Wide(nn.Module):
    width = 4096

    def __init__(self, changes):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(8)))

    def forward(self, rows):
        return self.layers(rows).square().mean()

    def batch(self, size):
        return torch.zeros(size, self.width, device="cuda", dtype=self.layers[0].weight.dtype)


class Narrow(Wide):
    """For several ranks, whose gradients pass through the host in simulation."""

    width = 2048


class Late(Wide):
    """Its loop clears the gradients after the forward pass."""

    def __init__(self, changes):
        super().__init__(changes)
        self.layers = nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in self.layers))

    def forward(self, rows):
        return self.layers(rows).mean()

    def batch(self, size):
        return torch.zeros(256 * size, 4096, device="cuda")


class Recurrent(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.caches, self.cell = "cast-once" in changes, nn.Linear(2048, 2048)

    def forward(self, state):
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=self.caches):
            for _ in range(50):
                state = self.cell(state).tanh()
        return state.sum()

    def batch(self, size):
        return torch.zeros(8 * size, 2048, device="cuda")


class Pairs(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.is_chunked, self.embed = "chunked-broadcast" in changes, nn.Linear(64, 64)

    def distances(self, some, all):
        return (some[:, None] - all[None]).pow(2).sum(-1).mean()

    def forward(self, points):
        points = self.embed(points)
        if not self.is_chunked:
            return self.distances(points, points)
        return sum(checkpoint(self.distances, some, points, use_reentrant=False) for some in points.chunk(16))

    def batch(self, size):
        return torch.zeros(64 * size, 64, device="cuda")


class Stage(nn.Module):
    """It ends in a norm, whose statistics are made after its result."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(width, width), nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x + self.down(F.gelu(self.up(x))))


class Pyramid(nn.Module):
    """Each stage has twice the width of the last, and a quarter of its tokens."""

    def __init__(self, changes):
        super().__init__()
        self.changes = changes
        self.stages = nn.ModuleList(nn.ModuleList(Stage(64 << n) for _ in range(6)) for n in range(3))

    def forward(self, x):
        for blocks in self.stages:
            x = run_each(blocks, x, self.changes)
            x = x[:, ::4].repeat(1, 1, 2)
        return x.mean()

    def batch(self, size):
        return torch.zeros(size, 8192, 64, device="cuda")


class Averaged(nn.Module):
    """It keeps a moving average of its network, which never runs."""

    def __init__(self, changes):
        super().__init__()
        self.online, self.average = Pyramid(changes), Pyramid(changes).requires_grad_(False)
        self.batch = self.online.batch

    def forward(self, x):
        return self.online(x)


def run_each(blocks, x, changes):
    some = [int(change.removeprefix("checkpoint:")) for change in changes if change.startswith("checkpoint:")]
    count = len(blocks) if "activation-checkpointing" in changes else sum(some)
    for index, block in enumerate(blocks):
        x = checkpoint(block, x, use_reentrant=False) if index < count else block(x)
    return x


def train(job, changes):
    with torch.device("cuda"):
        model = network = job(changes)
    if "half-precision" in changes:
        model.bfloat16()
    if "freeze" in changes:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    if torch.distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view="bucket-view" in changes)
    if "shard-optimizer" in changes:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused="fused-optimizer" in changes or None)
    parts = max(
        int(change.removeprefix("batch/")) if "/" in change else 1 + (change == "half-batch")
        for change in changes
    )
    clears_late = job is Late and "clear-gradients" not in changes
    for _ in range(3):
        for _ in range(parts):
            with torch.autocast("cuda", torch.bfloat16, enabled="mixed-precision" in changes):
                loss = model(network.batch(24 // parts))
            if clears_late:
                optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        if not clears_late:
            optimizer.zero_grad()


def peak(job, changes):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    train(job, changes.split("+"))
    return torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    if "RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["RANK"]))
        torch.distributed.init_process_group("gloo")
    peaks = {changes: peak(globals()[sys.argv[1]], changes) for changes in sys.argv[2:] or [""]}
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(peaks))
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
