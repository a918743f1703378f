"""Tells `vramscope fit` what happens, through the file that crates/fit/src/notes.rs reads."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType

from . import flows

FILE = os.path.join(os.path.dirname(os.environ["VRAMSCOPE_SIM_BOARD"]), "notes")
OURS = os.path.dirname(__file__)
STANDARD_LIBRARY = os.path.dirname(os.__file__)

# A file and a line.
Place = tuple[str, int]

# The lines that have read a made-up value.
told: set[Place] = set()


def write(*fields: object) -> None:
    line = "\t".join(str(field).replace("\t", " ").replace("\n", " ") for field in (os.getpid(), *fields))
    with open(FILE, "ab", buffering=0) as file:
        file.write(os.fsencode(line + "\n"))


write_once = functools.cache(write)


def stack() -> list[Place]:
    """The job's own frames, innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(OURS):
            frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames


def users_line() -> Place:
    frames = stack() or [("", 0)]
    return next((frame for frame in frames if is_users(frame[0])), frames[0])


def guess() -> None:
    """Says that the line which is running has read a made-up value."""
    frames = stack()
    # The backward pass has no frames. What it reads there, the forward pass has read before it.
    if not frames:
        return
    place = users_line()
    if place not in told:
        told.add(place)
        if not is_inside_a_model():
            flows.made_up.add(["{}:{}".format(*place)])
        write("guess", *place, "" if place == frames[0] else "{}:{}".format(*frames[0]))


def is_inside_a_model() -> bool:
    """What a library reads as it builds or runs a model does not come back to the user's line as a number."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_name in ("__init__", "_call_impl", "from_pretrained"):
            return True
        frame = frame.f_back
    return False


@functools.cache
def is_installed(file: str) -> bool:
    if "/site-packages/" in file or "/dist-packages/" in file:
        return True
    folders = (os.path.abspath(entry) for entry in sys.path)
    return any(file.startswith(folder + os.sep) and holds_packages(folder) for folder in folders)


@functools.cache
def holds_packages(folder: str) -> bool:
    """`pip install --target` fills any folder, and may fill the one that has the user's own script."""
    own = os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0]))
    if folder in own or not os.path.isdir(folder):
        return False
    return any(name.endswith(".dist-info") for name in os.listdir(folder))


def is_users(file: str) -> bool:
    return not is_installed(file) and not file.startswith((STANDARD_LIBRARY, "<frozen"))
