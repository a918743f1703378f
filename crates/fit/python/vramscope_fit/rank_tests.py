"""Finds the absent ranks that the job's code treats unlike those which run, as in `rank == world - 1`.

A number is taken for the rank if it is first 1 in rank 1, unless it is first other than 0 in rank 0.
crates/fit/src/ranks.rs puts the two together, and the job then starts again with the absent rank too.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from . import conditions, notes, ranks, sizes
from .conditions import Site

RUNNING = ranks.numbers_in(ranks.RUNNING_VARIABLE)
RANK = int(os.environ.get("RANK", -1)) if RUNNING else -1
WORLD = int(os.environ.get("WORLD_SIZE", 0)) if RUNNING else 0
IS_WATCHING = RANK in (0, 1)

seen: set[Site] = set()


def may_be_rank(site: Site, number: Any) -> bool:
    """It is true only in rank 1, and only the first time."""
    if site in seen or site[0] not in conditions.users_files:
        return False
    seen.add(site)
    if RANK == 0 and number != 0:
        notes.write("not-rank", *site[:3])
    return RANK == 1 and type(number) is int and number == 1


def compare(site: Site, number: Any, outcome_for: Callable[[int], Any]) -> None:
    if may_be_rank(site, number):
        known = {bool(outcome_for(rank)) for rank in RUNNING}
        report(site, next((rank for rank in range(WORLD) if bool(outcome_for(rank)) not in known), 0))


def look_up(site: Site, items: Any, index: int) -> None:
    """For `sizes[rank]`, and `samples[rank::world]`."""
    if may_be_rank(site, index) and (positions := sizes.largest_from(items, 0, 1).positions):
        report(site, positions[0] % WORLD)


def report(site: Site, rank: int) -> None:
    if rank not in RUNNING:
        notes.write("unlike-rank", *site[:3], rank)
