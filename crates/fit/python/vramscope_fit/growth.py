"""How fast a loop's memory grows."""

from __future__ import annotations

import collections
import statistics
import sys
from typing import Any

# A block counts as kept once this many rounds have ended with it.
KEPT_ROUNDS = 3
SMALLEST_BLOCK = 512


class Growth:
    """`skipped` is always the bytes that the process's skipped iterations would have kept."""

    def __init__(self) -> None:
        # The last rises of what is held between rounds: the iteration, the bytes, and `skipped`.
        self.rises: collections.deque[tuple[int, int, int]] = collections.deque(maxlen=3)
        # While each round ends with more blocks: how many of each size the last ones ended with, and the
        # bytes that each has kept.
        self.blocks: int | None = None
        self.sizes: collections.deque[collections.Counter[int]] = collections.deque(maxlen=KEPT_ROUNDS + 1)
        self.kept: list[int] = []

    def end_round(self, iteration: int, allocator: dict[str, Any], skipped: int, is_whole: bool) -> None:
        held = allocator["allocated_bytes"]["all"]["current"]
        if not self.rises or held > self.rises[-1][1]:
            self.rises.append((iteration, held, skipped))
        blocks, before = allocator["allocation"]["all"]["current"], self.blocks
        self.blocks = blocks
        if before is None or blocks <= before or not is_whole:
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

    def per_iteration(self, iteration: int, period: int) -> float:
        """Where batches vary, so do the bytes that are held, and only the blocks show a slow leak.

        Otherwise three rises at even distances make a leak, until the next is overdue.
        """
        if len(self.kept) >= 2:
            return statistics.median_low(self.kept) / period
        if len(self.rises) < 3:
            return 0
        (first, *_), (second, *held), (third, *now) = self.rises
        is_steady = third - second == second - first or third - second == period
        is_current = iteration - third <= third - second
        return (sum(now) - sum(held)) / (third - second) if is_steady and is_current else 0

    def skip(self, count: int, growth: int) -> None:
        self.rises.extend([(at + count, held, skipped + growth) for at, held, skipped in self.rises])


def live_sizes() -> collections.Counter[int]:
    blocks = (block for segment in sys.modules["torch"].cuda.memory_snapshot() for block in segment["blocks"])
    sizes = (block["requested_size"] for block in blocks if block["state"] == "active_allocated")
    return collections.Counter(size + -size % SMALLEST_BLOCK for size in sizes)
