"""CPython's private structures are read correctly in other versions than the one that runs the tests.

VRAMSCOPE_TEST_PYTHONS lists the interpreters, with colons between them. They need no package.
"""

import json
import os

import pytest
from recorded import stacks_by_size
from test_stacks import AWKWARD_STACKS

PYTHONS = [path for path in os.environ.get("VRAMSCOPE_TEST_PYTHONS", "").split(":") if path]


@pytest.fixture(params=PYTHONS)
def record_there(request, record, prelude, tmp_path):
    def record_there(script):
        (tmp_path / "train.py").write_text(prelude + script)
        run = record([request.param, "train.py"])
        assert (run.status, run.report["dropped_events"]) == (0, 0), run.stderr
        assert not [notice for notice in run.report["notices"] if "layout" in notice or "lines" in notice]
        return run

    return record_there


def test_stacks_equal_pythons_own(record_there):
    script = AWKWARD_STACKS.replace(", torch\n", "\n")
    run = record_there(script.replace("torch.empty(here(), dtype=torch.uint8)", "[c10.take(here())]"))
    expected, recorded = json.loads(run.stdout), stacks_by_size(run.recording)
    assert len(expected) > 1500
    for size, stack in expected.items():
        assert recorded[int(size)] == stack


def test_a_census_reads_attributes(record_there):
    """A child's role is the `_target` attribute of its Process object."""
    run = record_there(
        "import multiprocessing\n"
        "def decode(): [c10.take(4 << 20) for _ in range(64)]; os.system('sleep 0.3')\n"
        "child = multiprocessing.get_context('fork').Process(target=decode)\n"
        "child.start(); child.join()"
    )
    assert "decode 1" in [process["role"] for process in run.report["processes"]]
