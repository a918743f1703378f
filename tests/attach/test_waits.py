"""Whatever a job's only thread is waiting for, it goes on waiting, and then gets what it waited for."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from attaching import ENVIRONMENT, ask, bare_environment, running, watching

# Each wait is in a forked child, which has none of its parent's threads. The child prints its pid, and then
# the wait's result and the signals that Python reported to the wakeup descriptor.
JOB = """
    import ctypes, os, signal, sys, time, torch
    libc = ctypes.CDLL(None)
    libc.fgets.restype, libc.fdopen.restype = ctypes.c_char_p, ctypes.c_void_p
    buffer = ctypes.create_string_buffer(64)
    reported, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGUSR1, lambda *_: None)

    def sleep_in_full():
        began = time.monotonic()
        return libc.sleep(3), time.monotonic() - began >= 3

    print(flush=True)
    while True:
        wait = os.read(0, 1000)
        if os.fork() == 0:
            signal.set_wakeup_fd(wakeup)
            print(os.getpid(), flush=True)
            result = eval(wait)
            os.write(wakeup, b"\\0")
            print(result, list(os.read(reported, 100)[:-1]), flush=True)
            os._exit(0)
        os.wait()
"""
SIGNALLED = f"[{signal.SIGUSR1:d}]"
# The call, what ends it, and what the job then prints.
WAITS = {
    "pause": ("signal.pause()", "signal", f"None {SIGNALLED}"),
    "poll": ("libc.poll(None, 0, 600_000)", "signal", f"-1 {SIGNALLED}"),
    "epoll": ("libc.epoll_wait(libc.epoll_create1(0), buffer, 1, -1)", "signal", f"-1 {SIGNALLED}"),
    "fgets": ("libc.fgets(buffer, 64, ctypes.c_void_p(libc.fdopen(0, b'r')))", "line", "b'line\\n' []"),
    "sleep": ("sleep_in_full()", "time", "(0, True) []"),
}


@pytest.fixture(scope="module", params=["hook", "ptrace"])
def way_in(request, tmp_path_factory, without_tracing):
    """A job, and the command that `attach` must run under."""
    folder, python, before = tmp_path_factory.mktemp("job"), sys.executable, ()
    if request.param == "hook":
        python, before = bare_environment(folder)[0], without_tracing
        subprocess.run(["vramscope", "hook", "install", "--python", python], check=True)
    with running([python, "-W", "ignore", "-c", "if True:" + JOB], folder, env=ENVIRONMENT) as job:
        yield job, before


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_not_interrupted(way_in, wait, tmp_path):
    (job, before), (call, end, expected) = way_in, WAITS[wait]
    pid = int(ask(job, call))
    while ") S " not in Path(f"/proc/{pid}/stat").read_text():
        time.sleep(0.01)
    with watching(pid, tmp_path, before=before):
        pass
    if end == "signal":
        os.kill(pid, signal.SIGUSR1)
    elif end == "line":
        print("line", file=job.stdin, flush=True)
    assert job.stdout.readline().strip() == expected
