"""A program with a growing fault is started bare, and attached to in mid-run. It gets its diagnosis.

A few of the programs run by default, and all that grow with VRAMSCOPE_TEST_ALL=1.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from attaching import ENVIRONMENT, HERE, running, watching
from expectation import Program

PROGRAMS = HERE.parent / "cases/programs"
USUAL = ["accumulation_sessions_never_closed", "graph_running_center", "exception_in_log_records"]
GROWING = ["accumulation_*", "graph_*", "exception_*", "cycle_*", "view_*"]


def chosen():
    patterns = GROWING if os.environ.get("VRAMSCOPE_TEST_ALL") == "1" else USUAL
    programs = [Program(path) for pattern in patterns for path in sorted(PROGRAMS.glob(f"{pattern}.py"))]
    return [pytest.param(it, id=it.name) for it in programs if it.labels.get("runs-on", "any") != "gpu"]


def lengthened(script):
    """Its outermost loops run twice as long, since their first turns go unseen."""
    script = re.sub(r"^(for \w+ in range\()(\d+\):)", r"\g<1>2 * \2", script, flags=re.MULTILINE)
    return re.sub(r"^(for \w+ in )(\(.*\):)", r"\g<1>2 * \2", script, flags=re.MULTILINE)


@pytest.mark.parametrize("program", chosen())
def test_the_holder_and_the_line_are_named(program, tmp_path):
    loops = [number for number, line in enumerate(program.script.splitlines(), 1) if line.startswith("for ")]
    pauses = " ".join(map(str, program.blamed or loops))
    environment = {**ENVIRONMENT, "PYTHONPATH": str(HERE / "paused"), "PAUSE_AT": pauses}
    (tmp_path / "train.py").write_text(lengthened(program.script))
    with running([sys.executable, "train.py"], tmp_path, env=environment, stderr=subprocess.DEVNULL) as job:
        with watching(job.pid, tmp_path) as watch:
            job.communicate("\n")
        assert job.returncode == 0
    assert [alarm["kind"] in program.labels["kind"].split("|") for alarm in watch.alarms] == [True], (
        watch.text
    )
    (alarm,) = watch.alarms
    assert any(name in alarm["holder"] for name in program.labels.get("holder", "").split("|")), watch.text
    lines = {place["line"] for place in alarm["locations"][:3] if Path(place["file"]).name == "train.py"}
    assert lines & program.blamed if program.blamed else lines, watch.text
