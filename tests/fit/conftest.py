import functools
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

# An optimizer imports Dynamo only to hide its methods from it, which takes as long as importing PyTorch.
WITHOUT_DYNAMO = """
import sys, types, torch
stub = types.SimpleNamespace(disable=lambda method, *_, **__: method, graph_break=lambda: None)
sys.modules["torch._dynamo"] = torch._dynamo = stub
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


def run_fit(folder, script, *options, launcher=(sys.executable,), arguments=(), wrapper=(), **keywords):
    """Runs a script's text as train.py under `vramscope fit`. The script can import `without_dynamo`."""
    script = textwrap.dedent(script)
    (folder / "train.py").write_text(script if "import torch" in script else WITHOUT_TORCH + script)
    if "without_dynamo" in script:
        (folder / "without_dynamo.py").write_text(WITHOUT_DYNAMO)
    report = folder / "fit.json"
    report.unlink(missing_ok=True)
    command = [*wrapper, "vramscope", "fit", "--json", report, *options, "--", *launcher, "train.py"]
    done = subprocess.run([*command, *arguments], cwd=folder, capture_output=True, text=True, **keywords)
    parsed = json.loads(report.read_text()) if report.exists() else None
    return Answer(done.returncode, done.stdout, done.stderr, parsed)


@pytest.fixture
def fit(tmp_path):
    return functools.partial(run_fit, tmp_path)


@pytest.fixture
def without_dynamo(tmp_path):
    """For a job that `fit` does not run."""
    (tmp_path / "without_dynamo.py").write_text(WITHOUT_DYNAMO)
