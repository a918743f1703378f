"""A job behaves under `vramscope run` as it does without it."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

COUNTS_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while (received := signal.sigtimedwait(signal.valid_signals(), 60).si_signo) != signal.SIGRTMAX:
    print(int(received), flush=True)
"""


def under(tmp_path, *command, options=()):
    return ["vramscope", "run", "--output", str(tmp_path / "out"), *options, "--", *command]


def test_streams_and_status_are_the_jobs(tmp_path):
    command = under(tmp_path, "sh", "-c", "cat; echo oops >&2; exit 7")
    done = subprocess.run(command, input=b"\x00\xff in", capture_output=True)
    assert (done.returncode, done.stdout) == (7, b"\x00\xff in")
    assert done.stderr.startswith(b"oops\n")
    assert b"no process made a PyTorch tensor" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, signal.SIGSEGV, signal.SIGPIPE])
def test_death_by_a_signal_is_passed_on(record, number):
    def default_dispositions():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    run = record(["sh", "-c", f"ulimit -c 0; kill -{number:d} $$"], preexec_fn=default_dispositions)
    assert (run.status, run.report["job"]["exit_status"]) == (-number, 128 + number)


def test_the_job_inherits_no_mask_disposition_or_descriptor_of_ours(tmp_path):
    def unusual_signals():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    for index, probe in enumerate(
        [["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"], ["ls", "/proc/self/fd"]]
    ):
        plain, recorded = (
            subprocess.run(command, capture_output=True, preexec_fn=unusual_signals).stdout
            for command in (probe, under(tmp_path / str(index), *probe))
        )
        assert recorded == plain != b""


def waiting_for_signals(tmp_path, **keywords):
    command = under(tmp_path, sys.executable, "-c", COUNTS_SIGNALS)
    run = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **keywords)
    assert run.stdout.readline() == "ready\n"
    return run


def test_each_signal_arrives_once(tmp_path):
    with waiting_for_signals(tmp_path, start_new_session=True) as run:
        for number in sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGRTMAX}):
            # In the other order, the two could merge while the first is still pending in the supervisor.
            for send in (os.kill, os.killpg):
                send(run.pid, number)
                assert int(run.stdout.readline()) == number
        os.kill(run.pid, signal.SIGRTMAX)
        assert run.stdout.read() == ""
    assert run.returncode == 0


@pytest.mark.parametrize("pattern", [b"--output", b"sigtimedwait"])
def test_a_signal_that_is_sent_by_pattern_arrives_once(tmp_path, pattern):
    with waiting_for_signals(tmp_path, start_new_session=True) as run:
        children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        matching = [pid for pid in children if pattern in Path(f"/proc/{pid}/cmdline").read_bytes()]
        for pid in [*matching, run.pid]:
            os.kill(int(pid), signal.SIGRTMIN)
        os.kill(run.pid, signal.SIGRTMAX)
        assert run.stdout.read().split() == [str(int(signal.SIGRTMIN))]


def test_real_time_signals_keep_their_count(tmp_path):
    with waiting_for_signals(tmp_path, start_new_session=True) as run:
        for send in [os.kill, os.killpg] * 100:
            send(run.pid, signal.SIGRTMIN)
        os.kill(run.pid, signal.SIGRTMAX)
        assert run.stdout.read().split() == [str(int(signal.SIGRTMIN))] * 200


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_shell_sees_the_job_stop_and_continue(tmp_path, send):
    command = under(tmp_path, "sh", "-c", "echo $$; read line; echo $line")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, preexec_fn=os.setpgrp, **pipes) as run:
        job = int(run.stdout.readline())
        send(run.pid, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(run.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        assert "(stopped)" in Path(f"/proc/{job}/status").read_text()
        send(run.pid, signal.SIGCONT)
        assert run.communicate("awake\n")[0] == "awake\n"
    assert run.returncode == 0


def test_a_closed_stream_stays_closed(tmp_path):
    probe = under(tmp_path, "sh", "-c", "test -e /proc/$$/fd/0; echo $?")
    assert subprocess.run(["sh", "-c", '"$@" <&-', "sh", *probe], capture_output=True).stdout == b"1\n"


@pytest.mark.parametrize("status", [0, 7])
def test_a_verdict_that_cannot_be_written_leaves_the_status_and_the_other_forms(tmp_path, status):
    options = ["--json", "/dev/full", "--html", tmp_path / "page.html"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(under(tmp_path, "sh", "-c", f"exit {status}", options=options), stderr=full)
    assert done.returncode == status
    assert "</html>" in (tmp_path / "page.html").read_text()


def test_the_terminal_is_the_jobs_own(tmp_path):
    job = "import os, time; print(os.tcgetpgrp(0) == os.getpgrp(), input(), flush=True)\n"
    # A signal that comes just before a sleep does not interrupt it, so the sleeps are short.
    job += "while True: time.sleep(0.05)"
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execvp("vramscope", under(tmp_path, sys.executable, "-c", job))
    screen = b""
    for typed, awaited in [(b"hello\n", b"True hello"), (b"\x03", b"recorded in")]:
        os.write(terminal, typed)
        while awaited not in screen:
            screen += os.read(terminal, 4096)
    assert screen.count(b"KeyboardInterrupt") == 1
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGINT
    os.close(terminal)


@pytest.mark.parametrize("name", ["pt_autograd_0", "pt_gloo_runloop"])
def test_a_busy_worker_of_pytorch_gets_the_gil_before_python_finalises(record, name):
    run = record(f"""
        import ctypes, hashlib, os, threading, torch

        def work():
            PR_SET_NAME = 15
            ctypes.CDLL(None).prctl(PR_SET_NAME, b"{name}")
            started.set()
            hashlib.sha256(bytes(32 << 20))
            os.write(1, b"finished")

        torch.ones(1)
        started = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        started.wait()
    """)
    assert (run.status, run.stdout) == (0, "finished")


def test_a_missing_command_is_127_and_leaves_nothing(tmp_path):
    done = subprocess.run(under(tmp_path, "no-such-program"), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (127, "vramscope: no-such-program: command not found\n")
    assert not (tmp_path / "out").exists()


def test_a_static_program_runs_and_is_named(record, tmp_path):
    (tmp_path / "seven.c").write_text("int main(void) { return 7; }")
    subprocess.run(["cc", "-static", "seven.c", "-o", "seven"], cwd=tmp_path, check=True)
    run = record(["./seven"])
    assert run.status == 7
    assert run.report["notices"] == [
        "nothing was seen: ./seven is statically linked, so the agent cannot be loaded into it"
    ]


def test_mistakes_show_before_the_job_starts(tmp_path):
    subprocess.run(under(tmp_path, "true"), check=True, capture_output=True)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.segment")}
    for command, complaint in [
        (under(tmp_path, "echo", "ran"), "already holds a recording"),
        (under(tmp_path / "new", "echo", "ran", options=["--json", "/no/such/x.json"]), "no folder /no/such"),
        (under(tmp_path / "new", "echo", "ran", options=["--html", "/proc/x.html"]), "cannot write /proc/x"),
    ]:
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (2, "")
        assert complaint in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.segment")} == before != {}


def test_fail_on_gates_a_build_and_accept_opens_it(record):
    leak = """
        import torch
        kept = []
        for step in range(40):
            kept.append(torch.zeros(1 << 19))
    """
    run = record(leak, options=["--fail-on", "warning"])
    assert (run.status, [alarm["kind"] for alarm in run.alarms]) == (1, ["tensor-accumulation"])
    (run.recording.parent / "train.py").unlink()

    def report(*options):
        return subprocess.run(
            ["vramscope", "report", run.recording, *options], capture_output=True, text=True
        )

    assert json.loads(report("--json", "-").stdout) == run.report
    assert "kept.append(torch.zeros(1 << 19))" in report().stdout
    assert report().returncode == 0
    assert report("--fail-on", "error", "--accept", "tensor-accumulation@train.py:5").returncode == 0
    assert report("--fail-on", "error", "--accept", "tensor-accumulation@train.py:4").returncode == 1
