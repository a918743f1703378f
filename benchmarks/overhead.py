"""What recording costs a job, beside PyTorch's own recorder.

    python benchmarks/overhead.py [allocation] [described] [gpt2] [resnet50] [transformer]

The same step can differ by a third between two processes, so each recorder is switched on and off
inside one, in turn, and compared with the same round's plain run. While vramscope is off, its supervisor
is stopped too. The models need a GPU, transformers and torchvision.
"""

import ctypes
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEPTH = 30
# Enough to write all through the ring, whose pages each fault once in the life of a job.
WARM_UP = 125
Work = Callable[[], None]


def pause(paused: bool) -> None:
    ctypes.CDLL(None).vramscope_pause(paused)
    os.kill(os.getppid(), signal.SIGSTOP if paused else signal.SIGCONT)


@contextmanager
def vramscope() -> Iterator[None]:
    pause(False)
    yield
    pause(True)


@contextmanager
def pytorch(stacks: str) -> Iterator[None]:
    torch.cuda.memory._record_memory_history(stacks=stacks, max_entries=100_000)
    yield
    torch.cuda.memory._record_memory_history(None)


def at_depth(depth: int, work: Work) -> None:
    return work() if depth <= 1 else at_depth(depth - 1, work)


def allocation(values: int = 1024) -> tuple[Work, int]:
    count, device = 5000, torch.device(DEVICE)

    def allocate_and_free() -> None:
        for _ in range(count):
            torch.empty(values, device=device)

    # Five frames lead here, and one more is the loop's.
    return partial(at_depth, DEPTH - 6, allocate_and_free), count


def described() -> tuple[Work, int]:
    """An allocation that is large enough for its operator and shape to be recorded."""
    return allocation(16384)


def training(model: torch.nn.Module, loss: Callable[[], torch.Tensor], count: int) -> tuple[Work, int]:
    optimizer = torch.optim.AdamW(model.parameters())

    def train() -> None:
        for _ in range(count):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    return train, count


def gpt2() -> tuple[Work, int]:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).to(DEVICE, torch.bfloat16)
    tokens = torch.randint(50_000, (4, 256), device=DEVICE)
    return training(model, lambda: model(tokens, labels=tokens).loss, 2)


def resnet50() -> tuple[Work, int]:
    import torchvision

    model, images = torchvision.models.resnet50().to(DEVICE), torch.randn(32, 3, 224, 224, device=DEVICE)
    return training(model, lambda: model(images).square().mean(), 2)


def transformer() -> tuple[Work, int]:
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model, inputs = torch.nn.TransformerEncoder(layer, 12).to(DEVICE), torch.randn(8, 32, 128, device=DEVICE)
    return training(model, lambda: model(inputs).square().mean(), 2)


WORKLOADS = {work.__name__: work for work in (allocation, described, gpt2, resnet50, transformer)}


def seconds(work: Work, recorder: Callable[[], AbstractContextManager[Any]]) -> float:
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    with recorder():
        wait()
        began = time.perf_counter()
        work()
        wait()
        return time.perf_counter() - began


def compare(name: str, rounds: int, recorders: dict[str, Callable[[], AbstractContextManager[Any]]]) -> None:
    work, count = WORKLOADS[name]()
    for _ in range(WARM_UP):
        seconds(work, vramscope)
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    work()
    allocations = (torch.cuda.memory_stats().get("allocation.all.allocated", 0) - before) // count
    print(f"{name}: {allocations} GPU allocations each")
    for label, recorder in recorders.items():
        plain, added = [], []
        for turn in range(rounds if label == "vramscope" else rounds // 6):
            order = [nullcontext, recorder][:: 1 if turn % 2 else -1]
            times = {each: seconds(work, each) / count for each in order}
            plain.append(times[nullcontext])
            added.append(times[recorder] - times[nullcontext])
        base, (low, middle, high) = statistics.median(plain), statistics.quantiles(added, n=4)
        error = 1.57 * (high - low) / len(added) ** 0.5
        print(
            f"  {label:16} {base * 1e6:10.3f} us {middle * 1e6:+10.3f} us = {middle / base:+7.2%}"
            f" +-{error / base:.2%} (95%), quartiles {low / base:+.2%} to {high / base:+.2%}",
            flush=True,
        )


def inside(name: str) -> None:
    recorders = {"vramscope": vramscope}
    if DEVICE == "cuda":
        recorders |= {
            "PyTorch, python": partial(pytorch, "python"),
            "PyTorch, default": partial(pytorch, "all"),
        }
    try:
        compare(name, 96, recorders)
    finally:
        os.kill(os.getppid(), signal.SIGCONT)
    fields = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()
    print(f"  supervisor: {(int(fields[11]) + int(fields[12])) / os.sysconf('SC_CLK_TCK'):.2f} s of CPU")


def outside(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = ["vramscope", "run", "--output", f"{folder}/run", "--json", f"{folder}/json", "--"]
        job = subprocess.run([*command, sys.executable, __file__, "--inside", name], stderr=subprocess.PIPE)
        if job.returncode:
            sys.exit(job.stderr.decode())
        report = json.loads(Path(folder, "json").read_text())
        disk = sum(path.stat().st_size for path in Path(folder).rglob("*.segment"))
    process = report["processes"][0]
    events = sum(use["allocations"] + use["frees"] for use in process["devices"])
    print(
        f"  {report['job']['seconds']:.1f} s, {events:,} allocations and frees,"
        f" {report['dropped_events']} dropped, {disk / events:.2f} bytes each on disk;"
        f" {process['censuses']} censuses took {process['census_seconds'] * 1e3:.0f} ms,"
        f" the longest {process['longest_census_seconds'] * 1e3:.0f} ms",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        inside(sys.argv[2])
    else:
        for workload in sys.argv[1:] or (WORKLOADS if DEVICE == "cuda" else ["allocation"]):
            outside(workload)
