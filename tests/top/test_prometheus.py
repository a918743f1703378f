"""`top --prometheus`, scraped over loopback and checked by Prometheus's own tool."""

import contextlib
import http.client
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from .machine import HOLDER, MIB

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
RULES = Path(__file__).parents[2] / "examples" / "prometheus-alerts.yml"


@pytest.fixture
def port(machine, tmp_path):
    machine.simulate("--gpus=2")
    machine.hold("0:900", RANK="0")
    machine.hold("0:520", "1:900", RANK="1")
    machine.hold("1:100", script=shutil.copy(HOLDER, tmp_path / 'a"\\\n\x1b.py'))
    exporter = machine.start("vramscope", "top", "--prometheus", "0", stderr=subprocess.PIPE)
    return int(re.search(r"http://127\.0\.0\.1:(\d+)/metrics", exporter.stderr.readline())[1])


def get(port, path="/metrics", method="GET"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    connection.request(method, path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_the_categories_add_up_to_the_gpu(port):
    series = dict(line.rsplit(" ", 1) for line in get(port)[1].splitlines() if not line.startswith("#"))

    def mib(start):
        return sum(float(value) for name, value in series.items() if name.startswith(start)) / MIB

    for gpu, used in enumerate([1420, 1000]):
        assert mib(f'vramscope_gpu_used_bytes{{gpu="{gpu}"') == used
        assert mib(f'vramscope_memory_bytes{{gpu="{gpu}"') == used
    assert mib('vramscope_memory_bytes{gpu="0",job_name="holder.py",role="rank",') == 1420
    assert mib('vramscope_stray_context_bytes{gpu="0",job_name="holder.py",evidence="inferred"}') == 520


def test_bad_clients_and_a_port_in_use(machine, port):
    with socket.create_connection(("127.0.0.1", port)) as _stalled:
        with socket.create_connection(("127.0.0.1", port)) as confused:
            confused.sendall(b"\x00\xff\r\n\r\n")
            assert confused.recv(100).startswith(b"HTTP/1.1 400")
        assert [get(port, "/")[0], get(port, method="POST")[0], get(port, "/metrics?x")[0]] == [404, 501, 200]
    assert f"cannot listen on 127.0.0.1:{port}" in machine.run("top", "--prometheus", port, status=2)


@pytest.mark.parametrize("count", [32, 400])
def test_a_scrape_does_not_wait_for_idle_connections(port, count):
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(count)]
        assert get(port)[0] == 200
        # The last one came before the scrape, and has not been given up on yet.
        idle[-1].sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert idle[-1].recv(100).startswith(b"HTTP/1.1 404")


@needs_promtool
def test_promtool_accepts_the_metrics(port):
    subprocess.run(["promtool", "check", "metrics"], input=get(port)[1], text=True, check=True)


@needs_promtool
def test_the_example_alerts_fire_when_they_should():
    subprocess.run(["promtool", "check", "rules", RULES], check=True)
    subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml")], check=True)
