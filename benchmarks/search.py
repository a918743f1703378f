"""Tries the batch that `vramscope fit --search` gives on an H100: it must run, and a tenth more must not.

    python benchmarks/search.py find [MODEL...] > batches.txt    # needs no GPU
    python benchmarks/search.py check < batches.txt              # needs the whole card

Use the same PyTorch for both. It needs torchvision.
"""

import json
import math
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate, max_pool2d

RAN_OUT = 3


class Decoder(nn.Module):
    """A language model of 8 blocks, on 1,024 tokens"""

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, norm_first=True)
        self.layers = nn.Sequential(
            nn.Embedding(50304, 1024),
            nn.TransformerEncoder(layer, 8, enable_nested_tensor=False),
            nn.Linear(1024, 50304),
        )

    def forward(self, batch: int) -> Tensor:
        tokens = torch.randint(50304, (batch, 1024), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            return cross_entropy(self.layers(tokens).flatten(0, 1), tokens.flatten())


class Gru(nn.Module):
    """A bidirectional GRU of 3 layers, on 512 frames"""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(256, 768, 3, batch_first=True, bidirectional=True), nn.Linear(1536, 64)

    def forward(self, batch: int) -> Tensor:
        return self.head(self.gru(torch.randn(batch, 512, 256, device="cuda"))[0]).square().mean()


class Unet(nn.Module):
    """A U-Net of 4 levels, on pictures of 256 x 256"""

    def __init__(self) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Module:
            first, second = (
                nn.Conv2d(inputs, outputs, 3, padding=1),
                nn.Conv2d(outputs, outputs, 3, padding=1),
            )
            return nn.Sequential(first, nn.BatchNorm2d(outputs), nn.ReLU(), second, nn.ReLU())

        self.down = nn.ModuleList(stage(*sizes) for sizes in [(3, 64), (64, 128), (128, 256), (256, 512)])
        self.up = nn.ModuleList(stage(3 * width, width) for width in [256, 128, 64])
        self.head = nn.Conv2d(64, 2, 1)

    def forward(self, batch: int) -> Tensor:
        skips = [self.down[0](torch.randn(batch, 3, 256, 256, device="cuda"))]
        for stage in self.down[1:]:
            skips.append(stage(max_pool2d(skips[-1], 2)))
        pictures = skips.pop()
        for stage in self.up:
            pictures = stage(torch.cat([interpolate(pictures, scale_factor=2), skips.pop()], 1))
        return self.head(pictures).square().mean()


class Classifier(nn.Module):
    """One of torchvision's, on pictures of 224 x 224"""

    def __init__(self, name: str, is_mixed: bool) -> None:
        import torchvision

        super().__init__()
        self.network, self.is_mixed = torchvision.models.get_model(name), is_mixed

    def forward(self, batch: int) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.is_mixed):
            scores = self.network(torch.randn(batch, 3, 224, 224, device="cuda"))
            return cross_entropy(scores, torch.randint(1000, (batch,), device="cuda"))


MODELS = {
    "decoder": Decoder,
    "gru": Gru,
    "unet": Unet,
    "resnet": lambda: Classifier("resnet34", is_mixed=False),
    "convnext": lambda: Classifier("convnext_tiny", is_mixed=True),
    "vit": lambda: Classifier("vit_b_16", is_mixed=True),
}


def train(name: str, batch: int) -> None:
    with torch.device("cuda"):
        model = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()


def find(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        search = ["vramscope", "fit", "--gpu", "h100", "--search", "batch=1..8192", "--json", str(report)]
        subprocess.run([*search, "--", sys.executable, __file__, "train", name, "{batch}"], check=True)
        fit = json.loads(report.read_text())["fit"]
    print(name, fit["largest"], f"after {len(fit['trials'])} runs", flush=True)


def runs(name: str, batch: int) -> bool:
    def attempt() -> None:
        try:
            train(name, batch)
        except torch.OutOfMemoryError:
            sys.exit(RAN_OUT)

    child = multiprocessing.get_context("fork").Process(target=attempt)
    child.start()
    child.join()
    if child.exitcode not in (0, RAN_OUT):
        sys.exit(f"{name} failed at a batch of {batch}, and not for want of memory")
    return child.exitcode == 0


def check(name: str, batch: int) -> bool:
    outcomes = {size: runs(name, size) for size in (batch, math.ceil(batch * 1.1))}
    print(
        name,
        *(f"{size} {'ran' if ran else 'ran out'}" for size, ran in outcomes.items()),
        sep=", ",
        flush=True,
    )
    return list(outcomes.values()) == [True, False]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["train", name, batch]:
            train(name, int(batch))
        case ["find", *names]:
            for name in names or MODELS:
                find(name)
        case ["check"]:
            # Imported once here, it costs each child nothing.
            import torchvision  # noqa: F401

            results = [check(name, int(batch)) for name, batch, *_ in map(str.split, sys.stdin)]
            sys.exit(not all(results))
        case _:
            sys.exit(__doc__)
