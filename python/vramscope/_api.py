"""Questions that a process can ask about its own memory."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vramscope import _native
from vramscope._results import Gpu, Holder, Holders, Line, Part, Process, Release, Usage

_ITEM_TYPES = {
    "gpus": Gpu,
    "processes": Process,
    "_largest": Holder,
    "holders": Holder,
    "lines": Line,
    "parts": Part,
}


def _fields(result: str) -> Any:
    def typed(name: str, items: list[Any]) -> tuple[Any, ...]:
        return tuple(_ITEM_TYPES[name](**item) if name in _ITEM_TYPES else item for item in items)

    def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {name: typed(name, value) for name, value in fields.items() if type(value) is list}

    return json.loads(result, object_hook=with_tuples)


def usage() -> Usage:
    """This process's and its neighbours' memory on each GPU."""
    return Usage(**_fields(_native.usage()))


def holders(limit: int = 10) -> Holders:
    """The largest holders of this process's tensors, by name. It frees nothing."""
    if not isinstance(limit, int):
        raise TypeError(
            f"limit is how many holders to list, so it must be an int, not {type(limit).__name__}"
        )
    if limit < 1:
        raise ValueError(f"limit is how many holders to list, so it must be at least 1, not {limit}")
    return Holders(**_fields(_native.holders(min(limit, sys.maxsize))))


def release() -> Release:
    """Collects garbage and gives this process's unused GPU memory back. It frees no live tensor."""
    return Release(**_fields(_native.release()))


@contextmanager
def no_leaks() -> Iterator[None]:
    """Raises AssertionError, naming the holders, if tensors made inside the block outlive it.

    If the block raises, nothing is checked.
    """
    baseline = _native.Baseline()
    try:
        yield
        leaks = baseline.leaks("tensors made inside no_leaks() outlive it:")
    finally:
        baseline.close()
    if leaks is not None:
        __tracebackhide__ = True  # pytest then points at the test's own line.
        raise AssertionError(leaks)


def mark(name: str) -> None:
    """Labels this moment on the recording's timeline. It does nothing unless under `vramscope run`."""
    if not isinstance(name, str):
        raise TypeError(f"a mark's name must be a str, not {type(name).__name__}")
    _native.mark(name)
