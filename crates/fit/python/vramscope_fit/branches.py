"""The user's counters and conditions: where a loop must stop for them, and which branches never ran."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from . import notes

# A file, a line, a column, and what instrument.py knows of the code there.
Site = tuple[Any, ...]

# What a branch does at most: print or save; leave a loop or function; set a variable; call anything else.
HARMLESS, LEAVES, ASSIGNS, CALLS = range(4)
RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "In": lambda item, items: item in items,
    "NotIn": lambda item, items: item not in items,
}
NUMBERS = (int, float)
MOST_MILESTONES = 32

# The loops that are running on a GPU, outermost first.
watchers: list[Watcher] = []
# What each counter would have gained in the iterations that were skipped.
owed: dict[Site, int] = {}
# By file and line: the weights of each `if`'s branches that have not run, `else` first.
untaken: dict[tuple[str, int], list[int]] = {}
# The `if`s that were reported, and the weight from which a branch of theirs matters.
doubted: dict[tuple[str, int], int] = {}


def is_compiling() -> bool:
    """PyTorch's own function replaces this. Compiled code must not depend on this module's state."""
    return False


def count(site: Site, amount: Any) -> Any:
    """Stands for the right side of `+=`."""
    if is_compiling() or type(amount) is not int:
        return amount
    for watcher in watchers:
        watcher.gains[site] = watcher.gains.get(site, 0) + amount
    return amount + owed.pop(site, 0)


def collect(site: Site, item: Any) -> Any:
    """Stands for the argument of `append`."""
    if not is_compiling() and hasattr(type(item), "ndim") and item.ndim > 1:
        for watcher in watchers:
            watcher.collects = True
    return item


def compare(site: Site, left: Any, *rest: Any) -> Any:
    """Stands for `left < right`, or for `left % period == right`."""
    if not is_compiling() and type(left) in NUMBERS:
        for watcher in watchers:
            watcher.see(site, left, *rest)
    return RELATIONS[site[3]](left % rest[0] if len(rest) == 2 else left, rest[-1])


def decide(site: Site, test: Any) -> Any:
    """Stands for the test of an `if`."""
    if is_compiling():
        return test
    file, line, _, weights, is_measured = site
    place, outcome = (file, line), bool(test)
    left = untaken.setdefault(place, list(weights))
    left[outcome] = HARMLESS
    if place in doubted and max(left) < doubted[place]:
        del doubted[place]
        notes.write("reached", *place)
    if notes.told and (is_measured or place in notes.told):
        for watcher in watchers:
            watcher.has_guessed = True
        why = "a made-up value decides this condition, and one of its branches never ran"
        doubt(place, CALLS, f"{why}. To settle it, make the job take that branch once")
    return outcome


def doubt(place: tuple[str, int], least_weight: int, why: str) -> None:
    """Reports an `if` whose branch matters and has not run. `decide` takes that back if the branch runs."""
    if place not in doubted and max(untaken.get(place, [HARMLESS])) >= least_weight:
        doubted[place] = least_weight
        notes.write("unreached", *place, why)


class Trend:
    """How the left side of one comparison moves with a loop's iterations."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        self.period: int | None = None
        self.targets: list[float] = []
        self.round = -1
        self.is_linear = True
        # It did not move on when iterations were skipped, as a library's counter or a clock does not.
        self.lags = False

    def add(self, iteration: int, value: float, follows_skip: bool) -> None:
        if len(self.points) == 2:
            expected = self.points[1][1] + self.slope() * (iteration - self.points[1][0])
            self.is_linear = math.isclose(value, expected, rel_tol=1e-9, abs_tol=1e-9)
            self.lags |= follows_skip and not self.is_linear and self.slope() != 0
        self.points = [*self.points[-1:], (iteration, value)]

    def slope(self) -> float:
        if len(self.points) < 2:
            return 0
        (first, low), (last, high) = self.points
        return (high - low) / (last - first)

    def is_predictable(self) -> bool:
        return self.is_linear and not self.lags and self.slope() != 0

    def crossings(self) -> list[float]:
        """The iterations at which it meets what it is compared with."""
        iteration, value = self.points[-1]
        return [iteration + (target - value) / self.slope() for target in self.targets]

    def hits_around(self, iteration: float) -> tuple[float, float]:
        """For a periodic test: its last hit up to an iteration, and the next."""
        spacing = abs(self.period / self.slope())
        last = iteration - (iteration - self.crossings()[0]) % spacing
        return last, last + spacing


class Watcher:
    """What one run of a loop has seen of counters and comparisons."""

    def __init__(self) -> None:
        self.iteration = 0
        self.round = 0
        # The round that follows the last skip. Counters catch up during it, so its values mean nothing.
        self.landing = -1
        self.trends: dict[Site, Trend] = {}
        self.gains: dict[Site, int] = {}
        self.has_guessed = False
        # It gathers arrays, such as embeddings, whose number may decide the size of what follows.
        self.collects = False

    def see(self, site: Site, left: float, *rest: Any) -> None:
        trend = self.trends.get(site) or self.trends.setdefault(site, Trend())
        if trend.round == self.round or self.round == self.landing or not math.isfinite(left):
            return
        right = rest[-1]
        if len(rest) == 2 and type(rest[0]) is int and type(right) is int:
            trend.period, trend.targets = rest[0], [right]
        elif len(rest) == 1 and type(right) in NUMBERS and math.isfinite(right):
            left, trend.targets = left - right, [0]
        elif type(right) in (list, tuple, set, dict, range) and len(right) <= MOST_MILESTONES:
            trend.targets = [target for target in right if type(target) is int]
        if trend.targets:
            trend.add(self.iteration, left, trend.round < self.landing)
            trend.round = self.round

    def thresholds(self) -> list[tuple[float, Site]]:
        trends = ((site, it) for site, it in self.trends.items() if it.is_predictable() and not it.period)
        return [(iteration, site) for site, trend in trends for iteration in trend.crossings()]

    def stops(self, end: float, changes: list[int]) -> list[tuple[float, Site]]:
        """The iterations at which something new may happen. `changes` are those at which something did."""
        stops = self.thresholds()
        limits = [iteration for iteration, _ in stops if 0 < iteration < end]
        for site, trend in self.trends.items():
            if trend.is_predictable() and trend.period:
                stops += [(trend.hits_around(start)[1], site) for start in (0, *limits, *changes)]
                stops += [
                    (trend.hits_around(last)[0], site) for last in (*limits, end - 1) if last < math.inf
                ]
        return stops

    def doubt_unpredictable(self) -> None:
        why = "steps were skipped, and it is not known at which of them this condition changes"
        for site, trend in self.trends.items():
            if trend.lags or not trend.is_linear:
                doubt((site[0], site[4]), CALLS, f"{why}. To settle it, make the job take each branch early")

    def doubt_what_is_ahead(self, end: float) -> None:
        why = "a made-up value may have ended the loop before this condition changed"
        for iteration, site in self.stops(end, []):
            if self.iteration < iteration < end:
                doubt((site[0], site[4]), ASSIGNS, f"{why}. To settle it, turn early stopping off")
