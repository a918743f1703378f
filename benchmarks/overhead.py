"""What recording costs a job, against processes that have no vramscope in them.

    python benchmarks/overhead.py [--minute | --profile] [WORKLOAD ...]

Several pairs of processes, one bare and one recorded, run the same work. The two of a pair take steps in
turn on the same core, so that a change in the machine's speed reaches both. The supervisors run on the
other cores, and wake at their own pace. Two like processes can differ by 1% for their whole lives, so the
pairs are replaced several times. Intervals are two standard errors.
With --minute, one job runs undisturbed instead, to count its censuses and its supervisor's time.
With --profile, its threads are sampled, to see how long a step spends in the agent's own code.

The models need a GPU, transformers and torchvision.
"""

import argparse
import ctypes
import gc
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
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CORES = sorted(os.sched_getaffinity(0))
DEPTH = 30
ALLOCATIONS = 2000
TOKENS = 4
# Past the census that follows the 32nd backward pass.
WARM_UP = 36
STEPS_IN_A_ROUND = 8
SAMPLED_STEPS = 120
# Odd, so that it keeps step with nothing.
SAMPLE_NANOSECONDS = 100_003
BARE, RECORDED, PYTORCH = "bare", "vramscope", "PyTorch's recorder"
Step = Callable[[], None]
# The times of a bare step and of the other process's, for each turn of one pair.
Turns = list[list[float]]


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


def language_model() -> tuple[Any, torch.Tensor]:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device(DEVICE):
        return GPT2LMHeadModel(GPT2Config()).bfloat16(), torch.randint(50_000, (4, 256))


def gpt2() -> Step:
    model, tokens = language_model()
    return training(model, lambda: model(tokens, labels=tokens).loss)


def decoding() -> Step:
    """GPT-2 generates a few tokens, one at a time, and its cache grows with each."""
    model, tokens = language_model()
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    return partial(model.eval().generate, tokens[:, :64], **options)


def resnet50() -> Step:
    import torchvision

    model, images = torchvision.models.resnet50().to(DEVICE), torch.randn(32, 3, 224, 224, device=DEVICE)
    return training(model, lambda: model(images).square().mean())


def encoder(length: Callable[[], int]) -> Step:
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12).to(DEVICE)
    return training(model, lambda: model(torch.randn(8, length(), 128, device=DEVICE)).square().mean())


def transformer() -> Step:
    return encoder(lambda: 32)


def lengths() -> Step:
    """The same model, on a batch of another length in each step."""
    return encoder(partial(random.Random(5).randint, 16, 128))


WORKLOADS = {work.__name__: work for work in (allocation, gpt2, resnet50, transformer, lengths, decoding)}


def seconds(step: Step) -> float:
    began = time.perf_counter()
    step()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def pin(pid: int, cores: list[int]) -> None:
    for thread in os.listdir(f"/proc/{pid}/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def serve(kind: str) -> None:
    """Each line that it reads has a workload, a number of steps, and cores. It prints their times."""
    if kind == PYTORCH:
        torch.cuda.memory._record_memory_history(max_entries=100_000)
    built: dict[str, Step] = {}
    for workload, steps, cores in map(json.loads, sys.stdin):
        if os.sched_getaffinity(0) != set(cores):
            pin(os.getpid(), cores)
        if workload not in built:
            built.clear()
            gc.collect()
            torch.cuda.empty_cache()
            built[workload] = WORKLOADS[workload]()
        print(json.dumps([seconds(built[workload]) for _ in range(steps)]), flush=True)


def sample(workload: str, folder: str) -> None:
    """Runs inside a recorded job."""
    step, library = WORKLOADS[workload](), Path(folder, "sampler.so")
    subprocess.run(
        ["cc", "-shared", "-fPIC", Path(__file__).with_name("sampler.c"), "-o", library], check=True
    )
    sampler = ctypes.CDLL(library)
    usual = statistics.median(seconds(step) for _ in range(SAMPLED_STEPS))
    for thread in Path("/proc/self/task").iterdir():
        if int(thread.name) == os.getpid() or "autograd" in (thread / "comm").read_text():
            sampler.start(int(thread.name), SAMPLE_NANOSECONDS)
    for _ in range(SAMPLED_STEPS):
        seconds(step)
    sampler.stop()
    mappings = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "vramscope_agent" in line
    ]
    bounds = [int(bound, 16) for line in mappings for bound in line.split()[0].split("-")]
    addresses = (ctypes.c_ulong * ctypes.c_int.in_dll(sampler, "samples").value).in_dll(sampler, "addresses")
    inside = sum(bounds[0] <= address < bounds[-1] for address in addresses)
    spent = inside * SAMPLE_NANOSECONDS / 1e9 / SAMPLED_STEPS
    error = 2 / inside**0.5
    print(f"{workload}: {spent * 1e6:,.0f} us +-{error:.0%} in the agent = {spent / usual:.2%} of a step")


def profile(workload: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        recorder = ["vramscope", "run", "--output", f"{folder}/recording", "--"]
        command = [*recorder, sys.executable, __file__, "--sample", folder, workload]
        subprocess.run(command, stderr=subprocess.DEVNULL, check=True)


class Job(subprocess.Popen[str]):
    def __init__(self, kind: str, folder: str) -> None:
        self.kind, self.recording = kind, Path(folder, "recording")
        recorder = ["vramscope", "run", "--output", str(self.recording), "--"] if kind == RECORDED else []
        super().__init__(
            [*recorder, sys.executable, __file__, "--serve", kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONHASHSEED": "0"},
            text=True,
            start_new_session=True,
        )

    def begin(self, workload: str, steps: int, cores: list[int] = CORES) -> None:
        print(json.dumps([workload, steps, cores]), file=self.stdin, flush=True)

    def times(self) -> list[float]:
        assert self.stdout
        return list(json.loads(self.stdout.readline()))

    def take_step(self, workload: str) -> float:
        self.begin(workload, 1, cores=CORES[-1:])
        [took] = self.times()
        return took

    def supervisor_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def start(stack: ExitStack, kind: str) -> Job:
    job = stack.enter_context(Job(kind, stack.enter_context(tempfile.TemporaryDirectory())))
    stack.callback(os.killpg, job.pid, signal.SIGKILL)
    return job


def start_pairs(stack: ExitStack, copies: int) -> list[tuple[Job, Job]]:
    kinds = [RECORDED] * copies + [PYTORCH] * (DEVICE == "cuda")
    return [(start(stack, BARE), start(stack, kind)) for kind in kinds]


def take_turns(workload: str, pairs: list[tuple[Job, Job]], duration: float) -> list[tuple[str, Turns]]:
    jobs = {job for pair in pairs for job in pair}
    for job in jobs:
        job.begin(workload, WARM_UP)
    for job in jobs:
        job.times()
        if job.kind == RECORDED:
            pin(job.pid, CORES[:-1] or CORES)
    chance, end = random.Random(17), time.monotonic() + duration
    turns: dict[tuple[Job, Job], Turns] = {pair: [] for pair in pairs}
    while time.monotonic() < end:
        for pair in chance.sample(pairs, len(pairs)):
            order = chance.sample(pair, 2)
            steps = [{job: job.take_step(workload) for job in order} for _ in range(1 + STEPS_IN_A_ROUND)]
            # The first steps find the processor's caches full of another pair's.
            turns[pair] += [[times[job] for job in pair] for times in steps[1:]]
    return [(other.kind, times) for (_, other), times in turns.items()]


def compare(workloads: list[str], copies: int, batches: int, duration: float) -> None:
    results: dict[str, list[tuple[str, Turns]]] = {workload: [] for workload in workloads}
    for _ in range(batches):
        os.sched_setaffinity(0, CORES)
        with ExitStack() as stack:
            pairs = start_pairs(stack, copies)
            # A virtual core that falls idle wakes cold, and perhaps on another real one.
            os.sched_setaffinity(0, CORES[-1:])
            for workload in workloads:
                # An allocation's turns are short, and its processes hardly differ.
                results[workload] += take_turns(
                    workload, pairs, duration / (4 if workload == "allocation" else 1)
                )
                describe(workload, results[workload])


def describe(workload: str, pairs: list[tuple[str, Turns]]) -> None:
    """A pair's figure is its median. The interval is over pairs, as processes differ more than turns."""
    usual = statistics.median(bare for _, times in pairs for bare, _ in times)
    unit = usual * 1e6 / (ALLOCATIONS if workload == "allocation" else 1)
    fewest = min(len(times) for _, times in pairs)
    print(f"{workload}: {unit:,.2f} us bare, at least {fewest} steps in each pair")
    added: dict[str, list[float]] = {}
    for kind, times in pairs:
        added.setdefault(kind, []).append(statistics.median(other / bare - 1 for bare, other in times))
    for kind, shares in added.items():
        share = statistics.fmean(shares)
        error = f" +-{2 * statistics.stdev(shares) / len(shares) ** 0.5:.2%}" if len(shares) > 1 else ""
        print(
            f"  {kind:20} {share * unit:+10,.2f} us = {share:+.2%}{error}, of {len(shares)} pairs", flush=True
        )


def minute(workload: str) -> None:
    with ExitStack() as stack:
        job = start(stack, RECORDED)
        job.begin(workload, WARM_UP)
        job.times()
        reports, shares = [], []
        for _ in range(2):
            began, used = time.monotonic(), job.supervisor_seconds()
            while time.monotonic() < began + 30:
                job.begin(workload, STEPS_IN_A_ROUND)
                job.times()
            shares.append((job.supervisor_seconds() - used) / (time.monotonic() - began))
            reports.append(subprocess.check_output(["vramscope", "report", job.recording, "--json", "-"]))
    halfway, last = (json.loads(report)["processes"][0] for report in reports)
    print(
        f"{workload}: {last['censuses']} censuses took {last['census_seconds']:.3f} s, the longest"
        f" {last['longest_census_seconds']:.3f} s; {last['censuses'] - halfway['censuses']} came after 30 s;"
        f" the supervisor took {shares[0]:.2%} of a core, and after 30 s {shares[1]:.2%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", default=list(WORKLOADS) if DEVICE == "cuda" else ["allocation"]
    )
    parser.add_argument("--minute", action="store_true")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--copies", type=int, default=7, help="how many pairs are alive at once")
    parser.add_argument(
        "--batches", type=int, default=3, help="how many sets of pairs; each prints the total so far"
    )
    parser.add_argument("--seconds", type=float, default=25, help="how long a set runs each workload")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--sample", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
    elif options.sample:
        sample(options.workloads[0], options.sample)
    elif options.profile or options.minute:
        for workload in options.workloads:
            (profile if options.profile else minute)(workload)
    else:
        compare(options.workloads, options.copies, options.batches, options.seconds)


if __name__ == "__main__":
    main()
