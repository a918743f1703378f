"""What the job is left with when a layout is wrong, a pass fails, the agent stops, or a thread is ended."""

import sysconfig
import textwrap

import pytest
from recorded import events

pytestmark = pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="it has no censuses"
)

PRELUDE = """
import ctypes, os, struct, sys, threading

def overwrite(function, rax, then):
    '''Replaces a C function's first instructions.'''
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        memory.seek(ctypes.cast(function, ctypes.c_void_p).value)
        memory.write(b"\\x48\\xb8" + struct.pack("<Q", rax) + then)

def make_return(function, value):
    overwrite(function, value, b"\\xc3")

def make_jump(function, target):
    overwrite(function, ctypes.cast(target, ctypes.c_void_p).value, b"\\xff\\xe0")

def census():
    ctypes.PyDLL(None).vramscope_run_tasks_now(2)
"""

LEAK = """
weight = torch.ones(1 << 18, requires_grad=True)
kept = [(weight * step).sin().sum() for step in range(60)]
census()
print(len(kept), weight.sum().item())
"""


def script(*parts):
    return "".join(map(textwrap.dedent, [PRELUDE, *parts]))


def censuses(run):
    return [fields for kind, fields in events(run.recording) if kind == "Census"]


def notices(run):
    return "\n".join(run.report["notices"])


def test_a_python_that_is_not_laid_out_as_its_version_loses_its_lines(record):
    pretend = """
        version = ctypes.create_string_buffer(b"3.%d.0 (main)" % (12 if sys.version_info.minor == 13 else 13))
        make_return(ctypes.pythonapi.Py_GetVersion, ctypes.addressof(version))
        import torch
    """
    run = record(script(pretend, LEAK))
    assert (run.status, run.stdout) == (0, "60 262144.0\n")
    assert "lines and holders are not seen" in notices(run)
    assert not censuses(run)


@pytest.mark.parametrize(
    ("function", "notice"),
    [
        ("_ZN5torch8autograd4impl14grad_fn_unsafeERKN2at6TensorE", "autograd graphs have no holders"),
        ("aoti_torch_create_tensor_from_blob", "holders are not seen"),
    ],
    ids=["graphs", "tensors"],
)
def test_a_pytorch_that_gives_a_wrong_answer_loses_that_feature(record, function, notice):
    # PyTorch itself calls neither of these in this job.
    spoil = f"""
        import torch
        function = getattr(ctypes.CDLL("libtorch_cpu.so"), "{function}", None) or sys.exit(9)
        make_return(function, 0)
    """
    run = record(script(spoil, LEAK))
    if run.status == 9:
        pytest.skip("this PyTorch has no such function")
    assert (run.status, run.stdout) == (0, "60 262144.0\n")
    assert notice in notices(run)
    assert all(census["partial"] and "Graph" not in str(census["holdings"]) for census in censuses(run))


@pytest.mark.parametrize("afterwards", ["None", "threading.Event().wait()"], ids=["ends", "idles"])
def test_graphs_are_read_after_a_pass_has_raised_in_another_thread(record, afterwards):
    fail = f"""
        import torch
        failed = threading.Event()

        def work():
            loss = torch.ones(4, requires_grad=True).sum()
            loss.register_hook(lambda _: 1 / 0)
            try:
                loss.backward()
            except ZeroDivisionError:
                failed.set()
                {afterwards}

        threading.Thread(target=work, daemon=True).start()
        failed.wait()
    """
    last = censuses(record(script(fail, LEAK)))[-1]
    assert not last["partial"]
    assert "SinBackward0" in str(last["holdings"])


def test_a_pass_that_waits_for_a_census_goes_on_if_the_agent_turns_off(record):
    job = """
        CLOCK_NANOSLEEP = "230"
        loss = kept.pop()
        backward = threading.Thread(target=loss.backward, daemon=True)

        @ctypes.PYFUNCTYPE(ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint64)
        def slow_census(tasks, live):
            if tasks & 2:
                backward.start()
                syscall = Path(f"/proc/self/task/{backward.native_id}/syscall")
                while syscall.read_text().split()[0] != CLOCK_NANOSLEEP:
                    os.sched_yield()
                print("held", weight.grad is None)
                ctypes.CDLL(None).vramscope_submit(None, 0)  # The agent panics.
            return 0

        maps = Path("/proc/self/maps").read_text().splitlines()
        library = next(line[line.index("/") :] for line in maps if "census" in line.rpartition("/")[2])
        make_jump(ctypes.CDLL(library).vramscope_run_tasks, slow_census)
        census()
        backward.join(60)
        print("finished", weight.grad is not None)
    """
    run = record(script("from pathlib import Path\nimport torch", LEAK, job))
    assert (run.status, run.stdout) == (0, "60 262144.0\nheld True\nfinished True\n")


def test_a_thread_that_is_ended_inside_a_release_does_not_abort_the_job(record):
    # CPython ends a thread in this way when it wants the GIL after finalisation has begun.
    job = """
        import gc, subprocess, torch
        ballast = torch.empty(16 << 20, device="cuda")

        class Garbage:
            def __del__(self):
                global releaser
                releaser = threading.get_native_id()
                reached.set()
                ctypes.CDLL(None).pthread_exit(None)

        gc.disable()
        reached, garbage = threading.Event(), Garbage()
        garbage.itself = garbage
        del garbage
        asking = subprocess.Popen(["vramscope", "release", f"--pid={os.getpid()}"], stdout=subprocess.DEVNULL)
        reached.wait()
        while os.path.exists(f"/proc/self/task/{releaser}"):
            os.sched_yield()
        asking.kill()
        print("alive", flush=True)
        os._exit(0)
    """
    run = record(script(job), gpus=1, timeout=120)
    assert (run.status, run.stdout) == (0, "alive\n")
