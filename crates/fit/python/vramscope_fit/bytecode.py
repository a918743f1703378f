"""Hands installed packages' new bytecode to crates/fit/src/bytecode.rs, which keeps it for the next run."""

from __future__ import annotations

import os
from importlib.machinery import SourceFileLoader
from typing import Any

from . import notes

FOLDER = os.path.join(os.path.dirname(notes.FILE), "bytecode")
CACHE = os.environ.get("VRAMSCOPE_FIT_BYTECODE")


def hand_over() -> None:
    read, write = SourceFileLoader.get_data, SourceFileLoader.set_data

    def read_or_recall(loader: SourceFileLoader, path: str) -> bytes:
        try:
            return read(loader, path)
        except FileNotFoundError:
            if not CACHE or not os.fspath(path).endswith(".pyc"):
                raise
        return read(loader, CACHE + os.path.abspath(path))

    def write_twice(loader: SourceFileLoader, path: str, data: bytes, **mode: Any) -> None:
        write(loader, path, data, **mode)
        if not notes.is_users(path):
            write(loader, FOLDER + os.path.abspath(path), data, **mode)

    SourceFileLoader.get_data = read_or_recall
    SourceFileLoader.set_data = write_twice
