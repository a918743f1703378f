"""`vramscope diff` on one program before and after an edit."""

import json
import subprocess
import sys

import pytest

MIB = 1 << 20
PROGRAM = """\
import torch
{preamble}
def main():
    table = torch.ones(16, 1 << 18)
    weights = torch.nn.Linear(1024, {width}, bias=False)
    small = [
        {small}
    ]
    kept = []
    for _ in range(100):
        batch = torch.ones(1 << 18)
        {keep}
    return table, weights, small
main()
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`lean` and `leaky` lie in different folders, and every line of `leaky` has shifted."""
    folder = tmp_path_factory.mktemp("diff")
    small = "\n        ".join(f"torch.ones({number + 1} << 10)," for number in range(30))
    versions = {
        "lean": {"preamble": "", "width": 1024, "keep": "pass"},
        "leaky": {"preamble": "\n" * 7, "width": 3072, "keep": "kept.append(batch)"},
    }
    for name, blanks in versions.items():
        script = folder / f"checkout-{name}" / "train.py"
        script.parent.mkdir()
        script.write_text(PROGRAM.format(small=small, **blanks))
        outputs = ["--output", name, "--json", f"{name}.json"]
        subprocess.run(["vramscope", "run", *outputs, "--", sys.executable, script], cwd=folder, check=True)
    return folder


def diff(runs, *arguments):
    return subprocess.run(["vramscope", "diff", *arguments], cwd=runs, capture_output=True, text=True)


def compared(runs, *arguments):
    return json.loads(diff(runs, *arguments, "--json", "-").stdout)


@pytest.mark.parametrize("sides", [("lean", "leaky"), ("lean.json", "leaky"), ("lean.json", "leaky.json")])
def test_only_the_lines_that_changed_are_blamed(runs, sides):
    result = compared(runs, *sides)
    changed = [line for line in result["lines"] if line["change_bytes"]]
    assert [(line["before"]["line"], line["after"]["line"], line["change_bytes"]) for line in changed] == [
        (40, 47, 98 * MIB),
        (5, 12, 8 * MIB),
    ]
    assert {role["role"]: role["change_bytes"] for role in result["roles"]} == {
        "other": 98 * MIB,
        "parameter": 8 * MIB,
    }
    for side in ("before_bytes", "after_bytes"):
        assert sum(line[side] for line in result["lines"]) == result["peak"][side]
    (leak,) = json.loads((runs / "leaky.json").read_text())["findings"]
    assert result["growth_per_step"]["change_bytes"] == round(leak["growth"]["bytes_per_step"]) > 0


def test_findings_are_new_fixed_or_still_there(runs):
    for sides, status in [
        (("lean", "leaky"), "new"),
        (("leaky", "lean"), "fixed"),
        (("leaky", "leaky.json"), "remains"),
    ]:
        (change,) = compared(runs, *sides)["findings"]
        assert (change["status"], (change["after"] or change["before"])["kind"]) == (
            status,
            "tensor-accumulation",
        )
    text = diff(runs, "lean", "leaky").stdout
    assert "train.py:12 (was 5)  weights = torch.nn.Linear(1024, 3072, bias=False)" in text
    assert text.endswith("vramscope: problems: 1 new\n")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("lean leaky", 0),
        ("lean leaky --max-increase 106MiB", 0),
        ("lean leaky --max-increase 105MiB", 1),
        ("lean leaky --max-increase 10%", 1),
        ("leaky lean --max-increase 0 --fail-on warning", 0),
        ("leaky leaky --fail-on warning", 0),
        ("lean leaky --fail-on error", 1),
        ("lean leaky --fail-on error --accept tensor-accumulation@train.py", 0),
    ],
)
def test_thresholds_set_the_status(runs, arguments, status):
    done = diff(runs, *arguments.split())
    assert (done.returncode, "failed:" in done.stdout) == (status, bool(status))


@pytest.mark.parametrize(
    ("cut", "reason"),
    [
        (lambda report: report["job"].update(exit_status=None), "has no end"),
        (lambda report: report["job"].update(exit_status=137, signal="SIGKILL"), "died of SIGKILL"),
        (lambda report: report.update(approximate=True), "lost events"),
        (lambda report: report["processes"][0].update(steps=5), "took 5 steps"),
    ],
)
def test_a_run_that_was_cut_short_fixes_nothing(runs, tmp_path, cut, reason):
    report = json.loads((runs / "lean.json").read_text())
    cut(report)
    (tmp_path / "cut").write_text(json.dumps(report))
    result = compared(runs, "leaky", tmp_path / "cut")
    assert [change["status"] for change in result["findings"]] == ["unconfirmed"]
    assert f"may still be there: the run after {reason}" in result["notices"][-1]
    assert "fixed" not in diff(runs, "leaky", tmp_path / "cut").stdout


def test_a_neighbour_or_another_gpu_index_is_no_change(runs, tmp_path):
    for name, device, neighbour in [("a", "gpu:0", 0), ("b", "gpu:5", 900 * MIB)]:
        report = json.loads((runs / "lean.json").read_text())
        report["devices"][0]["device"] = device
        row = {"pid": 9, "category": "other-processes", "bytes": neighbour, "lines": []}
        report["devices"][0]["peak"]["rows"].append(row)
        (tmp_path / name).write_text(json.dumps(report))
    done = diff(tmp_path, "a", "b", "--max-increase", "0")
    assert done.returncode == 0
    assert "as before" in done.stdout


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{}", "lacks a report's fields"),
        ("\x80\x04", "neither a recording's folder nor a report"),
        ('{"format": 9, "processes": []}', "has format 9"),
        ('{"format": 1, "processes": []}', "nothing to compare"),
    ],
)
def test_bad_input_is_named(runs, tmp_path, content, complaint):
    (tmp_path / "bad").write_text(content)
    done = diff(runs, "lean", tmp_path / "bad")
    assert done.returncode == 2
    assert complaint in done.stderr
