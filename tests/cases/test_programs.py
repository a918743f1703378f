"""Each faulty program in programs/ gets its diagnosis and a working edit. Healthy ones are left alone.

With VRAMSCOPE_TEST_GPU=1, the programs that can use a real GPU do, and the rest are skipped.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from expectation import Program, check_healthy

PROGRAMS = [Program(path) for path in sorted(Path(__file__).with_name("programs").glob("*.py"))]
ON_REAL_GPU = os.environ.get("VRAMSCOPE_TEST_GPU") == "1"


def launch(record, program, *arguments, job=None):
    """Returns the run, and the device that the program works on."""
    labels, job = program.labels, job or program.script
    simulated = "simulator" in labels or "gpus" in labels
    runs_on = labels.get("runs-on", "any")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if ON_REAL_GPU:
        if simulated or runs_on == "cpu":
            pytest.skip("does not run on a real GPU")
        return record(job, *arguments, env=environment), "gpu:0"
    if simulated or runs_on == "gpu":
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        machine = {"gpus": int(labels.get("gpus", 1)), "simulator": labels.get("simulator", "").split()}
        return record(job, *arguments, env=environment, **machine), "gpu:0"
    return record(job, *arguments, env={**environment, "CUDA_VISIBLE_DEVICES": ""}), "cpu"


def each(*, faulty):
    chosen = [pytest.param(program, id=program.name) for program in PROGRAMS if program.faulty == faulty]
    return pytest.mark.parametrize("program", chosen)


@each(faulty=True)
def test_fault(record, program):
    run, device = launch(record, program)
    program.keep(run)
    program.check_diagnosis(run, device)
    if edit := program.labels.get("edit"):
        script = run.recording.with_name("train.py")
        fix = ["vramscope", "fix", run.recording]
        subprocess.run(fix, check=True)
        if edit == "unsafe":
            assert script.read_text() == program.script
            subprocess.run([*fix, "--unsafe"], check=True)
        edited, _ = launch(record, program, job=[sys.executable, "train.py"])
        check_healthy(edited)


@each(faulty=False)
def test_healthy(record, program):
    run, _ = launch(record, program)
    program.keep(run)
    check_healthy(run)


@each(faulty=True)
def test_fixed(record, program):
    run, _ = launch(record, program, "--fixed")
    check_healthy(run)
