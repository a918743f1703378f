"""Drives the installed `vramscope` as a user would."""

import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    report: dict
    recording: Path

    @property
    def alarms(self):
        return [finding for finding in self.report["findings"] if finding["severity"] != "note"]

    def use(self, device, role="main"):
        """One process's figures on one device."""
        (process,) = [process for process in self.report["processes"] if process["role"] == role]
        (use,) = [use for use in process["devices"] if use["device"] == device]
        return use


@pytest.fixture
def record(tmp_path):
    """Runs a script's text as train.py, or a command given as a list, under `vramscope run`.

    `gpus` puts it on that many simulated GPUs, with `simulator` as further options for them.
    """
    runs = iter(range(1000))

    def record(job, *arguments, gpus=0, simulator=(), options=(), **keywords):
        if isinstance(job, str):
            (tmp_path / "train.py").write_text(textwrap.dedent(job))
            job = [sys.executable, "train.py"]
        recording = tmp_path / f"recording-{next(runs)}"
        report = recording.with_suffix(".json")
        machine = ["vramscope-sim", "--gpus", str(gpus), *simulator, "--"] if gpus else []
        command = [*machine, "vramscope", "run", "--output", recording, "--json", report, *options, "--"]
        done = subprocess.run(
            [*command, *job, *arguments], cwd=tmp_path, capture_output=True, text=True, **keywords
        )
        assert report.exists(), done.stderr
        return Run(done.returncode, done.stdout, done.stderr, json.loads(report.read_text()), recording)

    return record


@pytest.fixture
def replay(tmp_path):
    """Gives what `vramscope report` says of a recording, as if its job had just run."""

    def replay(recording):
        command = ["vramscope", "report", recording, "--json", tmp_path / "replayed.json"]
        verdict = subprocess.check_output(command, text=True)
        report = json.loads((tmp_path / "replayed.json").read_text())
        return Run(report["job"]["exit_status"], "", verdict, report, recording)

    return replay


@pytest.fixture(scope="session")
def prelude(tmp_path_factory):
    """A line of Python that loads a stand-in for PyTorch's allocator as `c10`."""
    library = tmp_path_factory.mktemp("c10") / "libc10.so"
    source = Path(__file__).parent / "supervisor/fake_torch.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libc10.so", source, "-o", library], check=True)
    return f"import ctypes, os, sys; c10 = ctypes.CDLL({str(library)!r})\n"
