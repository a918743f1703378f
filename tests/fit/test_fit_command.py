"""Verdicts and refusals. None of these needs PyTorch."""

import os
import re
import sys

import pytest

GIB, MIB = 1 << 30, 1 << 20


@pytest.mark.parametrize(
    ("gib", "status", "verdict", "words"),
    [
        (70, 0, "fits", "fits, with 8.56 GiB to spare"),
        (78, 1, "within-margin", "with only 0.56 GiB to spare"),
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
        ("take(1)", ["--gpu", "t4,l4", "--memory", "8GiB"], "give --gpu one model"),
        ("take(1)", ["--gpu", "t4", "--gpus", "64", "--all-ranks"], "--all-ranks is for up to 16 GPUs"),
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


def test_several_cards_make_one_table(fit):
    answer = fit("take(20)", "--gpu", "h100,t4,4090")
    rows = [(card["card"], card["verdict"]) for card in answer.fit["cards"]]
    assert rows == [("t4", "does-not-fit"), ("rtx-4090", "fits"), ("h100", "fits")]
    assert (answer.status, answer.fit["card"]) == (0, "NVIDIA GeForce RTX 4090")
    assert re.search(r"t4 +14.55 GiB +20.40 GiB +does not fit", answer.stderr), answer.stderr
    assert fit("take(100)", "--gpu", "h100,t4").status == 1


def test_cards_of_one_kind_share_a_run_where_that_gives_the_same_row(fit):
    models = ["4060", "4070", "4080", "l4", "4090", "l40s"]
    answer = fit("take(13)", "--gpu", ",".join(models))
    assert answer.fit["cards"] == [fit("take(13)", "--gpu", model).fit["cards"][0] for model in models]
    assert re.findall(r"vramscope: (\S+): the job", answer.stderr) == ["l40s", "rtx-4070", "rtx-4080"]


def test_a_rewritten_script_runs_as_before_and_so_do_its_children(fit):
    script = """
        import multiprocessing
        def child():
            assert "__vramscope_for__" in child.__code__.co_names
            for gib in 1, 2:
                take(gib)
        if __name__ == "__main__":
            assert (sys.argv[0], sys.path[0], __spec__) == ("train.py", os.getcwd(), None)
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
    """
    answer = fit(script, "--gpu", "h100")
    assert (answer.status, answer.fit["needs_bytes"]) == (0, 3 * GIB + 630 * MIB)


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


def test_a_card_without_kernels_is_named(fit):
    script = "from vramscope_fit import notes; notes.write('kernels', '2.16.0', 'sm_75 sm_90'); take(1)"
    t4, p100 = fit(script, "--gpu", "t4,p100").fit["cards"]
    assert (t4["verdict"], p100["verdict"]) == ("fits", None)
    assert "has no kernels for the Tesla P100" in p100["error"]


def test_search_finds_the_largest_value_in_few_runs(fit):
    options = "--gpu", "h100", "--search", "batch=1..512"
    answer = fit("take(5 + int(sys.argv[1][2:]) / 4)", *options, arguments=["-b{batch}"])
    assert (answer.status, answer.fit["largest"], answer.fit["fits"]) == (0, 287, True)
    assert len(answer.fit["trials"]) <= 5
    assert "batch=288 is within the margin" in answer.stderr
    answer = fit("take(100)", *options, arguments=["{batch}"])
    assert (answer.status, answer.fit["largest"]) == (1, None)


def test_trackers_are_off_and_the_users_python_settings_stay(fit, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/sitecustomize.py").write_text("print('customised')")
    (tmp_path / "lib/wandb.py").write_text("def init(mode): print(mode)")
    script = "import wandb; wandb.init(mode='online'); print(os.environ['WANDB_MODE']); take(1)"
    answer = fit(script, "--gpu", "t4", launcher=["env", "PYTHONPATH=lib", sys.executable])
    assert answer.stdout.split() == ["customised", "disabled", "disabled"]


def test_installed_packages_are_compiled_once_and_left_alone(fit, tmp_path):
    (tmp_path / "site-packages").mkdir()
    for module in "site-packages/installed.py", "own.py":
        (tmp_path / module).write_text("")
    cache = tmp_path / "cache"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site-packages"), "XDG_CACHE_HOME": str(cache)}
    for name in "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX":
        environment.pop(name, None)
    script = """
        def show_sources(event, details):
            if event == "compile" and details[1]:
                print(os.path.basename(details[1]))
        sys.addaudithook(show_sources)
        import installed, own
        take(1)
    """
    compiled = [fit(script, "--gpu", "t4", env=environment).stdout.split() for _ in range(2)]
    assert compiled == [["installed.py", "own.py"], ["own.py"]]
    assert all(path.is_relative_to(cache) for path in tmp_path.rglob("*.pyc"))
