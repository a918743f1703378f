"""`%load_ext vramscope`: the verdict after a cell that runs out of memory, and the `%%vramscope` magic."""

import os
import re
import shutil
import subprocess
import sysconfig
import traceback
from typing import Any
from unittest import mock

from vramscope import _native
from vramscope._api import holders

_HOLDERS_SHOWN = 5


def load_ipython_extension(shell: Any) -> None:
    def vramscope(_line: str, cell: str) -> None:
        """Runs the cell, and shows the tensor memory that it took at its peak and what it left behind."""
        __tracebackhide__ = True
        _measure(shell, cell)

    shell.register_magic_function(vramscope, "cell")
    shell.events.register("post_run_cell", _after_cell)


def unload_ipython_extension(shell: Any) -> None:
    shell.events.unregister("post_run_cell", _after_cell)


def _measure(shell: Any, cell: str) -> None:
    __tracebackhide__ = True
    baseline = _native.Baseline()
    try:
        meter = _native.Meter()
        error = _run_quietly(shell, cell)
        peaks = [f"{_native.spell_size(size)} on {device}" for device, size in meter.peaks().items()]
        if peaks:
            print(f"At its peak the cell took {' and '.join(peaks)}.")
        if error is not None:
            raise error
        print(baseline.leaks("It left behind") or "It left no tensors behind.")
    finally:
        # The traceback has this frame, so the variable would make a cycle that keeps the cell's tensors.
        error = None
        baseline.close()


def _run_quietly(shell: Any, cell: str) -> BaseException | None:
    """Returns the cell's error, which IPython would otherwise show and swallow."""

    def ignore(*_: object, **__: object) -> None:
        pass

    shell.events.unregister("post_run_cell", _after_cell)
    try:
        with mock.patch.multiple(shell, showtraceback=ignore, showsyntaxerror=ignore):
            result = shell.run_cell(cell)
    finally:
        shell.events.register("post_run_cell", _after_cell)
    error: BaseException | None = result.error_before_exec or result.error_in_exec
    # A frame of the traceback has the result.
    result.error_before_exec = result.error_in_exec = None
    return error


def _after_cell(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    # Only an error that speaks of memory is worth starting a process for.
    if error is None or not re.search("memory|alloc", f"{type(error).__name__} {error}", re.IGNORECASE):
        return
    verdict = _explain("".join(traceback.format_exception(error)))
    # Otherwise these two names could be given as the holders of the traceback.
    del result, error
    if verdict:
        print(verdict, holders(_HOLDERS_SHOWN), sep="\n\n")


def _explain(log: str) -> str | None:
    """The command's verdict, if it is an error."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    command = shutil.which("vramscope", path=path)
    if command is None:
        return "vramscope's command is not installed beside this kernel, so there is no verdict."
    done = subprocess.run(
        [command, "explain", "-", "--fail-on", "error"], input=log, capture_output=True, text=True
    )
    return done.stdout.rpartition("\nvramscope: ")[0].strip() if done.returncode == 1 else None
