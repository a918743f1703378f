"""Every handler runs when it should, may free anything, and has its exception reach the job."""

import signal
import sys

import torch
from forcing import censuses, device


def interrupt(*_):
    global cache, raised
    cache = {str(index): [torch.ones((1 << 13) + index, device=device)] for index in range(10)}
    raised += 1
    raise KeyboardInterrupt


def wait_for_alarm(step):
    """In Python 3.13 an exception at the end of a loop can escape a `try` in the same function."""
    signal.setitimer(signal.ITIMER_REAL, 0.002)
    while raised == step:
        pass


raised = caught = 0
signal.signal(signal.SIGALRM, interrupt)
with censuses():
    for step in range(8):
        try:
            wait_for_alarm(step)
        except KeyboardInterrupt:
            caught += 1
print(raised, caught)
signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
with censuses():
    signal.setitimer(signal.ITIMER_REAL, 0.002)
    for _ in range(100):
        pass
    signal.sigtimedwait([], 10)
