"""Which runs may share a folder, and which recordings are reported together."""

import json
import os
import subprocess
import sys

import pytest


def task(number, step=0):
    return {
        "SLURM_JOB_ID": "41",
        "SLURM_STEP_ID": str(step),
        "SLURM_PROCID": str(number),
        "SLURM_STEP_NUM_TASKS": "3",
    }


def vramscope(*arguments, **variables):
    command = ["vramscope", *arguments]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)


def run(folder, **variables):
    return vramscope("run", "--output", folder, "--", "true", **variables)


def refusal(done):
    assert done.returncode == 2
    return done.stderr


def report(*arguments):
    return json.loads(vramscope("report", *arguments, "--json", "-").stdout)


def remark(done):
    assert done.returncode == 0
    assert "is recorded in a part of its own" in done.stderr
    return done.stderr


def test_a_slurm_steps_tasks_share_a_folder_and_others_are_kept_apart(tmp_path):
    assert ["of its own" in run(tmp_path, **task(number)).stderr for number in (2, 0)] == [False, False]
    joined = report(tmp_path, tmp_path)
    assert [node["node"] for node in joined["nodes"]] == [0, 2]
    assert "missing from the recording, and so from this verdict: node 1 of 3" in joined["notices"]
    assert "of node 2 of this job" in remark(run(tmp_path, **task(2)))
    assert "of another job" in remark(run(tmp_path, **task(1, step=1)))
    assert "already holds a recording" in refusal(run(tmp_path))
    assert report(tmp_path, "--run", "1")["nodes"] == joined["nodes"]
    assert any("this is run 3 of the 3" in notice for notice in report(tmp_path)["notices"])
    assert "has no run 4" in refusal(vramscope("report", tmp_path, "--run", "4"))


@pytest.mark.parametrize(
    "variables",
    ["NODE_RANK={} MASTER_PORT=7", "PMI_RANK={} PMI_SIZE=2", "CROSS_RANK={0} RANK={0} WORLD_SIZE=2"],
)
def test_nodes_are_joined_by_their_launchers_variables(tmp_path, variables):
    for number in (1, 0):
        done = run(tmp_path, **dict(pair.split("=") for pair in variables.format(number).split()))
        assert (done.returncode, "of its own" in done.stderr) == (0, False)
    assert [node["node"] for node in report(tmp_path)["nodes"]] == [0, 1]


def test_a_requeued_job_of_one_task_is_started_again(tmp_path):
    run(tmp_path, SLURM_JOB_ID="41")
    assert "so restart 1 is" in remark(run(tmp_path, SLURM_JOB_ID="41", SLURM_RESTART_COUNT="1"))


def test_mpirun_numbers_its_ranks_inside_a_slurm_step(tmp_path, prelude):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--host", "localhost:3", "-n", "3"]
    inherited = ["env", *(f"{name}={value}" for name, value in task(0).items())]
    rank = ["vramscope", "run", "--output", tmp_path, "--", sys.executable, "-c", prelude + "c10.churn(1)"]
    done = subprocess.run([*mpirun, *inherited, *rank], capture_output=True, text=True, timeout=120)
    assert (done.returncode, "of its own" in done.stderr) == (0, False), done.stderr
    joined = report(tmp_path)
    assert ([node["node"] for node in joined["nodes"]], len(joined["processes"])) == ([0, 1, 2], 3)


def test_each_of_torchruns_restarts_is_a_run(tmp_path):
    # Rank 1 fails once rank 0 is under way, and torchrun then starts both again.
    job = """
        test "$TORCHELASTIC_RESTART_COUNT" = 1 && exit
        test "$RANK" = 0 && echo > under-way && exec sleep 600
        read line < under-way; exit 3
    """
    os.mkfifo(tmp_path / "under-way")
    torchrun = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1 --no-python"
    command = [*torchrun.split(), "vramscope", "run", "--output", "out", "--", "sh", "-c", job]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "so restart 1 is" in remark(done)
    first, latest = report(tmp_path / "out", "--run", "1"), report(tmp_path / "out")
    assert [node["exit_status"] for node in first["nodes"]] == [143, 3]
    assert [node["exit_status"] for node in latest["nodes"]] == [0, 0]
    assert any("run 1 failed" in notice for notice in latest["notices"])


def test_ranks_out_of_reach_are_announced_before_the_job_starts(tmp_path):
    job = ["sh", "-c", "echo started >&2 # deepspeed --hostfile hosts train.py"]
    before = vramscope("run", "--output", tmp_path, "--", *job).stderr.partition("started\n")[0]
    assert "`deepspeed --no_python --no_local_rank vramscope run --output DIR -- python train.py`" in before


@pytest.fixture
def running(tmp_path):
    """A node of the job named `ours`, which runs until its stdin is closed."""
    command = ["vramscope", "run", "--output", tmp_path, "--", "sh", "-c", "echo started; cat"]
    variables = {**os.environ, "VRAMSCOPE_JOB": "ours"}
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as node:
        assert node.stdout.readline() == b"started\n"
        yield node


def test_a_named_job_takes_nodes_only_while_it_runs(running, tmp_path):
    joined = run(tmp_path, VRAMSCOPE_JOB="ours")
    assert joined.returncode == 0
    assert "this verdict is of one node" in joined.stderr
    running.communicate()
    assert "a finished recording" in remark(run(tmp_path, VRAMSCOPE_JOB="ours"))
    assert len(report(tmp_path, "--run", "1")["nodes"]) == 2


def test_a_node_that_nothing_identifies_still_starts(running, tmp_path):
    assert "set VRAMSCOPE_JOB" in remark(run(tmp_path))


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({}, {}, "did not run at the same time"),
        (task(0), task(1, step=1), 'another of "Slurm step 41.1"'),
        (task(0), task(0), "two of them are node 0"),
        ({"VRAMSCOPE_JOB": "ours"}, {"VRAMSCOPE_JOB": "ours"}, "did not run at the same time"),
    ],
)
def test_different_jobs_are_not_merged(tmp_path, first, second, reason):
    run(tmp_path / "a", **first)
    run(tmp_path / "b", **second)
    assert reason in refusal(vramscope("report", tmp_path / "a", tmp_path / "b"))
