import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest

# A job that takes GPU memory as PyTorch's allocator does, without the seconds that importing PyTorch takes.
WITHOUT_TORCH = """
import ctypes, os, sys, time

cuda = ctypes.CDLL(None)

def take(gib):
    address, size = ctypes.c_void_p(), ctypes.c_size_t(int(gib * 2**30))
    assert any(cuda.cudaMalloc(ctypes.byref(address), size) == 0 for attempt in range(2))
"""


@dataclass
class Answer:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    @property
    def fit(self):
        assert self.report, self.stderr
        return self.report["fit"]


@pytest.fixture
def fit(tmp_path):
    """Runs a script's text as train.py under `vramscope fit`."""

    def fit(script, *options, launcher=(sys.executable,), arguments=(), wrapper=(), **keywords):
        script = textwrap.dedent(script)
        (tmp_path / "train.py").write_text(script if "import torch" in script else WITHOUT_TORCH + script)
        report = tmp_path / "fit.json"
        report.unlink(missing_ok=True)
        command = [*wrapper, "vramscope", "fit", "--json", report, *options, "--", *launcher, "train.py"]
        done = subprocess.run(
            [*command, *arguments], cwd=tmp_path, capture_output=True, text=True, **keywords
        )
        parsed = json.loads(report.read_text()) if report.exists() else None
        return Answer(done.returncode, done.stdout, done.stderr, parsed)

    return fit
