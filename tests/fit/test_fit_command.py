"""Verdicts, refusals and containment. None of these needs PyTorch."""

import http.server
import os
import signal
import subprocess
import sys
import threading

import pytest

GIB, MIB = 1 << 30, 1 << 20


@pytest.mark.parametrize(
    ("gib", "status", "verdict", "words"),
    [
        (70, 0, "fits", "fits, with 8769 MiB to spare"),
        (78, 1, "within-margin", "with only 577 MiB to spare"),
        (200, 1, "does-not-fit", "does not fit, by 121.44 GiB"),
    ],
)
def test_the_need_is_exact_on_either_side_of_the_limit(fit, gib, status, verdict, words):
    answer = fit(f"take({gib})", "--gpu", "h100")
    assert (answer.status, answer.fit["verdict"], answer.fit["fits"]) == (status, verdict, status == 0)
    assert (answer.fit["needs_bytes"], answer.fit["total_bytes"]) == (gib * GIB + 630 * MIB, 81079 * MIB)
    assert words in answer.stderr


@pytest.mark.parametrize(
    ("script", "options", "words"),
    [
        ("take(1)", ["--gpu", "h1000"], "h100, h200,"),
        ("take(1)", [], "--gpu <MODEL>|--memory <SIZE>"),
        ("take(1)", ["--memory", "24"], "such as 24GiB"),
        ("take(1)", ["--gpu", "t4", "--search", "batch=1..4"], "put {batch} in the command"),
        ("take(100); 1 / 0", ["--gpu", "t4"], "failed with status 1, and not for want of GPU memory"),
        ("pass", ["--gpu", "t4"], "without using a GPU"),
        ("take(1); cuda.cusparseLtInit()", ["--gpu", "t4"], "no stand-in for cusparseLtInit"),
        ("take(1); time.sleep(600)", ["--gpu", "t4", "--timeout", "1"], "had not shown its peak after 1 s"),
    ],
)
def test_what_has_no_answer_is_named(fit, script, options, words):
    answer = fit(script, *options)
    assert (answer.status, answer.report) == (2, None)
    assert words in answer.stderr


def test_a_missing_command_is_named(fit):
    answer = fit("", "--gpu", "t4", launcher=["no-such-python"])
    assert answer.status == 2
    assert "no-such-python: command not found" in answer.stderr


@pytest.mark.parametrize(
    ("version", "words"),
    [("2.9.0+cpu", "PyTorch 2.9.0+cpu is a CPU-only build"), ("2.3.1", "needs PyTorch 2.4 or later")],
)
def test_a_pytorch_that_cannot_be_simulated_is_named(fit, tmp_path, version, words):
    (tmp_path / "torch.py").write_text(
        "from types import SimpleNamespace as Names\n"
        f"__version__, backends = {version!r}, Names(cuda=Names(is_built=lambda: {'cpu' not in version}))\n"
    )
    answer = fit("import torch", "--gpu", "t4")
    assert answer.status == 2
    assert words in answer.stderr


def test_search_finds_the_largest_value_in_few_runs(fit):
    options = "--gpu", "h100", "--search", "batch=1..512"
    answer = fit("take(5 + int(sys.argv[1][2:]) / 4)", *options, arguments=["-b{batch}"])
    assert (answer.status, answer.fit["largest"], answer.fit["fits"]) == (0, 287, True)
    assert len(answer.fit["trials"]) <= 5
    assert "batch=288 is within the margin" in answer.stderr
    answer = fit("take(100)", *options, arguments=["{batch}"])
    assert (answer.status, answer.fit["largest"]) == (1, None)


WRITER = """
    take(1)
    for name in sys.argv[1:]:
        try:
            os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
            with open(name, "w") as file:
                file.write("garbage")
            print(name, open(name).read())
        except PermissionError:
            print(name, "denied")
"""


@pytest.mark.parametrize("options", [[], ["--writes", "deny"]])
def test_writes_are_contained_but_downloads_are_kept(fit, tmp_path, tmp_path_factory, options):
    home, scratch = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("scratch")
    (tmp_path / "best.pt").write_text("weights")
    download = home / ".cache/huggingface/hub/model"
    names = ["best.pt", "runs/new.pt", str(home / ".triton/kernel"), str(download)]
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(scratch)}
    answer = fit(WRITER, "--gpu", "t4", *options, arguments=names, env=environment)
    if "not started" in answer.stderr or "cannot deny" in answer.stderr:
        assert answer.status == 2
        assert (tmp_path / "best.pt").read_text() == "weights"
        pytest.skip("this kernel has no such containment")
    assert answer.status == 0, answer.stderr
    assert ("best.pt denied" if options else "best.pt ") in answer.stdout
    assert (tmp_path / "best.pt").read_text() == "weights"
    assert not (tmp_path / "runs").exists()
    assert [path for path in home.rglob("*") if path.is_file()] == [download]
    assert not (home / ".cache/torch").exists()
    assert not list(scratch.glob("vramscope-fit-*"))


def test_a_folder_with_a_mount_below_it_is_contained(fit, tmp_path):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("this kernel gives no user namespace")
    (tmp_path / "best.pt").write_text("weights")
    (tmp_path / "my data").mkdir()
    setup = 'mount -t tmpfs none "my data" && echo real > "my data/set" && "$@" && cat "my data/set"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", setup, "sh"]
    answer = fit(WRITER, "--gpu", "t4", arguments=["best.pt", "my data/set"], wrapper=wrapper)
    assert answer.stdout.splitlines() == ["best.pt garbage", "my data/set garbage", "real"], answer.stderr
    assert (tmp_path / "best.pt").read_text() == "weights"


def test_trackers_are_off_and_the_users_python_settings_stay(fit, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/sitecustomize.py").write_text("print('customised')")
    (tmp_path / "lib/wandb.py").write_text("def init(mode): print(mode)")
    script = "import wandb; wandb.init(mode='online'); print(os.environ['WANDB_MODE']); take(1)"
    answer = fit(script, "--gpu", "t4", launcher=["env", "PYTHONPATH=lib", sys.executable])
    assert answer.stdout.split() == ["customised", "disabled", "disabled"]


def test_nothing_is_sent_to_the_hub(fit):
    requests = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)

    script = """
        import huggingface_hub as hub
        repository = hub.create_repo("model").repo_id
        hub.HfApi().upload_file(path_or_fileobj=b"garbage", path_in_repo="best.pt", repo_id=repository)
        take(1)
    """
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "made-up"}
        answer = fit(script, "--gpu", "t4", env=os.environ | settings)
        server.shutdown()
    assert (answer.status, requests) == (0, []), answer.stderr


def test_only_installed_packages_keep_their_bytecode(fit, tmp_path):
    (tmp_path / "site-packages").mkdir()
    for module in "site-packages/installed.py", "own.py":
        (tmp_path / module).write_text("")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site-packages")}
    for name in "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX":
        environment.pop(name, None)
    assert fit("import installed, own; take(1)", "--gpu", "t4", env=environment).status == 0
    assert [path.name.split(".")[0] for path in tmp_path.rglob("*.pyc")] == ["installed"]


def test_an_interrupt_leaves_no_process_and_no_file(tmp_path):
    job = "setsid sleep 600 & echo $!; wait"
    command = ["vramscope", "fit", "--gpu", "t4", "--", "sh", "-c", job]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        # A suite that a shell runs in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as running:
        sleeper = int(running.stdout.readline())
        running.send_signal(signal.SIGINT)
        assert running.wait() == 130
    assert not os.path.exists(f"/proc/{sleeper}")
    assert not list(tmp_path.glob("vramscope-fit-*"))
