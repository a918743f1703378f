"""What recording costs a job, against processes that have no vramscope in them.

    python benchmarks/overhead.py [--minute] [allocation] [gpt2] [resnet50] [transformer]

Several processes of each kind run the same work, and take short turns in a shuffled order, so that a change
in the machine's speed reaches them all. A process and its supervisor are stopped during another's turn.
With --minute, one job runs undisturbed instead, to count its censuses and its supervisor's time.

The models need a GPU, transformers and torchvision.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEPTH = 30
ALLOCATIONS = 2000
WARM_UP = 20
TURN = 4
BARE, RECORDED = "bare", "vramscope"
# These are values of `stacks` for PyTorch's own recorder.
PYTORCH = {"PyTorch, Python stacks": "python", "PyTorch, default": "all"}
Step = Callable[[], None]


def at_depth(depth: int, step: Step) -> None:
    return step() if depth <= 1 else at_depth(depth - 1, step)


def allocation() -> Step:
    device = torch.device(DEVICE)

    def allocate_and_free() -> None:
        for _ in range(ALLOCATIONS):
            # This is large enough for its operator and shape to be recorded.
            torch.empty(16384, device=device)

    # Four frames lead here, and one more is the loop's.
    return partial(at_depth, DEPTH - 5, allocate_and_free)


def training(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def gpt2() -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device(DEVICE):
        model, tokens = GPT2LMHeadModel(GPT2Config()).bfloat16(), torch.randint(50_000, (4, 256))
    return training(model, lambda: model(tokens, labels=tokens).loss)


def resnet50() -> Step:
    import torchvision

    model, images = torchvision.models.resnet50().to(DEVICE), torch.randn(32, 3, 224, 224, device=DEVICE)
    return training(model, lambda: model(images).square().mean())


def transformer() -> Step:
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model, inputs = torch.nn.TransformerEncoder(layer, 12).to(DEVICE), torch.randn(8, 32, 128, device=DEVICE)
    return training(model, lambda: model(inputs).square().mean())


WORKLOADS = {work.__name__: work for work in (allocation, gpt2, resnet50, transformer)}


def seconds(step: Step) -> float:
    began = time.perf_counter()
    step()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def serve(workload: str, kind: str) -> None:
    """For each number that it reads, it takes that many steps and prints their times."""
    if kind in PYTORCH:
        torch.cuda.memory._record_memory_history(stacks=PYTORCH[kind], max_entries=100_000)
    step = WORKLOADS[workload]()
    for line in sys.stdin:
        print(json.dumps([seconds(step) for _ in range(int(line))]), flush=True)


class Job(subprocess.Popen[str]):
    def __init__(self, workload: str, kind: str, folder: str) -> None:
        self.kind, self.recording = kind, Path(folder, "recording")
        self.turns: list[float] = []
        recorder = ["vramscope", "run", "--output", str(self.recording), "--"] if kind == RECORDED else []
        super().__init__(
            [*recorder, sys.executable, __file__, "--serve", kind, workload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONHASHSEED": "0"},
            text=True,
            start_new_session=True,
        )

    def begin(self, steps: int) -> None:
        os.killpg(self.pid, signal.SIGCONT)
        print(steps, file=self.stdin, flush=True)

    def times(self) -> list[float]:
        assert self.stdout
        return list(json.loads(self.stdout.readline()))

    def stop(self) -> None:
        os.killpg(self.pid, signal.SIGSTOP)

    def supervisor_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def start(stack: ExitStack, workload: str, kind: str) -> Job:
    job = stack.enter_context(Job(workload, kind, stack.enter_context(tempfile.TemporaryDirectory())))
    stack.callback(os.killpg, job.pid, signal.SIGKILL)
    job.begin(WARM_UP)
    return job


def compare(workload: str, copies: int, rounds: int) -> None:
    kinds = [BARE, RECORDED] * copies + (list(PYTORCH) if DEVICE == "cuda" else [])
    chance = random.Random(17)
    with ExitStack() as stack:
        jobs = [start(stack, workload, kind) for kind in kinds]
        for job in jobs:
            job.times()
        for job in jobs:
            job.stop()
        for _ in range(rounds):
            for job in chance.sample(jobs, len(jobs)):
                # The first step of a turn finds the processor's caches full of another's.
                job.begin(1 + TURN)
                job.turns.append(statistics.median(job.times()[1:]))
                job.stop()
    describe(workload, jobs)


def describe(workload: str, jobs: list[Job]) -> None:
    """Each turn is divided by its round's bare ones. The interval is over processes, which differ most."""
    bare = [
        statistics.fmean(turns)
        for turns in zip(*(job.turns for job in jobs if job.kind == BARE), strict=True)
    ]
    ratios: dict[str, list[float]] = {}
    for job in jobs:
        ratio = statistics.median(own / usual for own, usual in zip(job.turns, bare, strict=True))
        ratios.setdefault(job.kind, []).append(ratio)
    unit = statistics.median(bare) * 1e6 / (ALLOCATIONS if workload == "allocation" else 1)
    print(f"{workload}: {unit:,.2f} us bare")
    usual = ratios.pop(BARE)
    for kind, own in ratios.items():
        added = statistics.fmean(own) / statistics.fmean(usual) - 1
        spread = statistics.variance(own if len(own) > 1 else usual)
        error = 2 * (spread / len(own) + statistics.variance(usual) / len(usual)) ** 0.5
        print(f"  {kind:24} {added * unit:+10,.2f} us = {added:+.2%} +-{error:.2%} (95%)", flush=True)


def minute(workload: str) -> None:
    with ExitStack() as stack:
        job = start(stack, workload, RECORDED)
        job.times()
        began, used = time.monotonic(), job.supervisor_seconds()
        reports = []
        for until in 30, 60:
            while time.monotonic() < began + until:
                job.begin(TURN)
                job.times()
            reports.append(subprocess.check_output(["vramscope", "report", job.recording, "--json", "-"]))
        share = (job.supervisor_seconds() - used) / (time.monotonic() - began)
    halfway, last = (json.loads(report)["processes"][0] for report in reports)
    print(
        f"{workload}: {last['censuses']} censuses took {last['census_seconds']:.3f} s, the longest"
        f" {last['longest_census_seconds']:.3f} s; {last['censuses'] - halfway['censuses']} came after 30 s;"
        f" the supervisor took {share:.1%} of a core"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", default=list(WORKLOADS) if DEVICE == "cuda" else ["allocation"]
    )
    parser.add_argument("--minute", action="store_true")
    parser.add_argument("--copies", type=int, default=6, help="processes with vramscope, and as many without")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for workload in options.workloads:
        if options.serve:
            serve(workload, options.serve)
        elif options.minute:
            minute(workload)
        else:
            compare(workload, options.copies, options.rounds)


if __name__ == "__main__":
    main()
