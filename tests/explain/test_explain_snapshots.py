"""Snapshots from real PyTorch, on simulated GPUs, against PyTorch's own figures."""

import copy
import gzip
import json
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
from explaining import MIB, alarm, alarms, oom, place, report, run

JOB = Path(__file__).with_name("snapshot_job.py")


def line_of(comment):
    return str(JOB), 1 + next(
        n for n, line in enumerate(JOB.read_text().splitlines()) if line.endswith(comment)
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshots")
    subprocess.run(
        ["vramscope-sim", "--gpus", "2", "--memory", "2048", "--", sys.executable, JOB, folder], check=True
    )
    return folder


@pytest.fixture(scope="module")
def growing(folder):
    return pickle.loads((folder / "growing.pickle").read_bytes())


def use(found):
    return found["processes"][0]["devices"][0]


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("healthy", []),
        ("growing", ["tensor-accumulation"]),
        ("ring", ["tensor-accumulation"]),
        ("short-ring", []),
        ("fragmented", ["fragmentation"]),
        ("failed", ["oom-capacity"]),
        ("unrecorded", []),
        ("unrecorded-cache", []),
        ("unrecorded-splinters", ["fragmentation"]),
    ],
)
def test_figures_and_findings(folder, name, kinds):
    file = folder / f"{name}.pickle"
    found, stats = report(files=[file]), json.loads(file.with_suffix(".json").read_text())
    assert [finding["kind"] for finding in alarms(files=[file])] == kinds
    assert use(found)["allocated_bytes"] == stats["allocated_bytes.all.current"]
    assert use(found)["reserved_bytes"] == stats["reserved_bytes.all.current"]
    assert use(found)["peak_allocated_bytes"] <= stats["allocated_bytes.all.peak"]
    if not name.startswith("unrecorded"):
        assert use(found)["peak_allocated_bytes"] >= stats["requested_bytes.all.peak"]
    assert all(finding["holder"] is None for finding in found["findings"])


@pytest.mark.parametrize("skipped", [["free_requested"], ["free_requested", "free_completed"], ["alloc"]])
def test_skipped_actions_make_no_leak_and_no_peak(folder, tmp_path, skipped):
    snapshot = pickle.loads((folder / "healthy.pickle").read_bytes())
    for trace in snapshot["device_traces"]:
        trace[:] = [entry for entry in trace if entry["action"] not in skipped]
    (tmp_path / "skipping.pickle").write_bytes(pickle.dumps(snapshot))
    whole, found = report(files=[folder / "healthy.pickle"]), report(files=[tmp_path / "skipping.pickle"])
    expected = "peak_allocated_bytes" if skipped == ["free_requested"] else "allocated_bytes"
    assert use(found)["peak_allocated_bytes"] == use(whole)[expected]
    assert alarms(files=[tmp_path / "skipping.pickle"]) == []


def test_growth_and_the_peak_are_given_by_line(folder):
    found = report(files=[folder / "growing.pickle"])
    assert place(found["findings"][0]) == line_of("# leaks")
    assert found["findings"][0]["growth"]["bytes_per_step"] == pytest.approx(4 * MIB, rel=0.1)
    assert found["processes"][0]["steps"] == 40
    largest = use(found)["peak_lines"][0]
    assert (largest["location"]["file"], largest["location"]["line"]) == line_of("# leaks")
    assert sum(line["bytes"] for line in use(found)["peak_lines"]) == use(found)["peak_allocated_bytes"]


def test_every_device_is_read(folder):
    devices = report(files=[folder / "two-devices.pickle"])["processes"][0]["devices"]
    assert [device["device"] for device in devices] == ["gpu:0", "gpu:1"]
    assert devices[1]["allocated_bytes"] == 4 * MIB


def test_a_file_for_each_rank_shows_imbalance(folder):
    files = [folder / f"rank{rank}.pickle" for rank in (2, 0, 1)]
    finding = alarm(files=files)
    assert finding["kind"] == "rank-imbalance"
    assert "rank 1" in finding["summary"]
    assert alarms(files=files[:2]) == []


def test_a_log_and_a_snapshot_are_explained_together(folder):
    kinds = [finding["kind"] for finding in alarms(oom(), files=["-", folder / "growing.pickle"])]
    assert sorted(kinds) == ["oom-capacity", "tensor-accumulation"]


def test_a_real_memory_summary_agrees_with_the_counters(folder):
    stats = json.loads((folder / "growing.json").read_text())
    assert use(report(files=[folder / "growing.txt"]))["allocated_bytes"] == pytest.approx(
        stats["allocated_bytes.all.current"], abs=1024
    )


WRITERS = {
    **{f"protocol {n}": lambda data, n=n: pickle.dumps(data, n) for n in (2, 3, 5)},
    "Python's own pickler": lambda data: pickle._dumps(data, 2),
    "optimised": lambda data: pickletools.optimize(pickle.dumps(data)),
    "nothing shared": lambda data: pickle.dumps(json.loads(json.dumps(data))),
    "unknown keys": lambda data: pickle.dumps({**data, "new": {1: {2.5, None, b"x"}, "n": (-1, 1 << 90)}}),
    "gzip": lambda data: gzip.compress(pickle.dumps(data)),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_every_encoding_gives_the_same_report(growing, write):
    assert report(write(growing)) == report(pickle.dumps(growing, 4))


def as_of(version, snapshot):
    """The snapshot with only what that version of PyTorch wrote."""
    segments, traces = copy.deepcopy((snapshot["segments"], snapshot["device_traces"]))
    for block in (block for segment in segments for block in segment["blocks"]):
        history = [
            {
                "addr": block.pop("address"),
                "real_size": block.pop("requested_size"),
                "frames": block.pop("frames"),
            }
        ]
        if version != "1.4":
            block["history"] = history
    for entry in (entry for trace in traces for entry in trace):
        del entry["time_us"]
    return {"segments": segments, "device_traces": traces} if version == "2.0" else segments


@pytest.mark.parametrize("version", ["1.4", "1.13", "2.0"])
def test_older_schemas(growing, version):
    old, new = report(pickle.dumps(as_of(version, growing), 2)), report(pickle.dumps(growing))
    for figure in ("allocated_bytes", "reserved_bytes"):
        assert use(old)[figure] == use(new)[figure]
    largest = use(old)["peak_lines"][0]["location"]
    assert (largest and largest["line"]) == (None if version == "1.4" else line_of("# leaks")[1])
    assert [finding["kind"] for finding in old["findings"]] == (
        ["tensor-accumulation"] if version == "2.0" else []
    )


def test_names_in_a_snapshot_cannot_steer_the_terminal(growing):
    shown = run(
        "-", text=pickle.dumps(growing).replace(b"snapshot_job", b"\x1b[2J\x07\r_job\x00\x08")
    ).stdout.decode()
    assert "tensor-accumulation" in shown
    assert all(character.isprintable() for character in shown.replace("\n", ""))
