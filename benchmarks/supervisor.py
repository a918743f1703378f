"""What the supervisor, the recording and the census cost. None of it needs a GPU.

python benchmarks/supervisor.py [child] [keep_up] [workers] [stopped] [census] [long_run]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIB = 1 << 20
# The job's last act, while the supervisor is still there to be measured.
EPILOGUE = """
import os
with open("supervisor", "w") as out:
    out.write(open(f"/proc/{os.getppid()}/stat").read() + open(f"/proc/{os.getppid()}/status").read())
    out.write(f"Descriptors: {len(os.listdir(f'/proc/{os.getppid()}/fd'))}")
"""
RANKS = """
import ctypes, os, time
c10 = ctypes.CDLL("./libc10.so")
for rank in range({ranks}):
    if os.fork() == 0:
        began = time.monotonic()
        ctypes.CDLL(None).srandom(rank + 1)
        for step in range({steps}):
            c10.step(3000)
            if rank == 0:
                c10.leak(4096)
            time.sleep(max(0, began + step * 3000 / {rate} - time.monotonic()))
        os._exit(0)
for rank in range({ranks}):
    os.wait()
"""
TRAINING = """
import json, subprocess, sys, time, torch
records = [{"id": [index]} for index in range(2_500_000)]
model, kept = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(24))), []
optimizer, began, start_up = torch.optim.Adam(model.parameters()), time.monotonic(), None
while time.monotonic() - began < 70:
    optimizer.zero_grad()
    output = model(torch.randn(64, 512))
    output.sum().backward()
    optimizer.step()
    kept.append(output.detach())
    if start_up is None and time.monotonic() - began > 10:
        start_up = subprocess.run(["vramscope", "report", "run", "--json", "start-up"], capture_output=True)
"""


@dataclass
class Measured:
    folder: Path
    report: dict[str, Any]
    cpu_seconds: float
    status: dict[str, str]

    @property
    def events(self) -> int:
        uses = [use for process in self.report["processes"] for use in process["devices"]]
        return sum(use["allocations"] + use["frees"] for use in uses)

    def __str__(self) -> str:
        seconds = self.report["job"]["seconds"]
        disk = sum(path.stat().st_size for path in self.folder.rglob("*.segment"))
        return (
            f"{self.events:,} events in {seconds:.1f} s, {self.report['dropped_events']:,} dropped;"
            f" supervisor at {self.cpu_seconds / seconds:.1%} of a core,"
            f" {int(self.status['VmHWM'].split()[0]) >> 10} MiB at most,"
            f" {self.status['Descriptors'].strip()} descriptors at the end; {disk / MIB:.1f} MiB on disk"
        )


def measure(folder: Path, job: str) -> Measured:
    source = Path(__file__).with_name("load.c")
    build = ["cc", "-O1", "-shared", "-fPIC", "-Wl,-soname,libc10.so", str(source), "-o", "libc10.so"]
    subprocess.run(build, cwd=folder, check=True)
    (folder / "job.py").write_text(textwrap.dedent(job) + EPILOGUE)
    command = ["vramscope", "run", "--output", "run", "--json", "json", "--", sys.executable, "job.py"]
    subprocess.run(command, cwd=folder, check=True, stderr=subprocess.DEVNULL)
    stat, *status = (folder / "supervisor").read_text().splitlines()
    ticks = sum(map(int, stat.rpartition(")")[2].split()[11:13]))
    fields = {name: value for name, _, value in (line.partition(":") for line in status)}
    return Measured(
        folder, json.loads((folder / "json").read_text()), ticks / os.sysconf("SC_CLK_TCK"), fields
    )


def child(folder: Path) -> None:
    """A child that never loads PyTorch, and the memory that the agent adds to one that allocates."""
    job = """
        import ctypes, json, os, time
        plain, pairs = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}, []
        def run(environment):
            began = time.perf_counter()
            os.waitpid(os.posix_spawn("/bin/true", ["true"], environment), 0)
            return time.perf_counter() - began
        pairs = [run(os.environ) - run(plain) for _ in range(500)]
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
        c10, before = ctypes.CDLL("./libc10.so"), resident()
        for site in range(100):
            lines = compile("c10.step(100)\\n" * 1000, f"file{site}", "exec")
            exec(lines)
            time.sleep(0.02)
        json.dump([pairs, resident() - before], open("child", "w"))
    """
    measure(folder, job)
    added, resident = json.loads((folder / "child").read_text())
    low, middle, high = (seconds * 1e3 for seconds in statistics.quantiles(added, n=4))
    print(f"/bin/true takes {middle:.2f} ms longer (quartiles {low:.2f} to {high:.2f})")
    print(f"a process with 100,000 stacks and a used ring grows by {resident / MIB:.1f} MiB")


def keep_up(folder: Path) -> None:
    print(measure(folder, RANKS.format(ranks=8, steps=700, rate=100_000)))


def workers(folder: Path) -> None:
    job = """
        import ctypes, os, time
        c10 = ctypes.CDLL("./libc10.so")
        for _ in range(10_000):
            if os.fork() == 0:
                c10.step(100)
                os._exit(0)
            os.wait()
        time.sleep(1)
    """
    print(measure(folder, job))


def stopped(folder: Path) -> None:
    """The job goes on while its supervisor is stopped for a minute."""
    job = """
        import ctypes, json, os, signal, time
        c10 = ctypes.CDLL("./libc10.so")
        def work(seconds):
            end, steps = time.monotonic() + seconds, []
            while (began := time.monotonic()) < end:
                c10.step(3000)
                steps.append(time.monotonic() - began)
                time.sleep(0.03)
            return steps
        before = work(10)
        os.kill(os.getppid(), signal.SIGSTOP)
        during = work(60)
        os.kill(os.getppid(), signal.SIGCONT)
        work(2)
        json.dump([before, during], open("steps", "w"))
    """
    run = measure(folder, job)
    for when, steps in zip(("before", "during"), json.loads((folder / "steps").read_text()), strict=True):
        median, longest = statistics.median(steps) * 1e3, max(steps) * 1e3
        print(f"{when}: a step takes {median:.2f} ms, and at most {longest:.2f}")
    print(f"{run}\napproximate: {run.report['approximate']}; findings: {len(run.report['findings'])}")


def census(folder: Path) -> None:
    """Training with a leak, and five million Python objects on the heap."""
    run = measure(folder, TRAINING)
    early_report = json.loads((folder / "start-up").read_text())
    early, late = early_report["processes"][0], run.report["processes"][0]
    seconds = run.report["job"]["seconds"] - early_report["job"]["seconds"]
    print(
        f"{early['census_seconds']:.3f} s in the first 10 s of training,"
        f" {(late['census_seconds'] - early['census_seconds']) / seconds:.3%} of the next {seconds:.0f} s;"
        f" the longest of {late['censuses']} took {late['longest_census_seconds'] * 1e3:.0f} ms,"
        f" and {late['partial_censuses']} were partial;"
        f" holders: {[each['holder'] for each in run.report['findings']]}"
    )


def long_run(folder: Path) -> None:
    run = measure(folder, RANKS.format(ranks=4, steps=83_400, rate=1_100_000))
    found = [(each["summary"], each["locations"][0]["source"].strip()) for each in run.report["findings"]]
    print(f"{run}\n{found}")


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (child, keep_up, workers, stopped, census, long_run)}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as scratch:
            began = time.monotonic()
            benchmarks[name](Path(scratch))
            print(f"({name}: {time.monotonic() - began:.0f} s)\n", flush=True)
