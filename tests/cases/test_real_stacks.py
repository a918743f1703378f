"""Real training libraries raise no alarm, give up a planted leak, and compute what they would unobserved.

The programs in stacks/ use a real GPU where there is one, and otherwise the CPU.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from expectation import Program, check_healthy

STACKS = Path(__file__).with_name("stacks")
WITH_A_LEAK = ["transformers_trainer", "transformers_generate", "lightning_fit", "accelerate_loop"]
HEALTHY = ["fully_sharded", "compiled"]
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
ENVIRONMENT.setdefault("CUDA_VISIBLE_DEVICES", "0")


@pytest.fixture
def program(name, tmp_path):
    shutil.copy(STACKS / "outcome.py", tmp_path)
    return Program(STACKS / f"{name}.py")


def outcome(job):
    printed = re.search(r"^outcome: (.+)$", job.stdout, re.MULTILINE)
    assert printed, job.stderr
    return json.loads(printed[1])


def unobserved(run, machine=()):
    """Runs a recorded job's script again, without vramscope."""
    command = [*machine, sys.executable, "train.py"]
    return subprocess.run(command, cwd=run.recording.parent, env=ENVIRONMENT, capture_output=True, text=True)


@pytest.mark.parametrize("name", WITH_A_LEAK)
def test_a_planted_leak_is_found_and_the_job_is_unchanged(record, program):
    run = record(program.script, env=ENVIRONMENT)
    program.keep(run)
    observed = outcome(run)
    assert observed["losses"]
    assert observed == outcome(unobserved(run))
    program.check_diagnosis(run, "gpu:0" if "peak_allocated_bytes" in observed else "cpu")


@pytest.mark.parametrize("name", WITH_A_LEAK)
def test_without_the_leak_there_is_no_alarm(record, replay, program):
    kept = program.kept(fixed=True)
    run = replay(kept) if kept else record(program.script, "--fixed", env=ENVIRONMENT)
    program.keep(run, fixed=True)
    check_healthy(run)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_unchanged_and_raises_no_alarm(record, program):
    run = record(program.script, env=ENVIRONMENT)
    program.keep(run)
    assert outcome(run) == outcome(unobserved(run))
    check_healthy(run)


@pytest.mark.parametrize("name", ["accelerate_loop"])
def test_the_peak_is_unchanged_on_a_simulated_gpu(record, program):
    run = record(program.script, gpus=1, env=ENVIRONMENT)
    alone = outcome(unobserved(run, ["vramscope-sim", "--gpus", "1", "--"]))
    assert outcome(run)["peak_allocated_bytes"] == alone["peak_allocated_bytes"] > 96 << 20
