"""What `attach` says of a running job, each way in, and what it leaves behind."""

import json
import subprocess
import sys
import time

import pytest
from attaching import ENVIRONMENT, ON_REAL_GPU, ask, bare_environment, machine_of, running, traces, watching

MIB = 1 << 20
# Each line of input is a number of steps to take, or an expression to print.
JOB = """
    import collections, os, select, signal, sys, torch
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(8))
    model = torch.nn.ModuleDict({"layers": layers}).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    history, replay = [], collections.deque(maxlen=200)

    def step():
        replay.append(torch.ones(256, 256, device=device))
        hidden = torch.ones(128, 512, device=device)
        for layer in layers:
            hidden = layer(hidden)
        hidden.sum().backward()
        optimizer.step()
        history.append(torch.ones(256, 256, device=device))

    replay.extend(torch.ones(256, 256, device=device) for _ in range(200))
    history.extend(torch.ones(256, 256, device=device) for _ in range(399))
    step()
    print(os.getpid(), flush=True)
    while True:
        while not select.select([sys.stdin], [], [], 0.01)[0]:
            pass
        line = input()
        print([step() for _ in range(int(line))] if line.isdigit() else eval(line), flush=True)
"""
DEVICE = "gpu:0" if ON_REAL_GPU else "cpu"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with running(JOB, tmp_path_factory.mktemp("job")) as job:
        yield job


def check_verdict(watch, device, items):
    """`items` is the length of `history` at the attach. It then grew by 40."""
    (alarm,) = watch.alarms
    assert (alarm["kind"], alarm["holder"]) == ("tensor-accumulation", "history[*] (global)"), watch.text
    assert alarm["locations"][0]["line"] == 16
    assert alarm["bytes"] == pytest.approx((items + 40) * MIB / 4, rel=0.01)
    assert alarm["growth"]["bytes_per_step"] == pytest.approx(MIB / 4, rel=0.1)
    earlier = watch.earlier(device)
    assert earlier["history[*] (global)", "other"] == items * MIB // 4
    assert earlier["model.layers.*", "parameter"] == 8 * 513 * 512 * 4
    assert sum(size for (_, role), size in earlier.items() if role == "optimizer-state") >= 16 * MIB
    assert "has a holder but no line" in watch.text


def test_it_names_what_was_there_and_what_grows_but_not_a_buffer_that_turns_over(job, tmp_path):
    items = int(ask(job, "len(history)"))
    with watching(job.pid, tmp_path, "--output", "recording", "--html", "page.html") as watch:
        ask(job, 40)
    check_verdict(watch, DEVICE, items)
    assert ("sys.remote_exec" if sys.version_info >= (3, 14) else "ptrace") in watch.announcement
    later = subprocess.check_output(["vramscope", "report", tmp_path / "recording", "--json", "-"])
    assert json.loads(later)["findings"] == watch.report["findings"]
    assert "history" in (tmp_path / "page.html").read_text()
    wait_until(lambda: traces(job.pid) == {"library"})


def test_a_second_attach_is_refused_and_a_killed_one_is_left(job, tmp_path):
    command = ["vramscope", "attach", str(job.pid), "--for", "600"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as first:
        assert "watching" in first.stderr.readline()
        second = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert traces(job.pid) >= {"library", "buffer"}
        first.kill()
    assert (second.returncode, "another attach" in second.stderr) == (2, True)
    wait_until(lambda: traces(job.pid) == {"library"})
    assert ask(job, 1) == "[None]"


@pytest.mark.skipif(ON_REAL_GPU, reason="the other tests cover a real GPU")
def test_on_a_gpu_the_rows_add_up_and_the_cache_can_be_released(tmp_path):
    (tmp_path / "train.py").write_text(JOB.replace("\n    ", "\n"))
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "CUDA_VISIBLE_DEVICES"}
    machine = ["vramscope-sim", "--gpus", "1", "--"]
    with running([*machine, sys.executable, "train.py"], tmp_path, env=environment) as job:
        pid, environment = ask(job, "os.getpid()"), machine_of(job.pid)
        with watching(pid, tmp_path, env=environment) as watch:
            ask(job, 40)
        check_verdict(watch, "gpu:0", 400)
        assert watch.alarms[0]["growth"]["steps_until_full"] > 0
        (use,) = [use for use in watch.report["processes"][0]["devices"] if use["device"] == "gpu:0"]
        totals = ask(job, "torch.cuda.memory_allocated(), torch.cuda.memory_reserved()")
        assert totals == str((use["allocated_bytes"], use["reserved_bytes"]))
        (gpu,) = [device for device in watch.report["devices"] if device["device"] == "gpu:0"]
        assert {row["category"] for row in gpu["now"]["rows"]} == {"context", "tensors", "idle-cache"}

        ask(job, "torch.empty(1 << 30, dtype=torch.uint8, device=device).shape")
        release = ["vramscope", "release", "--pid", pid, "--json", "-"]
        returned = [
            json.loads(subprocess.check_output(command, env=environment))["returned_bytes"]
            for command in (release, [*release, "--attach"])
        ]
        assert returned[0] == 0
        assert returned[1] >= 1 << 30


def test_a_job_under_run_is_asked_through_its_supervisor(tmp_path, without_tracing):
    (tmp_path / "train.py").write_text(JOB.replace("\n    ", "\n"))
    with running(["vramscope", "run", "--", sys.executable, "train.py"], tmp_path) as job:
        command = [*without_tracing, "vramscope", "attach", str(job.pid), "--json", "-"]
        report = json.loads(subprocess.check_output(command))
    assert report["job"]["command"][-1] == "train.py"
    assert max(use["allocations"] for use in report["processes"][0]["devices"]) > 600


def test_the_hook_lets_it_in_where_tracing_is_forbidden(tmp_path, without_tracing):
    python, site = bare_environment(tmp_path)
    before = set(site.iterdir())
    subprocess.run(["vramscope", "hook", "install", "--python", python], check=True)
    # Some Pythons load a codec to read any .pth file.
    footprint = (
        "import os, sys, encodings.utf_8_sig; print(sorted(sys.modules), len(os.listdir('/proc/self/task')))"
    )
    modules = [python, "-c", footprint]
    with_hook = subprocess.check_output(modules)
    (tmp_path / "train.py").write_text(JOB.replace("\n    ", "\n"))
    with running([python, "train.py"], tmp_path) as job:
        with watching(job.pid, tmp_path, before=without_tracing) as watch:
            ask(job, 40)
        assert "the dormant hook" in watch.announcement
        check_verdict(watch, DEVICE, 400)

        # A forked child has the hook too.
        child = ask(job, "os.fork() or signal.pause()")
        with watching(child, tmp_path, before=without_tracing) as watch:
            pass
        assert "the dormant hook" in watch.announcement
    subprocess.run(["vramscope", "hook", "remove", "--python", python], check=True)
    assert set(site.iterdir()) - {site / "__pycache__"} == before - {site / "__pycache__"}
    assert subprocess.check_output(modules) == with_hook


def test_descendants_are_taken_in_whether_old_or_new(tmp_path):
    script = """
        import torch
        data = torch.ones(64, 1024)
        old = iter(torch.utils.data.DataLoader(data, num_workers=1, persistent_workers=True))
        next(old)
        print(flush=True)
        input()
        print(len(list(old)) + len(list(torch.utils.data.DataLoader(data, num_workers=2))), flush=True)
        input()
    """
    (tmp_path / "train.py").write_text(script.replace("\n        ", "\n"))
    with running(["sh", "-c", f"{sys.executable} train.py; true"], tmp_path) as job:
        with watching(job.pid, tmp_path) as watch:
            assert ask(job, "") == "127"
        assert "2 processes" in watch.announcement
    roles = sorted(process["role"] for process in watch.report["processes"])
    assert [role.split(" of ")[0] for role in roles] == [*["loader worker 0"] * 2, "loader worker 1", "main"]
