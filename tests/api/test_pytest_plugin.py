"""The plugin, in a real pytest."""

import re
import subprocess
import sys

import pytest

SUITE = """
import pytest, torch

CACHE = []

def block(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device=DEVICE)

@pytest.fixture(scope="module")
def weights():
    return block(64)

@pytest.fixture
def batch():
    return block(2)

def test_clean(weights, batch):
    cycle = [block(24)]
    cycle.append(cycle)

def test_leaks(weights):
    CACHE.append(block(8))

@pytest.mark.xfail
def test_fails():
    local = block(4)
    assert False

@pytest.mark.vramscope_limit("16MiB")
def test_at_its_limit():
    block(16)

@pytest.mark.vramscope_limit("16MiB")
def test_over_its_limit():
    block(12), block(8)

@pytest.fixture(scope="session")
def table():
    return block(32)

@pytest.fixture(scope="session")
def other_table():
    return block(32)

@pytest.mark.vramscope_limit(size="16MiB")
def test_peak_before_a_session_fixture(request):
    block(18)
    request.getfixturevalue("table")

@pytest.mark.vramscope_limit(16 << 20)
def test_peak_across_a_session_fixture(request):
    first = block(10)
    request.getfixturevalue("other_table")
    block(9)
"""


def run(folder, *options, device="cpu", machine=()):
    (folder / "test_suite.py").write_text(SUITE.replace("DEVICE", repr(device)))
    command = [*machine, sys.executable, "-m", "pytest", "-p", "vramscope.pytest_plugin", "--strict-markers"]
    return subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True).stdout


def test_it_is_off_unless_asked_for(tmp_path):
    output = run(tmp_path)
    assert "6 passed, 1 xfailed" in output
    assert "= vramscope =" not in output


@pytest.mark.parametrize(
    ("options", "device", "machine", "tally"),
    [
        (["--vramscope", "-n", "1"], "cpu", [], "3 failed, 3 passed, 1 xfailed in"),
        (
            ["--vramscope-fail-on-leak"],
            "cuda:0",
            ["vramscope-sim", "--"],
            "3 failed, 3 passed, 1 xfailed, 1 error",
        ),
    ],
    ids=["xdist", "gpu"],
)
def test_leaks_peaks_and_limits(tmp_path, options, device, machine, tally):
    output = run(tmp_path, *options, device=device, machine=machine)
    assert tally in output
    summary = output.partition("= vramscope =")[2]
    assert re.findall(r"::(\w+) left behind (\d+ MiB)", summary) == [("test_leaks", "8 MiB")]
    assert "CACHE[*] (global of test_suite)" in summary
    assert f"The largest peaks:\n     26 MiB  {device}  test_suite.py::test_clean\n" in summary
    for peak in 18, 19, 20:
        assert f"the test took {peak} MiB of tensors on {device}, and its limit is 16 MiB" in output
