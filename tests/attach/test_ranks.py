"""Attaches to the launcher of several ranks in mid-training. With VRAMSCOPE_TEST_GPU=1 they use NCCL."""

import subprocess
import sys
import time

import pytest
from attaching import ENVIRONMENT, HERE, ON_REAL_GPU, machine_of, running, watching

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def test_the_leak_is_named_and_the_losses_stay_the_same(tmp_path):
    bare, command = tmp_path / "bare", [*TORCHRUN, HERE / "training_ranks.py"]
    with running(command, tmp_path) as job:
        with watching(job.pid, tmp_path) as watch:
            began = time.monotonic()
            for count, _ in enumerate(job.stdout):
                # The first lines were waiting in the pipe.
                if count > 40 and time.monotonic() > began + 3:
                    break
        (tmp_path / "stop").touch()
        job.communicate()
    print(watch.announcement, watch.text)
    (alarm,) = watch.alarms
    assert (alarm["kind"], alarm["holder"]) == ("tensor-accumulation", "outputs[*] (global)")
    assert ({place["line"] for place in alarm["locations"]}, len(alarm["pids"])) == ({26, 30}, 2)
    assert alarm["device"] == ("gpu:0" if ON_REAL_GPU else "cpu")

    losses = [(tmp_path / f"losses-{rank}").read_text().split() for rank in range(2)]
    bare.mkdir()
    subprocess.run(
        [*command, str(len(losses[0]))], cwd=bare, env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL
    )
    assert losses == [(bare / f"losses-{rank}").read_text().split() for rank in range(2)]


@pytest.mark.skipif(ON_REAL_GPU, reason="needs two GPUs")
def test_a_context_from_before_on_another_ranks_gpu_is_found(tmp_path):
    (tmp_path / "train.py").write_text("""if True:
        import os, time, torch
        os.environ["RANK"] = rank = "0" if os.fork() else "1"
        torch.ones(1, device="cuda")
        torch.ones(1, device=f"cuda:{rank}")
        if rank == "1":
            print(flush=True)
        while True:
            torch.ones(1024, device=f"cuda:{rank}")
            time.sleep(0.001)
    """)
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = ["vramscope-sim", "--gpus", "2", "--", sys.executable, "train.py"]
    with running(command, tmp_path, env=environment) as job:
        attach = ["vramscope", "attach", str(job.pid), "--for", "11"]
        text = subprocess.run(
            attach, cwd=tmp_path, env=machine_of(job.pid), capture_output=True, text=True
        ).stderr
    assert "warning[stray-context]: rank 1 wastes" in text, text
    assert "set_device" in text
