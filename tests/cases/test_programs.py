"""Each faulty program in programs/ gets its diagnosis and a working edit. Healthy ones are left alone.

A test that only judges a verdict uses the program's recording in kept/, if it has one. VRAMSCOPE_TEST_ALL=1
runs every program. With VRAMSCOPE_TEST_GPU=1, those that can use a real GPU do, and the rest are skipped.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from expectation import Program, check_healthy

PROGRAMS = [Program(path) for path in sorted(Path(__file__).with_name("programs").glob("*.py"))]
ON_REAL_GPU = os.environ.get("VRAMSCOPE_TEST_GPU") == "1"


def is_simulated(program):
    return "simulator" in program.labels or "gpus" in program.labels


def device_of(program):
    on_gpu = ON_REAL_GPU or is_simulated(program) or program.labels.get("runs-on") == "gpu"
    return "gpu:0" if on_gpu else "cpu"


def launch(record, program, *arguments, job=None):
    labels, job = program.labels, job or program.script
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if ON_REAL_GPU:
        if is_simulated(program) or labels.get("runs-on") == "cpu":
            pytest.skip("does not run on a real GPU")
        return record(job, *arguments, env=environment)
    if device_of(program) == "cpu":
        return record(job, *arguments, env={**environment, "CUDA_VISIBLE_DEVICES": ""})
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    machine = {"gpus": int(labels.get("gpus", 1)), "simulator": labels.get("simulator", "").split()}
    return record(job, *arguments, env=environment, **machine)


def each(*, faulty):
    chosen = [pytest.param(program, id=program.name) for program in PROGRAMS if program.faulty == faulty]
    return pytest.mark.parametrize("program", chosen)


@each(faulty=True)
def test_fault(record, replay, program):
    edit = program.labels.get("edit")
    kept = None if edit else program.kept()
    run = replay(kept) if kept else launch(record, program)
    program.keep(run)
    program.check_diagnosis(run, device_of(program))
    if edit:
        script = run.recording.with_name("train.py")
        fix = ["vramscope", "fix", run.recording]
        subprocess.run(fix, check=True)
        if edit == "unsafe":
            assert script.read_text() == program.script
            subprocess.run([*fix, "--unsafe"], check=True)
        edited = launch(record, program, job=[sys.executable, "train.py"])
        check_healthy(edited)
        # A job that ran out of memory printed only the start. The simulator's values are made up.
        if edit == "safe" and not is_simulated(program):
            assert edited.stdout.startswith(run.stdout) if run.status else edited.stdout == run.stdout


@each(faulty=False)
def test_healthy(record, replay, program):
    kept = program.kept()
    run = replay(kept) if kept else launch(record, program)
    program.keep(run)
    check_healthy(run)


@each(faulty=True)
def test_fixed(record, replay, program):
    kept = program.kept(fixed=True)
    run = replay(kept) if kept else launch(record, program, "--fixed")
    program.keep(run, fixed=True)
    check_healthy(run)
