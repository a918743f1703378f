"""A browser, and the page of a job of four ranks."""

import json
import subprocess
from pathlib import Path

import pytest
from browsing import chromium, opened


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    outputs = ["--output", folder / "recording", "--json", folder / "r.json", "--html", folder / "r.html"]
    job = ["torchrun", "--standalone", "--nproc-per-node", "4", "train.py"]
    command = [
        "vramscope-sim",
        "--gpus",
        "4",
        "--memory",
        "4096",
        "--",
        "vramscope",
        "run",
        *outputs,
        "--",
        *job,
    ]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)
    return folder / "r.html", json.loads((folder / "r.json").read_text())


@pytest.fixture
def page(browser, trained):
    with opened(browser, trained[0]) as page:
        yield page
