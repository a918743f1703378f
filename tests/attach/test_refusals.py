"""What cannot be attached to gets one line with the cause and the remedy, and is not touched."""

import os
import signal
import subprocess
import sys

import pytest
from attaching import ask, running, traces

# It has what `attach` looks for, and starts in a moment.
JOB = """
    import ctypes, importlib.util, os, sys, threading
    for library in "global_deps", "python":
        folder = os.path.dirname(importlib.util.find_spec("torch").origin)
        ctypes.CDLL(f"{folder}/lib/libtorch_{library}.so", ctypes.RTLD_GLOBAL)
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.start()
    print(flush=True)
    for line in sys.stdin:
        print(eval(line), flush=True)
"""
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
def job(tmp_path):
    with running(JOB, tmp_path) as job:
        yield job


def refusal(pid, folder, *before):
    command = [*before, "vramscope", "attach", str(pid), "--for", "0"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert not list(folder.glob("vramscope-*"))
    return done.stderr


def is_untouched(job):
    return not traces(job.pid) and ask(job, "1 + 1") == "2"


def test_gone(tmp_path):
    with subprocess.Popen(["true"]) as ended:
        os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
        assert f"there is no process {ended.pid}" in refusal(ended.pid, tmp_path)
    assert "vramscope top" in refusal(ended.pid, tmp_path)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["sh", "-c", "echo; read line"], "is not Python"),
        ([sys.executable, "-c", "input('\\n')"], "has not imported PyTorch"),
    ],
)
def test_nothing_to_watch(tmp_path, command, cause):
    with running(command, tmp_path) as other:
        assert cause in refusal(other.pid, tmp_path)
        assert not traces(other.pid)


def test_a_thread_or_a_stopped_process(job, tmp_path):
    assert f"give its process, {job.pid}" in refusal(ask(job, "thread.native_id"), tmp_path)
    job.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, job.pid, os.WSTOPPED)
    assert f"kill -CONT {job.pid}" in refusal(job.pid, tmp_path)
    job.send_signal(signal.SIGCONT)
    assert is_untouched(job)


def test_traced(job, tmp_path):
    assert ask(job, "ctypes.CDLL(None).ptrace(0, 0, 0, 0)") == "0"
    assert f"being traced by process {os.getpid()}" in refusal(job.pid, tmp_path)
    assert is_untouched(job)


def test_a_kernel_that_forbids_tracing(job, tmp_path, without_tracing):
    line = refusal(job.pid, tmp_path, *without_tracing)
    assert "forbids tracing" in line
    assert "vramscope hook install" in line
    assert is_untouched(job)


@as_root
def test_another_user(job, tmp_path):
    # It stays able to run a vramscope that only root can read.
    nobody = ["setpriv", "--reuid", "65534", "--inh-caps", "+dac_override", "--ambient-caps", "+dac_override"]
    assert "belongs to another user (uid 0)" in refusal(job.pid, tmp_path, *nobody)
    assert is_untouched(job)


@as_root
def test_another_container(job, tmp_path):
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("namespaces cannot be made here")
    assert "in another container" in refusal(job.pid, tmp_path, "unshare", "--net")
    assert is_untouched(job)


def test_stuck_in_native_code_is_a_time_out(job, tmp_path):
    """It holds the GIL in a call of C, which returns when it can read a byte."""
    reading, writing = os.pipe()
    ask(job, f"(pipe := os.open('/proc/{os.getpid()}/fd/{reading}', os.O_RDONLY))")
    stuck = "[print(flush=True), *iter(lambda: ctypes.PyDLL(None).read(pipe, bytes(2), 1), 1)][0]"
    ask(job, stuck)
    assert "did not answer" in refusal(job.pid, tmp_path)
    os.write(writing, b"x")
    assert job.stdout.readline() == "None\n"
    assert ask(job, "1 + 1") == "2"
    assert traces(job.pid) <= {"library"}
