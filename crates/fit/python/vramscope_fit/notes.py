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


def guess(is_unbounded: bool = False) -> None:
    """Says that the line which is running has read a made-up value."""
    frames = stack()
    # The backward pass has no frames. What it reads there, the forward pass has read before it.
    if not frames:
        return
    place = users_line()
    line = "{}:{}".format(*place)
    if is_unbounded and line not in flows.unbounded.reached and not is_inside_a_model():
        flows.unbounded.add([line])
        doubt_sizes()
    if place in told:
        return
    told.add(place)
    if not is_inside_a_model():
        flows.made_up.add([line])
    write("guess", *place, "" if place == frames[0] else "{}:{}".format(*frames[0]))
    if place[0] in ("<string>", "<stdin>") and sys.argv[0] in ("-c", "-", ""):
        why = (
            "a made-up value is read here, and is followed only in a file. To settle it, put the code in one"
        )
        write("unreached", *place, why)


def doubt_sizes() -> None:
    for size in flows.sizes.keys() & flows.unbounded.reached:
        doubt_size(flows.sizes[size])


def doubt_size(place: Place) -> None:
    why = "this size comes from a model's output, which was made up. To settle it, give it its largest value"
    write_once("unreached", *place, why)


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
