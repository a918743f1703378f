"""The job's own random draws, any of which may pick a size or a sample that is larger than those seen.

Before a loop skips, it runs some rounds in which each draw is the largest that the skipped ones would give.
"""

from __future__ import annotations

import functools
import itertools
import numbers
import os
import random
import sys
from collections.abc import Callable, Collection
from typing import Any

from . import conditions, sizes
from .conditions import Site

PICKING = {"choice", "choices", "sample"}
NAMES = PICKING | {"randint", "randrange", "integers", "random", "rand", "uniform", "triangular"}
NAMES |= {"gauss", "normal", "normalvariate", "lognormal", "lognormvariate", "exponential", "expovariate"}
NAMES |= {"poisson", "geometric", "zipf", "pareto", "paretovariate", "gamma", "gammavariate"}
MOST_DRAWS = 100_000
# A shorter list may hold layers or settings, which go with their positions.
FEWEST_SAMPLES = 200

# Of the loops that are running on a GPU, outermost first.
loops: list[Draws] = []
# Of each lookup, until it has had another.
first_indices: dict[Site, int | None] = {}
# By the list's identity and length.
largest_positions: dict[tuple[int, int], int | None] = {}


class Draws:
    """Of one run of a loop."""

    def __init__(self) -> None:
        # Where it has drawn, or has looked up one of many samples whose sizes differ.
        self.sites: set[Site] = set()
        # The sites that are yet to give their largest in this round, and how many draws that stands for.
        self.due: set[Site] = set()
        self.count = 0
        self.largest: dict[Site, Any] = {}
        # The indices that were replaced in this round, by the list's length. Labels must follow their sample.
        self.replaced: dict[tuple[int, int], int] = {}

    def begin_round(self, largest_at: Collection[Site], count: int) -> None:
        self.due, self.count, self.replaced = set(largest_at), min(count, MOST_DRAWS), {}

    def draw_largest(self, site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if function.__name__ in PICKING and args and type(args[0]) in (list, tuple):
            largest = max(args[0], key=magnitude)
            if function.__name__ == "choice" and len(args) == 1 and "size" not in kwargs:
                return largest
            if len(result):
                result[0] = largest
        elif isinstance(result, numbers.Real) or (getattr(result, "is_cpu", False) and result.numel() == 1):
            # A draw with other arguments has other bounds.
            if self.largest.get(site, (None,))[0] != repr(args):
                self.largest[site] = repr(args), max(function(*args, **kwargs) for _ in range(self.count))
            return self.largest[site][1]
        return result


def magnitude(item: Any) -> float:
    """A number may be a length, and a pair of numbers a picture's size."""
    parts = list(sizes.parts_of(item))
    return sum(parts) if all(type(part) in (int, float) for part in parts) else sizes.batch_size(item)


def claim(site: Site) -> Draws | None:
    """Notes a draw, and returns the loop for which it must be the largest."""
    for loop in loops:
        loop.sites.add(site)
        if site in loop.due:
            loop.due.remove(site)
            return loop
    return None


def draw(site: Site, function: Any) -> Any:
    """Stands for the function of a call such as `random.choice(...)`."""
    if conditions.is_compiling() or not loops or sizes.is_fetching:
        return function
    owner = getattr(function, "__self__", None)
    is_random = isinstance(owner, random.Random) or type(owner).__module__.startswith("numpy.random")
    is_of_one_number = site[3] and function in (sys.modules["torch"].randint, sys.modules["torch"].rand)
    loop = claim(site) if is_random or is_of_one_number else None
    return functools.partial(loop.draw_largest, site, function) if loop else function


def look_up(site: Site, items: Any, index: int) -> int:
    if type(items) not in (list, tuple) and not sizes.is_data_set(items):
        return index
    if first_indices.setdefault(site, index) != index:
        first_indices[site] = None
    if first_indices[site] is not None or len(items) < FEWEST_SAMPLES:
        return index
    for loop in loops:
        if (len(items), index) in loop.replaced:
            loop.due.discard(site)
            return loop.replaced[len(items), index]
    key = id(items), len(items)
    if key not in largest_positions:
        largest_positions[key] = position_of_largest(items)
    position = largest_positions[key]
    if position is None or not (loop := claim(site)):
        return index
    if type(items[0]) is not int:
        loop.replaced[len(items), index] = position
    return position


def position_of_largest(items: Any) -> int | None:
    if type(items) in (list, tuple) and type(items[0]) is int:
        # Numbers that only rise are offsets, and not lengths.
        is_numbers = all(type(item) is int for item in items)
        if not is_numbers or all(low < high for low, high in itertools.pairwise(items)):
            return None
        return items.index(max(items))
    found = sizes.sizes_on_host(items)
    return found.index(max(found)) if found and min(found) < max(found) else None


def seed() -> int:
    """A job that sets no seed gets its rank as one, so that it gets the same answer each time."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def seed_numpy(module: Any) -> None:
    module.seed(seed())
    # A generator that is given no seed takes one from here.
    module.bit_generator.randbits = random.Random(seed()).getrandbits
