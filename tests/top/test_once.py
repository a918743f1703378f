"""`top --once` and `release` on processes that are not recorded, and on unhelpful platforms."""

import ctypes.util
import getpass
import json
import os
import shutil
import sys

import pytest

from .machine import HOLDER, MIB, until

TORCHRUN = """
import os, subprocess, sys
ranks = [
    subprocess.Popen([sys.executable, sys.argv[1], *holdings.split()], env=os.environ | {"RANK": str(rank)})
    for rank, holdings in enumerate(sys.argv[2:])
]
ranks[0].wait()
"""


def test_ranks_under_their_launcher_with_their_marks(machine, tmp_path):
    machine.simulate("--gpus=3")
    (tmp_path / "torchrun").write_text(TORCHRUN)
    launcher = machine.start(sys.executable, "torchrun", HOLDER, "0:900 1:0", "0:520 1:800")
    pids = [launcher.stdout.readline() for _ in range(2)]

    snapshot = machine.json("top", "--once")
    assert [gpu["used_bytes"] // MIB for gpu in snapshot["devices"]] == [1420, 800, 0]
    assert [
        [(process["role"], process["bytes"] // MIB, process["marks"]) for process in gpu["processes"]]
        for gpu in snapshot["devices"]
    ] == [
        [("rank 0", 900, []), ("rank 1", 520, ["likely-stray-context"])],
        [("rank 1", 800, []), ("rank 0", 0, ["peer-mapping"])],
        [],
    ]
    first = snapshot["devices"][0]["processes"][0]
    assert f"{first['pid']}\n" in pids
    assert (first["ppid"], first["user"], first["name"]) == (launcher.pid, getpass.getuser(), "holder.py")

    lines = machine.run("top", "--json", tmp_path / "top.json").splitlines()
    assert "1420 / 16384 MiB" in lines[1]
    assert [line.split(None, 2)[2] for line in lines[2:5]] == [
        "- launcher torchrun",
        "900 ├ rank 0 holder.py",
        "520 └ rank 1 [stray context?] holder.py",
    ]
    assert json.loads((tmp_path / "top.json").read_text())["devices"] == snapshot["devices"]
    assert "held by its descendants" in machine.run("release", "--pid", launcher.pid)


def test_a_worker_that_outlives_its_parent(machine):
    parent = machine.simulate().hold("--fork", "0:600")
    worker = parent.holder_pid
    assert [machine.processes()[worker][key] for key in ("role", "marks")] == ["worker", []]
    parent.kill()
    parent.wait()
    assert machine.processes()[worker]["marks"] == ["orphan"]
    parent.stdin.close()
    until(machine.processes, lambda listed: listed == {})


def test_names_are_text_and_arguments_are_left_out(machine, tmp_path):
    script = shutil.copy(HOLDER, os.fsencode(tmp_path) + b"/\x1b]0;x\x07\n\xff.py")
    holder = machine.simulate().hold("--token=secret", "0:1", script=script)
    for text in machine.run("top"), machine.run("release", "--pid", holder.pid):
        assert r"\u{1b}]0;x\u{7}\n�.py" in text
        assert "\x1b" not in text
    assert "secret" not in machine.run("top", "--json", "-")


@pytest.mark.parametrize(
    ("platform", "used", "listed", "unlisted", "said"),
    [
        ("old-driver", 700, [700], 0, "700 / 16384 MiB"),
        ("mig", 700, [700], 0, "700 / 16384 MiB"),
        ("container", 700, [], 700, "700 [no listed owner]"),
        ("wsl", 700, [None], None, "does not say what each process holds"),
        ("unified-memory", None, [700], None, "? / ? MiB"),
    ],
)
def test_what_the_driver_does_not_say_is_unknown(machine, platform, used, listed, unlisted, said):
    machine.simulate("--gpus=1", "--like", platform).hold("0:700")
    (gpu,) = machine.json("top", "--once")["devices"]
    figures = [gpu["used_bytes"], gpu["unlisted_bytes"], *(process["bytes"] for process in gpu["processes"])]
    assert figures == [mib and mib * MIB for mib in (used, unlisted, *listed)]
    if platform == "mig":
        assert [(part["number"], part["used_bytes"]) for part in gpu["instances"]] == [(0, 700 * MIB)]
        assert gpu["processes"][0]["instance"] == 0
    assert said in machine.run("top")
    assert machine.json("release", "--gpu", 0)["returned_bytes"] == 0


def test_a_foreign_pid_is_not_taken_for_the_local_process_of_that_number(machine):
    machine.simulate("--pid-offset=1")
    holder, _ = until(
        lambda: (machine.start(sys.executable, HOLDER), machine.start("cat")),
        lambda pair: pair[1].pid == pair[0].pid + 1,
    )
    print("0:300", file=holder.stdin, flush=True)
    (process,) = until(machine.processes, bool).values()
    assert (process["pid"], process["name"], process["marks"]) == (holder.pid + 1, None, ["not-visible"])
    assert "not visible from here" in machine.run("release", "--gpu", 0)


def test_processes_that_vanish_while_being_read(machine):
    churn = f"while :; do {sys.executable} -S {HOLDER} 0:5 </dev/null >/dev/null; done"
    steady = machine.simulate().hold("0:100")
    machine.start("sh", "-c", churn)
    for _ in range(40):
        listed = machine.processes()
        assert listed[steady.pid]["name"] == "holder.py"
        assert all(process["marks"] == [] for process in listed.values())


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has a driver")
def test_no_driver(machine):
    snapshot = machine.json("top", "--once")
    assert snapshot["devices"] == []
    assert "no NVIDIA driver" in snapshot["notices"][0]
    assert "no NVIDIA driver" in machine.run("top")
    assert "no NVIDIA driver" in machine.run("release", "--gpu", 0, status=2)


def test_release_names_the_options_for_a_process_that_is_not_recorded(machine):
    holder = machine.simulate("--gpus=2").hold("1:700")
    text = machine.run("release", "--pid", holder.pid)
    for part in "it is not recorded", "GPU 1: holds 700 MiB", "empty_cache()", "vramscope run --":
        assert part in text
    assert holder.poll() is None
    assert "no process is listed" in machine.run("release", "--gpu", 0)


def test_bad_usage(machine):
    machine.simulate("--gpus=2")
    for arguments, said in [
        ("release", "--pid"),
        ("release --pid 1 --gpu 0", "cannot be used with"),
        ("release --gpu 2", "there is no GPU 2; this machine has 2"),
        ("release --pid 4194305", "there is no process 4194305"),
        ("top --json /no/such/folder", "cannot write /no/such/folder"),
        ("top --prometheus 70000", "expected PORT or HOST:PORT"),
        ("top --prometheus 0 --once", "cannot be used with"),
    ]:
        assert said in machine.run(*arguments.split(), status=2)
