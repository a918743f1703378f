"""Finds out whether a stream's own counters will enlarge its batches, long after its start."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

from . import counters, sizes
from .conditions import Site

# This many batches show how the counters move.
WATCHED_BATCHES = 4
# A comparison that is held at its later outcome could keep the stream from ever giving a sample.
MOST_HASTENED = 10_000


class Watcher(counters.Watcher):
    def is_due(self, trend: counters.Trend) -> bool:
        return self.round != trend.round

    def changes_after(self, batches: int) -> list[Site]:
        """The comparisons and quotients that first change after so many batches."""
        moving = ((site, trend) for site, trend in self.trends.items() if trend.is_predictable())
        return [
            site
            for site, trend in moving
            if (trend.hits_around(1)[1] if trend.period else max(trend.crossings())) >= batches
        ]


def copy_of(stream: Any) -> Any:
    """A stream that cannot be copied, as a generator cannot, is read on from where it is."""
    try:
        return copy.copy(stream)
    except Exception:
        return stream


def grows_after(stream: Any, loader: Any, batches: int) -> bool:
    """Makes each change that lies beyond so many batches happen now, and measures the batches that follow."""
    watcher = Watcher()
    loops, counters.watchers[:] = counters.watchers.copy(), [watcher]
    try:
        usual = 0
        for size in batch_sizes(stream, loader, WATCHED_BATCHES):
            usual = max(usual, size)
            watcher.iteration = watcher.round = watcher.round + 1
        later = watcher.changes_after(batches // max(loader.num_workers, 1))
        return any(size > usual for site in later for size in sizes_after_change(stream, loader, site))
    finally:
        counters.watchers[:] = loops
        counters.hastened.clear()


def sizes_after_change(stream: Any, loader: Any, site: Site) -> Iterator[int]:
    happens_once = site[3] in ("Eq", "NotEq", "In", "NotIn")
    for count, size in enumerate(batch_sizes(stream, loader, 3)):
        counters.hastened.clear()
        if not count:
            counters.hastened[site] = 1 if happens_once else MOST_HASTENED
        yield size
    counters.hastened.clear()


def batch_sizes(stream: Any, loader: Any, count: int) -> Iterator[int]:
    """A stream may need a worker of its own, and may end or fail at a change that comes too early."""
    with contextlib.suppress(Exception, SystemExit):
        fetcher = sys.modules["torch"].utils.data._utils.fetch._IterableDatasetFetcher(
            copy_of(stream), loader.batch_size is not None, loader.collate_fn, True
        )
        for _ in range(count):
            yield sizes.batch_size(fetcher.fetch([None] * (loader.batch_size or 1)))
