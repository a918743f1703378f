"""A GPU memory debugger for multi-process PyTorch jobs.

Names load on first use, so that importing this package imports nothing else.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vramscope._api import holders, mark, no_leaks, release, usage
    from vramscope._results import Gpu, Holder, Holders, Line, Part, Process, Release, Usage
    from vramscope.broadcast import Broadcast
    from vramscope.channel import Channel, Message

_MODULES = {
    "Broadcast": "broadcast",
    "Channel": "channel",
    "Gpu": "_results",
    "Holder": "_results",
    "Holders": "_results",
    "Line": "_results",
    "Message": "channel",
    "Part": "_results",
    "Process": "_results",
    "Release": "_results",
    "Usage": "_results",
    "holders": "_api",
    "load_ipython_extension": "_notebook",
    "mark": "_api",
    "no_leaks": "_api",
    "release": "_api",
    "unload_ipython_extension": "_notebook",
    "usage": "_api",
}

__all__ = [
    "Broadcast",
    "Channel",
    "Gpu",
    "Holder",
    "Holders",
    "Line",
    "Message",
    "Part",
    "Process",
    "Release",
    "Usage",
    "holders",
    "mark",
    "no_leaks",
    "release",
    "usage",
]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'vramscope' has no attribute {name!r}")
    return getattr(import_module(f"vramscope.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
