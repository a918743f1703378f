"""Starts jobs bare, and attaches to them as a user would."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
import venv
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
ON_REAL_GPU = os.environ.get("VRAMSCOPE_TEST_GPU") == "1"
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
if not ON_REAL_GPU:
    ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = ""


@contextlib.contextmanager
def running(command, folder, **keywords):
    """A job that has printed its first line. It reads from a pipe, and is killed afterwards."""
    if isinstance(command, str):
        (folder / "train.py").write_text(textwrap.dedent(command))
        command = [sys.executable, "train.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, cwd=folder, start_new_session=True, **{"env": ENVIRONMENT, **pipes, **keywords}
    ) as job:
        try:
            assert job.stdout.readline()
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def ask(job, line):
    print(line, file=job.stdin, flush=True)
    return job.stdout.readline().strip()


@dataclass
class Watch:
    announcement: str = ""
    text: str = ""
    report: dict | None = None

    @property
    def alarms(self):
        return [finding for finding in self.report["findings"] if finding["severity"] != "note"]

    def earlier(self, device):
        """The bytes from before the attach, by holder and role."""
        uses = [use for process in self.report["processes"] for use in process["devices"]]
        lines = [line for use in uses if use["device"] == device for line in use["peak_lines"]]
        return {
            (line["earlier_holder"], line["role"]): line["bytes"]
            for line in lines
            if "earlier_holder" in line
        }


@contextlib.contextmanager
def watching(pid, folder, *options, before=(), env=ENVIRONMENT):
    """Attaches for as long as the block lasts, and then presses Ctrl-C."""
    watch, report = Watch(), folder / "attach.json"
    command = [*before, "vramscope", "attach", str(pid), "--for", "600", "--json", report, *options]
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as attach:
        try:
            watch.announcement = attach.stderr.readline()
            assert "watching" in watch.announcement, watch.announcement
            yield watch
        finally:
            attach.send_signal(signal.SIGINT)
            watch.text = attach.communicate()[1]
    assert attach.returncode == 0, watch.text
    watch.report = json.loads(report.read_text())


def traces(pid):
    """What shows that the agent is in a process: its library, its thread and its buffer of events."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    names = set()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            names.add((thread / "comm").read_text().strip())
    signs = {
        "library": "_agent." in maps,
        "thread": "vramscope" in names,
        "buffer": "memfd:vramscope" in maps,
    }
    return {sign for sign, is_there in signs.items() if is_there}


def machine_of(pid):
    """The environment in which `vramscope-sim` runs its command, so that another sees the same GPUs."""
    return dict(line.split("=", 1) for line in Path(f"/proc/{pid}/environ").read_text().split("\0") if line)


def bare_environment(folder):
    """The Python and the site-packages of a new environment that has PyTorch, and no vramscope."""
    venv.create(folder / "venv", symlinks=True)
    (site,) = (folder / "venv/lib").glob("python*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "vramscope" not in package.name and package.suffix != ".pth":
            (site / package.name).symlink_to(package)
    return folder / "venv/bin/python", site
