"""Tells `vramscope fix` which of the edited statements ran. It is installed as `sitecustomize`.

Tracing stops in each process once it has seen them all.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
import threading
from types import CodeType, FrameType
from typing import Any

HERE = os.path.dirname(__file__)

with open(os.path.join(HERE, "statements.json"), encoding="utf-8") as listing:
    # Each is a real path, a first line and a last line.
    unseen: dict[int, tuple[str, int, int]] = dict(enumerate(json.load(listing)))
statements_in: dict[CodeType, list[int]] = {}
real_paths: dict[str, str] = {}


def statements_of(code: CodeType) -> list[int]:
    if code not in statements_in:
        if code.co_filename not in real_paths:
            real_paths[code.co_filename] = os.path.realpath(code.co_filename)
        here = [
            (number, found)
            for number, found in list(unseen.items())
            if found[0] == real_paths[code.co_filename]
        ]
        lines = {line for _, _, line in code.co_lines() if line} if here else set()
        statements_in[code] = [
            number for number, (_, first, last) in here if lines & {*range(first, last + 1)}
        ]
    return statements_in[code]


def on_call(frame: FrameType, event: str, argument: Any) -> Any:
    if not unseen:
        sys.settrace(None)
    return on_line if any(number in unseen for number in statements_of(frame.f_code)) else None


def on_line(frame: FrameType, event: str, argument: Any) -> Any:
    for number in statements_of(frame.f_code):
        _, first, last = unseen.get(number, ("", 0, -1))
        if event == "line" and first <= frame.f_lineno <= last:
            unseen.pop(number, None)
            os.close(os.open(os.path.join(HERE, f"ran-{number}"), os.O_CREAT))
    return on_line


def run_the_one_that_this_hides() -> None:
    others = [folder for folder in sys.path if folder != HERE]
    found = importlib.machinery.PathFinder.find_spec(__name__, others)
    if found and found.loader:
        found.loader.exec_module(importlib.util.module_from_spec(found))


run_the_one_that_this_hides()
# The job may also start a Python that is older than 3.10.
if hasattr(CodeType, "co_lines") and sys.gettrace() is None:
    threading.settrace(on_call)
    sys.settrace(on_call)
