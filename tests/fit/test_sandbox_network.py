"""A simulated job reaches its own processes and reads from the hub. Every server here is a local mock."""

import gzip
import hashlib
import http.server
import os
import select
import socket
import subprocess
import sys
import threading

import pytest

COMMIT, WEIGHTS = "c" * 40, b"real weights"
ETAG = hashlib.sha256(WEIGHTS).hexdigest()


def test_no_other_program_hears_from_the_job(fit, tmp_path):
    script = """
        import socket
        from socket import AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM, SOCK_STREAM
        tcp, udp, inherited = map(int, sys.argv[1:4])
        abstract = "\\0" + sys.argv[4]

        def connect_and_write(sender, address):
            sender.connect(address)
            os.write(sender.fileno(), b"loss")

        for family, kind, address in [
            (AF_INET, SOCK_STREAM, ("127.0.0.1", tcp)), (AF_INET, SOCK_STREAM, ("0.0.0.0", tcp)),
            (AF_INET6, SOCK_STREAM, ("::ffff:127.0.0.1", tcp)), (AF_INET, SOCK_DGRAM, ("127.0.0.1", udp)),
            (AF_UNIX, SOCK_STREAM, "service"), (AF_UNIX, SOCK_DGRAM, "log"), (AF_UNIX, SOCK_STREAM, abstract),
        ]:
            for send in [
                connect_and_write,
                lambda sender, address: sender.sendto(b"loss", socket.MSG_FASTOPEN, address),
                lambda sender, address: sender.sendmsg([b"loss"], [], 0, address),
            ]:
                try:
                    send(socket.socket(family, kind), address)
                except OSError:
                    pass
        os.write(inherited, b"loss")
        take(1)
    """
    abstract = f"vramscope-test-{os.getpid()}"
    servers = []
    for family, kind, address in [
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (socket.AF_UNIX, socket.SOCK_STREAM, str(tmp_path / "service")),
        (socket.AF_UNIX, socket.SOCK_DGRAM, str(tmp_path / "log")),
        (socket.AF_UNIX, socket.SOCK_STREAM, "\0" + abstract),
    ]:
        servers.append(socket.socket(family, kind))
        servers[-1].bind(address)
        if kind == socket.SOCK_STREAM:
            servers[-1].listen()
    ours, theirs = socket.socketpair()
    arguments = [*(str(server.getsockname()[1]) for server in servers[:2]), str(theirs.fileno()), abstract]
    for options, reached in ([], []), (["--network", "allow"], [*servers, ours]):
        answer = fit(script, "--gpu", "t4", *options, arguments=arguments, pass_fds=[theirs.fileno()])
        assert answer.status == 0, answer.stderr
        assert select.select([*servers, ours], [], [], 0)[0] == reached


def test_the_jobs_processes_reach_each_other(fit):
    script = """
        import multiprocessing, socket
        from socket import AF_INET, AF_UNIX, SOCK_DGRAM, SOCK_STREAM
        host, deep = socket.gethostbyname(socket.gethostname()), "d" * 90
        os.mkdir(deep)
        for address in (host, 0), ("", 0), deep + "/s", "":
            family = AF_UNIX if isinstance(address, str) else AF_INET
            for kind in SOCK_STREAM, SOCK_DGRAM:
                with socket.socket(family, kind) as server, socket.socket(family, kind) as client:
                    server.bind(address)
                    if kind == SOCK_STREAM:
                        server.listen()
                        client.connect(server.getsockname())
                        client.send(b"hello")
                        assert server.accept()[0].recv(5) == b"hello"
                    else:
                        client.sendto(b"one", server.getsockname())
                        client.sendmsg([b"two"], [], 0, server.getsockname())
                        assert server.recv(3) + server.recv(3) == b"onetwo"
                    if address == deep + "/s":
                        assert server.getsockname() == address
                        os.unlink(address)
        with multiprocessing.Manager() as manager, multiprocessing.Pool(1) as pool:
            numbers = manager.list()
            pool.map(numbers.append, [1, 2])
            assert list(numbers) == [1, 2]
        take(1)
    """
    answer = fit(script, "--gpu", "t4")
    assert answer.status == 0, answer.stderr


def test_a_host_name_that_only_dns_knows_resolves(fit):
    wrapper = ["unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname node7.cluster && exec "$@"', "sh"]
    if subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("this kernel gives no user namespace")
    script = "import socket; print(*map(socket.gethostbyname, [socket.gethostname(), 'node7']))"
    assert fit(script, "--gpu", "t4", wrapper=wrapper).stdout == "127.0.0.1 127.0.0.1\n"


def test_a_connection_from_outside_is_dropped():
    job = """if True:
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        print(server.getsockname()[1], flush=True)
        server.accept()[0].send(b"loss")
    """
    command = ["vramscope", "fit", "--gpu", "t4", "--", sys.executable, "-c", job]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as running:
        with socket.create_connection(("127.0.0.1", int(running.stdout.readline()))) as outsider:
            received = outsider.recv(4)
        running.terminate()
    assert received == b""


def test_a_job_that_needs_the_network_is_told_what_was_refused(fit):
    script = """
        import contextlib, socket
        lookup = socket.socket(type=socket.SOCK_DGRAM)
        lookup.connect(("127.0.0.1", 53))
        with contextlib.suppress(OSError):
            lookup.send(bytes(12) + b"\\7weights\\7example\\0")
        socket.create_connection(("127.0.0.1", sys.argv[1]))
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        answer = fit(script, "--gpu", "t4", arguments=[str(port)])
    assert answer.status == 2
    assert f"did not let it reach 127.0.0.1:{port}, or weights.example" in answer.stderr
    assert "--network allow" in answer.stderr


@pytest.fixture
def hub():
    """Like the real one, it describes a file in a redirect to another host, which stores it."""
    heard = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def answer(self):
            heard.append((self.command, self.path, self.headers["Authorization"]))
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            body, headers = b"[]" if "paths-info" in self.path else b"{}", {}
            if "/resolve/" in self.path:
                headers = {
                    "X-Repo-Commit": COMMIT,
                    "X-Linked-Etag": f'"{ETAG}"',
                    "X-Linked-Size": len(WEIGHTS),
                }
                headers["Location"] = f"http://localhost:{self.server.server_port}/stored"
            elif self.path == "/stored":
                is_compressed = "gzip" in self.headers.get("Accept-Encoding", "")
                body, headers = (
                    (gzip.compress(WEIGHTS), {"Content-Encoding": "gzip"}) if is_compressed else (WEIGHTS, {})
                )
            self.send_response(302 if "Location" in headers else 200)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", heard
        server.shutdown()


def test_the_hub_is_read_and_never_written(fit, hub, tmp_path):
    script = """
        import contextlib, huggingface_hub as hub
        file = hub.hf_hub_download("me/model", "weights/model.bin")
        print(open(file).read())
        open(file, "w").write("garbage")
        assert hub.get_paths_info("me/model", ["a"]) == []

        repository = hub.create_repo("model").repo_id
        hub.HfApi().upload_file(path_or_fileobj=b"garbage", path_in_repo="best.pt", repo_id=repository)
        with contextlib.suppress(hub.errors.HfHubHTTPError):
            hub.batch_bucket_files("me/checkpoints", delete=["step-9000/model.safetensors"])
        hub.delete_repo("me/model")
    """
    (endpoint, heard), cache = hub, tmp_path / "cache"
    settings = {
        "HF_ENDPOINT": endpoint,
        "HF_TOKEN": "made-up",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": "0",
    }
    for _ in range(2):
        answer = fit(script, "--gpu", "t4", env=os.environ | settings | {"NO_PROXY": "127.0.0.1,localhost"})
        assert answer.stdout == "real weights\n", answer.stderr
        assert "did not let it reach the hub with DELETE /api/repos/delete" in answer.stderr
    assert {path for method, path, _ in heard if method not in ("GET", "HEAD")} == {
        "/api/models/me/model/paths-info/main"
    }
    assert {token for _, path, token in heard if "/resolve/" in path} == {"Bearer made-up"}
    assert [request for request in heard if request[1] == "/stored"] == [("GET", "/stored", None)]
    assert (cache / f"models--me--model/snapshots/{COMMIT}/weights/model.bin").read_bytes() == WEIGHTS
    assert (cache / "models--me--model/refs/main").read_text() == COMMIT
