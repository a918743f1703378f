"""Real torchrun across two network namespaces, and a real Ray job."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
MIB = 1 << 20


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Two namespaces, 10.77.0.1 and 10.77.0.2, that reach each other and nothing else."""
    names = [f"vramscope-{os.getpid()}-{number}" for number in range(2)]
    try:
        ip("netns", "add", names[0])
    except subprocess.CalledProcessError as error:
        pytest.skip(f"this user cannot make network namespaces: {error.stderr.decode().strip()}")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for number, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.77.0.{number + 1}/24", "dev", "wire")
            for link in ("wire", "lo"):
                ip("-n", name, "link", "set", link, "up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def report(*arguments):
    return subprocess.run(
        ["vramscope", "report", *arguments], capture_output=True, text=True, check=True
    ).stdout


def test_a_leak_on_the_second_node_is_pinned_to_its_rank(hosts, tmp_path):
    folder = tmp_path / "job"

    def start(number, host):
        launcher = f"torchrun --nnodes 2 --nproc-per-node 2 --node-rank {number} --master-addr 10.77.0.1"
        command = [*host, "vramscope", "run", "--output", folder, "--", *launcher.split(), "leaking_rank.py"]
        return subprocess.Popen(command, cwd=HERE, env={**os.environ, "GLOO_SOCKET_IFNAME": "wire"})

    nodes = [start(number, host) for number, host in enumerate(hosts)]
    try:
        assert [node.wait(timeout=300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()

    joined = json.loads(report(folder, "--json", "-"))
    assert [(node["node"], node["ranks"]) for node in joined["nodes"]] == [(0, [0, 1]), (1, [2, 3])]
    assert not any("missing" in notice for notice in joined["notices"])
    (finding,) = [finding for finding in joined["findings"] if finding["severity"] != "note"]
    assert finding["kind"] == "tensor-accumulation"
    assert "in rank 3" in finding["summary"]
    assert finding["holder"].startswith("seen")
    assert [(process["node"], process["rank"]) for process in finding["processes"]] == [(1, 3)]
    assert "4 ranks: 3 alike, rank 3 differs" in report(folder)

    shutil.rmtree(next(folder.glob("node1-*")))
    assert "node 1 of 2, with ranks 2 and 3" in " ".join(report(folder).split())


def test_a_leaking_ray_actor_is_found(hosts):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        job = [sys.executable, HERE / "leaking_actor.py", scratch]
        command = [
            *hosts[0],
            "vramscope",
            "run",
            "--output",
            f"{scratch}/job",
            "--json",
            f"{scratch}/r.json",
            "--",
            *job,
        ]
        # Without this file, Ray asks the clouds' metadata servers where it runs.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        subprocess.run(
            command, env={**os.environ, "HOME": scratch, "RAY_USAGE_STATS_ENABLED": "0"}, check=True
        )
        findings = json.loads(Path(scratch, "r.json").read_text())["findings"]
    (finding,) = [finding for finding in findings if finding["severity"] != "note"]
    assert finding["kind"] == "tensor-accumulation"
    assert finding["bytes"] == pytest.approx(200 * MIB, rel=0.1)
    assert len(finding["pids"]) == 1
    assert "history" in finding["holder"]
    assert finding["locations"][0]["source"].strip() == "features = torch.randn(512, 512)"
