"""Recorded Python stacks are those that Python itself reports."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest
from recorded import stacks_by_size

needs_lines = pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="a free-threaded Python has no lines"
)

AWKWARD_STACKS = r"""
import asyncio, itertools, json, sys, threading, torch

sizes, expected = itertools.count(100_003), {}

def here():
    frame, stack = sys._getframe(1), []
    while frame:
        stack.append([frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno])
        frame = frame.f_back
    size = next(sizes)
    expected[size] = stack
    return size

def take():
    return torch.empty(here(), dtype=torch.uint8)

def define(source, file):
    names = {"take": take}
    exec(compile(source, file, "exec"), names)
    return names

def inner():
    yield take()
    try:
        yield
    except KeyError:
        yield take()

def outer():
    yield from inner()

async def task():
    for _ in range(2):
        take()
        await asyncio.sleep(0)
    return [take() async for _ in stream()]

async def stream():
    yield take()

async def tasks():
    await asyncio.gather(task(), task())

class Awkward:
    in_class_body = take()
    def __init__(self):
        take()
    def __getitem__(self, _):
        return take()
    def __del__(self):
        take()
    @property
    def value(self):
        return take()

def recurse(depth):
    return recurse(depth - 1) if depth else take()

def mixture():
    generator = outer()
    next(generator), next(generator), generator.throw(KeyError())
    sorted([1, 2], key=lambda _: len(take()))
    [take() for _ in range(2)], list(take() for _ in range(2))
    Awkward()[0], Awkward().value

# Often enough for the interpreter to specialise the calls.
for _ in range(80):
    mixture()
recurse(200)
asyncio.run(tasks())

threads = [threading.Thread(target=lambda: [mixture() for _ in range(5)]) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]

for name, file in [("größe", "données.py"), ("張量", "模型.py"), ("𠀀", "🔥.py")]:
    define(f"def {name}():\n    take()", file)[name]()

line = lambda n: f"        x = {n}\n" + "\n" * 200 * (n % 300 == 0) + "        take()\n" * (n % 97 == 0)
body = "".join(map(line, range(3000)))
define(f"def long():\n    for _ in take(), take():\n{body}    take(\n\n)", "long.py")["long"]()

addresses = []
for number in range(300):
    function = define("\n" * number + f"def f{number}():\n    take()", f"short{number}.py").pop(f"f{number}")
    function()
    addresses.append(id(function.__code__))
    del function
assert len(set(addresses)) < len(addresses), "no code object's address was reused"

print(json.dumps(expected))
"""


@needs_lines
def test_stacks_equal_pythons_own(record):
    run = record(AWKWARD_STACKS)
    assert (run.status, run.report["dropped_events"]) == (0, 0), run.stderr
    expected, recorded = json.loads(run.stdout), stacks_by_size(run.recording)
    assert len(expected) > 1500
    for size, stack in expected.items():
        assert recorded[int(size)] == stack


# PyTorch itself aborts if a daemon thread returns from an operation during exit, so this call never returns.
CHURN = """
void churn(void *(*take)(long), void (*give)(void *), volatile int *started) {
    for (;; *started = 1) give(take(64));
}
"""


def test_daemon_threads_may_allocate_while_python_exits(record, tmp_path):
    """The debug allocator overwrites their freed states. Each fork is one more exit, with no new import."""
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "churn.so"],
        input=CHURN,
        text=True,
        check=True,
    )
    run = record(
        """
        import ctypes, os, threading, torch

        process = ctypes.CDLL(None)
        allocator = process._ZN3c109alloc_cpuEm, process._ZN3c108free_cpuEPv

        def churn(started):
            ctypes.CDLL("./churn.so").churn(*allocator, ctypes.byref(started))

        for _ in range(3):
            if os.fork() == 0:
                started = ctypes.c_int()
                threading.Thread(target=churn, args=[started], daemon=True).start()
                while not started:
                    os.sched_yield()
                break
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        """,
        env={**os.environ, "PYTHONMALLOC": "debug"},
    )
    assert (run.status, run.stdout.split()) == (0, ["0"] * 3), run.stderr
    assert sum(use["allocations"] > 0 for each in run.report["processes"] for use in each["devices"]) >= 3


HOST = r"""
#include <Python.h>
int main(void) {
    Py_Initialize();
    PyRun_SimpleString("import torch\ndef work(size):\n    for _ in range(300): torch.empty(size)");
    PyObject *work = PyObject_GetAttrString(PyImport_AddModule("__main__"), "work");
    PyObject_CallFunction(work, "i", 10000);
    PyThreadState_New(PyInterpreterState_Get()); /* From 3.11, some state must remain. */
    PyThreadState_Clear(PyThreadState_Get());
    PyThreadState_DeleteCurrent();
    for (int size = 64; size < 1024; size++) memset(malloc(size), 'x', size);
    PyGILState_Ensure();
    _exit(!PyObject_CallFunction(work, "i", 20000));
}
"""


@needs_lines
@pytest.mark.skipif(not sysconfig.get_config_var("Py_ENABLE_SHARED"), reason="this Python cannot be embedded")
def test_a_program_that_embeds_python_may_replace_its_thread_state(record, tmp_path):
    folder, version = sysconfig.get_config_vars("LIBDIR", "LDVERSION")
    flags = [
        f"-I{sysconfig.get_path('include')}",
        f"-L{folder}",
        f"-lpython{version}",
        f"-Wl,-rpath,{folder}",
    ]
    subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "host", *flags], input=HOST.encode(), check=True)
    paths = {"PYTHONHOME": sys.base_prefix, "PYTHONPATH": sysconfig.get_path("purelib")}
    run = record(["./host"], env=os.environ | paths)
    assert run.status == 0, run.stderr
    assert stacks_by_size(run.recording)[80000] == [["<string>", "work", 3]]
