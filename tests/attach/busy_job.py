"""A job with threads, loader workers and signal handlers, which checks each of its own results.

It prints a line when it is ready. When stdin closes, it prints what it did and its longest pause as JSON.
"""

import json
import math
import os
import select
import signal
import sys
import threading
import time
from pathlib import Path

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6))).to(device)
data, ballast = torch.randn(256, 64), [torch.ones(1 << 20, device=device) for _ in range(16)]
handled, rounds, longest_pause = threading.Semaphore(0), {}, 0.0


def epoch():
    """Each has new workers, so the job forks all the time."""
    results = []
    for batch in torch.utils.data.DataLoader(data, batch_size=16, num_workers=1):
        model.zero_grad()
        loss = model(batch.to(device)).square().mean()
        loss.backward()
        results.append((loss.item(), model[0].weight.grad.sum().item()))
    return results


def arithmetic():
    """It keeps numbers in the vector registers, in Python and in PyTorch."""
    time.sleep(0.005)
    return sum(math.sin(number) for number in range(3000)), (data @ data.T).tanh().sum().item()


def signalling():
    os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(0.02)
    return handled.acquire(timeout=60)


def sleeping():
    """A wait is neither cut short nor lost. A pause of the GIL's holder shows in how late it ends."""
    global longest_pause
    began, queued = time.monotonic(), time_queued()
    time.sleep(0.01)
    slept = time.monotonic() - began
    # Threads come and go, and take their totals with them.
    waited = sum(total - queued.get(thread, 0) for thread, total in time_queued().items())
    longest_pause = max(longest_pause, slept - 0.01 - waited)
    return slept >= 0.01


def time_queued():
    """How long each of this process's threads has waited for a processor, which is no pause of ours."""
    totals = {}
    for thread in threading.enumerate():
        try:
            statistics = Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text()
        except OSError:
            continue
        totals[thread] = int(statistics.split()[1]) / 1e9
    return totals


def repeat(work, expected):
    while not select.select([sys.stdin], [], [], 0)[0]:
        if (result := work()) != expected:
            print(f"{work.__name__} gave {result}, not {expected}", file=sys.stderr, flush=True)
            os._exit(1)
        rounds[work.__name__] = rounds.get(work.__name__, 0) + 1


signal.signal(signal.SIGUSR1, lambda *_: handled.release())
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
first = epoch()
tasks = [(arithmetic, arithmetic()), (signalling, True), (sleeping, True)]
threads = [threading.Thread(target=repeat, args=task) for task in tasks]
for thread in threads:
    thread.start()
print(flush=True)
repeat(epoch, first)
signal.setitimer(signal.ITIMER_REAL, 0)
while any(thread.is_alive() for thread in threads):
    time.sleep(0.01)
print(json.dumps({"rounds": rounds, "longest_pause": longest_pause}))
