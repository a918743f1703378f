"""With a census at every safe point, or at seeded ones, a program prints and exits as it does bare."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
PROGRAMS = sorted(HERE.glob("programs/*.py"))
SEED = os.environ.get("VRAMSCOPE_TEST_SEED", "1")
# Freed memory usually still looks right, which would hide a census that reads it.
SPOIL_WHAT_IS_FREED = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"}


@pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="it has no censuses")
def test_a_census_changes_nothing(record, tmp_path):
    library = tmp_path / "force.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", library, HERE / "force.c", "-ldl"], check=True)
    device = "cuda" if torch.cuda.device_count() else "cpu"
    job = [sys.executable, HERE / "forcing.py", library, SEED, device, *PROGRAMS]
    bare = json.loads(subprocess.check_output(job, cwd=tmp_path))
    run = record(job, env={**os.environ, **SPOIL_WHAT_IS_FREED})
    recorded = json.loads(run.stdout)

    assert {name: result["status"] for name, result in bare.items() if result["status"]} == {"signals": 7}
    outcomes = [
        {name: (result["status"], result["output"]) for name, result in results.items()}
        for results in (recorded, bare)
    ]
    assert outcomes[0] == outcomes[1]
    assert not [notice for notice in run.report["notices"] if "holders" in notice]
    processes = {process["pid"]: process for process in run.report["processes"]}
    for name, result in recorded.items():
        assert result["output"], name
        assert processes[result["pid"]]["censuses"] >= 10, name
