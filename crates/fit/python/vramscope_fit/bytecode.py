"""Hands installed packages' new bytecode to crates/fit/src/bytecode.rs, which keeps it for the next run."""

from __future__ import annotations

import os
from importlib.machinery import SourceFileLoader
from typing import Any

from . import notes

FOLDER = os.path.join(os.path.dirname(notes.FILE), "bytecode")


def hand_over() -> None:
    write = SourceFileLoader.set_data

    def write_twice(loader: SourceFileLoader, path: str, data: bytes, **mode: Any) -> None:
        write(loader, path, data, **mode)
        if not notes.is_users(path):
            write(loader, FOLDER + os.path.abspath(path), data, **mode)

    SourceFileLoader.set_data = write_twice
