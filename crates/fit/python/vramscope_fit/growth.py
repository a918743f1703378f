"""How fast a loop's memory grows."""

from __future__ import annotations

import collections
import dataclasses
import statistics
import sys
from typing import Any

# A block counts as kept once this many rounds have ended with it.
KEPT_ROUNDS = 3
SMALLEST_BLOCK = 512


@dataclasses.dataclass
class Rate:
    """Memory rises by `size` bytes every `spacing` iterations, and last did so at iteration `last`."""

    size: int = 0
    spacing: int = 1
    last: int = 0

    def rises_until(self, iteration: float) -> int:
        return int(iteration - self.last) // self.spacing if self.size else 0

    def until(self, iteration: float) -> int:
        return self.size * self.rises_until(iteration)


class Growth:
    def __init__(self) -> None:
        # The last rises of what is held between rounds: the iteration, the bytes, and the bytes that the
        # process's skipped iterations would have kept.
        self.rises: collections.deque[tuple[int, int, int]] = collections.deque(maxlen=3)
        self.most_blocks = 0
        # How many rounds have ended with more bytes or blocks than any before.
        self.records = 0
        # While each round ends with more blocks than any before: how many of each size the last ones ended
        # with, and the bytes that each has kept.
        self.sizes: collections.deque[collections.Counter[int]] = collections.deque(maxlen=KEPT_ROUNDS + 1)
        self.kept: list[int] = []

    def end_round(self, iteration: int, allocator: dict[str, Any], skipped: int, lists_blocks: bool) -> None:
        held, blocks = (allocator[name]["all"]["current"] for name in ("allocated_bytes", "allocation"))
        holds_more, has_more_blocks = not self.rises or held > self.rises[-1][1], blocks > self.most_blocks
        self.records += holds_more or has_more_blocks
        self.most_blocks = max(blocks, self.most_blocks)
        if holds_more:
            self.rises.append((iteration, held, skipped))
        if not (has_more_blocks and lists_blocks):
            self.sizes.clear()
            self.kept.clear()
            return
        self.sizes.append(live_sizes())
        if len(self.sizes) > KEPT_ROUNDS:
            first, kept, *later = self.sizes
            for sizes in later:
                kept = kept & sizes
            self.kept.append(sum(size * count for size, count in (kept - first).items()))

    def is_being_measured(self) -> bool:
        return len(self.sizes) > 1 and len(self.kept) < 2

    def rate(self, iteration: int, period: int) -> Rate:
        """Where batches vary, so do the bytes that are held, and only the blocks show a slow leak.

        Otherwise three rises at even distances make a leak, until the next is overdue.
        """
        if len(self.kept) >= 2:
            return Rate(statistics.median_low(self.kept), period, iteration)
        if len(self.rises) < 3:
            return Rate()
        (first, *_), (second, *held), (third, *now) = self.rises
        is_steady = third - second in (second - first, period)
        is_current = iteration - third < third - second
        return Rate(sum(now) - sum(held), third - second, third) if is_steady and is_current else Rate()

    def skip(self, rate: Rate, landing: int) -> int:
        """Returns the bytes that the skipped iterations would have kept."""
        shift, growth = rate.rises_until(landing) * rate.spacing, rate.until(landing)
        self.rises.extend([(at + shift, held, skipped + growth) for at, held, skipped in self.rises])
        return growth


def live_sizes() -> collections.Counter[int]:
    blocks = (block for segment in sys.modules["torch"].cuda.memory_snapshot() for block in segment["blocks"])
    sizes = (block["requested_size"] for block in blocks if block["state"] == "active_allocated")
    return collections.Counter(size + -size % SMALLEST_BLOCK for size in sizes)
