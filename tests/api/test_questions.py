"""usage(), holders(), release() and mark(), each in a process of its own making."""

import html
import pickle
import subprocess
import sys
import textwrap
import weakref

import pytest
import torch
import vramscope
from recorded import events

MIB = 1 << 20


def python(script, *machine, env=None):
    """The script's assertions are the test's."""
    simulator = ["vramscope-sim", *machine, "--"] if machine else []
    command = [*simulator, *(["env", env] if env else []), sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_nothing_imports_torch():
    printed = python("""
        import os, sys, vramscope
        assert "vramscope._native" not in sys.modules
        os.environ["PATH"] = ""
        with vramscope.no_leaks():
            vramscope.mark("unrecorded")
            print(vramscope.usage(), vramscope.holders(), vramscope.release(), sep="\\n")
        assert "torch" not in sys.modules
    """)
    assert "is listed on no GPU" in printed
    assert "This process holds no tensors." in printed
    assert "nothing to return" in printed


@pytest.mark.parametrize(
    ("call", "argument", "error", "words"),
    [
        (vramscope.holders, 0, ValueError, "at least 1, not 0"),
        (vramscope.holders, "5", TypeError, "an int, not str"),
        (vramscope.mark, 5, TypeError, "a str, not int"),
        (vramscope.mark, "", ValueError, "1 to 200 characters"),
        (vramscope.mark, "x" * 201, ValueError, "this one has 201"),
    ],
)
def test_bad_arguments_are_explained(call, argument, error, words):
    with pytest.raises(error, match=words):
        call(argument)


def test_holders_are_plain_data_and_their_names_stay_text():
    key = "<b>&\x1b[J"
    table = {key: torch.empty(1 << 30, dtype=torch.uint8)}
    alive = weakref.ref(table[key])
    found = vramscope.holders(1)
    del table
    assert alive() is None
    (holder,) = found
    assert holder.path.startswith(f"table['{key}'] (local of test_")
    assert (holder.device, holder.bytes, holder.storages, holder.lines) == ("cpu", 1 << 30, 1, ())
    shown = r"table['<b>&\u{1b}[J']"
    assert f"1024 MiB  cpu  uint8[1073741824]  {shown}" in repr(found)
    assert html.escape(shown, quote=False) in found._repr_html_()
    assert pickle.loads(pickle.dumps(found)) == found


def test_usage_and_release_on_a_gpu_that_cuda_numbers_differently():
    python(
        """
        import gc, subprocess, sys, threading, torch, vramscope
        MIB = 1 << 20
        used = lambda: [gpu.used_bytes // MIB for gpu in vramscope.usage().gpus]
        vramscope.holders(), vramscope.release()
        assert used() == [0, 0, 0] and not torch.cuda.is_initialized()

        gc.disable()
        weights = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda:1")
        cycle = [torch.empty(32 * MIB, dtype=torch.uint8, device="cuda:1")]
        cycle.append(cycle)
        torch.empty(128 * MIB, dtype=torch.uint8, device="cuda:1")
        del cycle
        assert "a cycle that nothing reaches" in vramscope.holders()[1].path

        take = "import ctypes; ctypes.CDLL('libcuda.so.1').vramscope_sim_take_unseen(2, 8 << 20)"
        take += "; print(); input()"
        neighbour = subprocess.Popen([sys.executable, "-uc", take], stdin=-1, stdout=-1)
        neighbour.stdout.readline()
        usage = vramscope.usage()
        neighbour.communicate(b"\\n")
        gpu = usage.gpus[2]
        listed = [(process.bytes // MIB, process.is_this_process) for process in gpu.processes]
        assert listed == [(744, True), (8, False)], listed
        assert (gpu.device, gpu.torch_device) == ("gpu:2", "cuda:1")
        assert (gpu.allocated_bytes, gpu.reserved_bytes) == (96 * MIB, 224 * MIB)
        assert "96 MiB of tensors and 128 MiB of idle cache on GPU 2 (its cuda:1)" in repr(usage)

        released = vramscope.release()
        assert (released.returned_bytes, released.refusal) == (160 * MIB, None)
        assert [holder.path for holder in released.holders] == ["weights (global)"]
        assert used() == [0, 0, 520 + 64] and torch.cuda.current_device() == 0

        torch.cuda.set_device(1)
        refusals = []
        def ask():
            refusals.append(vramscope.release().refusal)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            ask()
            other = threading.Thread(target=ask)
            other.start(), other.join()
        ask()
        assert refusals == ["a CUDA graph is being captured"] * 2 + [None], refusals
        assert used()[:2] == [0, 0]
        """,
        *("--gpus", "3"),
        env="CUDA_VISIBLE_DEVICES=1,2",
    )


@pytest.mark.parametrize(
    ("machine", "check"),
    [
        (["--like", "wsl"], "gpu.processes[0].bytes is None and usage.notices"),
        (["--pid-offset", "4000000"], "gpu.processes[0].marks == ('not-visible',)"),
    ],
    ids=["wsl", "foreign-pids"],
)
def test_own_figures_survive_a_driver_that_says_little(machine, check):
    python(
        f"""
        import torch, vramscope
        kept = torch.empty(1 << 20, device="cuda")
        usage = vramscope.usage()
        (gpu,) = usage.gpus
        assert gpu.allocated_bytes == 4 << 20 and {check}, gpu
        """,
        *("--gpus", "1", *machine),
    )


def test_a_recording_adds_lines(record):
    run = record(
        """\
        import torch, vramscope
        kept = [torch.empty(1 << 20, device="cuda")]
        try:
            with vramscope.no_leaks():
                kept.append(torch.empty(2 << 20, device="cuda"))
        except AssertionError as error:
            print(error)
        print([(line.line, line.bytes >> 20) for line in vramscope.holders()[0].lines])
        """,
        gpus=1,
    )
    assert run.stdout.splitlines() == [
        "tensors made inside no_leaks() outlive it: 8 MiB on cuda:0",
        "  8 MiB  cuda:0  float32[2097152]  kept[*] (global)",
        " " * 37 + 'allocated at train.py:5: kept.append(torch.empty(2 << 20, device="cuda"))',
        "[(5, 8), (2, 4)]",
    ]


def test_a_mark_reaches_the_recording(record):
    run = record('import vramscope; vramscope.mark("époque" + " 2")')
    assert [name for kind, name in events(run.recording) if kind == "Mark"] == ["époque 2"]
