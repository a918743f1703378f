"""The job's counters, and what they are compared with or look up: where a loop must stop for them."""

from __future__ import annotations

import collections
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

from . import bounds, conditions, draws, notes, rank_tests, sizes
from .conditions import ASSIGNS, CALLS, Site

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
DIVISION = "FloorDiv"
# The most items that a list gets for one skip.
MOST_REPEATS = 100_000

# A `+=` or an `append`, and the identity of the object that it changes.
Counter = tuple[Site, int]

# The loops that are running on a GPU, outermost first.
watchers: list[Watcher] = []
# What each counter would have gained in the iterations that were skipped.
owed: dict[Counter, int] = {}
# The outcomes that each comparison of numbers in compiled code has had.
compiled_outcomes: dict[Site, set[bool]] = {}
# How many more times each of these comparisons or quotients gives what it will give at its next change.
hastened: collections.Counter[Site] = collections.Counter()


def count(site: Site, amount: Any, current: Any, owner: Any) -> Any:
    """Stands for the right side of `+=`."""
    if conditions.is_compiling() or not watchers or sizes.is_fetching:
        return amount
    if type(current) is list:
        return collect((*site, False), current, amount)
    if type(amount) is not int or type(current) not in NUMBERS:
        return amount
    return amount + catch_up((site, id(owner)), amount, current, watchers)


def catch_up(counter: Counter, amount: int, current: float, loops: list[Watcher]) -> int:
    """Returns what the counter would have gained in the iterations that were skipped."""
    for watcher in loops:
        watcher.starts.setdefault(counter, current)
        watcher.gains[counter] = watcher.gains.get(counter, 0) + amount
    return owed.pop(counter, 0)


def collect(site: Site, items: Any, added: Any) -> Any:
    """Stands for the argument of `append`, or of `extend`.

    The list's length may decide a branch or a size, so it gets the item again for each skipped iteration.
    """
    if conditions.is_compiling() or not watchers or sizes.is_fetching:
        return added
    dimensions = added.ndim if hasattr(type(added), "ndim") else None
    is_list = type(items) in (list, collections.deque)
    for watcher in watchers:
        watcher.collects |= (dimensions or 0) > 1
        if is_list and len(items) < watcher.lengths.get(site, 0):
            watcher.emptied.add(site)
        watcher.lengths[site] = len(items) if is_list else 0
    is_one_item = site[3]
    # A job may read each of its losses from the GPU at the end, and they take no room to speak of.
    is_loss = dimensions == 0 and getattr(added, "is_cuda", False)
    if is_list and not is_loss and (is_one_item or dimensions or type(added) in (list, tuple)):
        filling = [watcher for watcher in watchers if site not in watcher.emptied]
        missed = min(catch_up((site, id(items)), 1, len(items), filling), MOST_REPEATS)
        if missed:
            items.extend(([added] if is_one_item else list(added)) * missed)
    return added


def compare(site: Site, left: Any, *rest: Any) -> Any:
    """Stands for `left < right`, or for `left % period == right`."""
    if type(left) in NUMBERS:
        if not conditions.is_compiling():
            see_comparison(site, left, *rest)
            if hastened and is_hastened(site):
                return not relate(site, left, *rest)
        elif site[4] and type(rest[0]) is type(rest[-1]) is int:
            compare_in_compiled_code(site, left, rest[0] if len(rest) == 2 else 0, rest[-1])
    return relate(site, left, *rest)


def divide(site: Site, left: Any, right: Any) -> Any:
    """Stands for `left // right`, which may number the stages of a schedule."""
    if not conditions.is_compiling() and type(left) is type(right) is int and right > 0:
        for watcher in watchers:
            watcher.see(site, left, right, 0)
        if hastened and is_hastened(site):
            return left // right + 1
    return left // right


def is_hastened(site: Site) -> bool:
    hastened[site] -= 1
    return hastened[site] >= 0


def relate(site: Site, left: Any, *rest: Any) -> Any:
    return RELATIONS[site[3]](left % rest[0] if len(rest) == 2 else left, rest[-1])


def see_comparison(site: Site, left: float, *rest: Any) -> None:
    for watcher in watchers:
        watcher.see(site, left, *rest)
    if compiled_outcomes and site in compiled_outcomes:
        compiled_outcomes[site].add(bool(relate(site, left, *rest)))
    if rank_tests.IS_WATCHING and all(type(part) in (int, list, tuple, set, range) for part in rest):
        rank_tests.compare(site, left, lambda rank: relate(site, rank, *rest))


def while_compiling(callback: Callable[[Any], None]) -> None:
    """Dynamo's `comptime` replaces this. It calls back as it traces, and adds nothing to the graph."""


def compare_in_compiled_code(site: Site, left: float, period: int, right: int) -> None:
    """Dynamo traces again when a number first changes, which shows how it moves, and at each new branch."""
    while_compiling(see_traced_comparison)


def see_traced_comparison(frame: Any) -> None:
    site, left, period, right = (
        it.as_python_constant() if it.is_python_constant() else it.as_fake().node.hint
        for it in map(frame.get_local, ("site", "left", "period", "right"))
    )
    if None not in (left, period, right):
        compiled_outcomes.setdefault(site, set())
        see_comparison(site, left, *([period, right] if period else [right]))


def look_up(site: Site, items: Any, index: Any) -> Any:
    """Stands for the index of `items[index]`, or the start of a slice."""
    if conditions.is_compiling() or sizes.is_fetching or not is_whole_number(index):
        return index
    if rank_tests.IS_WATCHING:
        rank_tests.look_up(site, items, index)
    if not watchers:
        return index
    watchers[-1].see_lookup(site, items, int(index))
    is_of_one_item = site[3]
    drawn = draws.look_up(site, items, int(index)) if is_of_one_item else index
    return index if drawn == index else drawn


def is_whole_number(index: Any) -> bool:
    if isinstance(index, numbers.Integral):
        return not isinstance(index, bool)
    return type(index).__name__ == "Tensor" and index.is_cpu and index.ndim == 0 and "int" in str(index.dtype)


class Trend:
    """How one number moves with a loop's iterations."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        self.period: int | None = None
        self.targets: list[float] = []
        self.round = -1
        self.samples = 0
        self.is_linear = True
        # It did not move on when iterations were skipped, as a counter that is not kept with `+=` does not.
        self.lags = False
        # It lags, and was counting towards a target.
        self.missed_target = False

    def add(self, iteration: int, value: float, follows_skip: bool) -> None:
        if len(self.points) == 2:
            expected = self.points[1][1] + self.slope() * (iteration - self.points[1][0])
            was_counting = self.is_predictable() and self.samples > 2 and float(value).is_integer()
            self.is_linear = math.isclose(value, expected, rel_tol=1e-9, abs_tol=1e-9)
            if follows_skip and not self.is_linear and self.slope() != 0:
                self.lags = True
                self.missed_target |= was_counting and self.has_target_ahead()
        self.points = [*self.points[-1:], (iteration, value)]
        self.samples += 1

    def slope(self) -> float:
        if len(self.points) < 2:
            return 0
        (first, low), (last, high) = self.points
        return (high - low) / (last - first)

    def is_predictable(self) -> bool:
        return self.is_linear and not self.lags and self.slope() != 0

    def has_target_ahead(self) -> bool:
        return bool(self.period) or any(crossing > self.points[-1][0] for crossing in self.crossings())

    def crossings(self) -> list[float]:
        """The iterations at which it meets its targets."""
        iteration, value = self.points[-1]
        return [iteration + (target - value) / self.slope() for target in self.targets]

    def hits_around(self, iteration: float) -> tuple[float, float]:
        """For a periodic test: its last hit up to an iteration, and the next."""
        spacing = abs(self.period / self.slope())
        last = iteration - (iteration - self.crossings()[0]) % spacing
        return last, last + spacing

    def stage_starts(self, end: float) -> list[float]:
        """For a quotient: the iterations at which it changes, if those are few."""
        if not self.is_predictable():
            return []
        last, first = self.hits_around(0)
        count = (end - first) / (first - last)
        return (
            [first + at * (first - last) for at in range(math.ceil(count))]
            if count <= MOST_MILESTONES
            else []
        )


class Watcher:
    """What one run of a loop has seen of counters, comparisons and lookups."""

    def __init__(self) -> None:
        self.iteration = 0
        self.round = 0
        # The round that follows the last skip. Counters catch up during it, so its values mean nothing.
        self.landing = -1
        self.trends: dict[Site, Trend] = {}
        # Their targets are the positions of the largest items. None until the items have been measured.
        self.lookups: dict[Site, tuple[Trend, sizes.Largest | None]] = {}
        # Of each counter in this round: its first value, and what it has gained.
        self.starts: dict[Counter, float] = {}
        self.gains: dict[Counter, int] = {}
        self.exits = conditions.Exits()
        self.draws = draws.Draws()
        # It gathers arrays, such as embeddings, whose number may decide the size of what follows.
        self.collects = False
        # Of the lists that it adds to: the last length, and those that have been shorter than before.
        self.lengths: dict[Site, int] = {}
        self.emptied: set[Site] = set()

    def is_due(self, trend: Trend) -> bool:
        return self.round not in (trend.round, self.landing) and not sizes.is_fetching

    def sample(self, trend: Trend, value: float) -> None:
        trend.add(self.iteration, value, trend.round < self.landing)
        trend.round = self.round

    def see(self, site: Site, left: float, *rest: Any) -> None:
        trend = self.trends.get(site) or self.trends.setdefault(site, Trend())
        if not self.is_due(trend) or not math.isfinite(left):
            return
        right = rest[-1]
        if len(rest) == 2 and type(rest[0]) is int and type(right) is int:
            trend.period, trend.targets = rest[0], [right]
        elif len(rest) == 1 and type(right) in NUMBERS and math.isfinite(right):
            left, trend.targets = left - right, [0]
        elif type(right) in (list, tuple, set, dict, range) and len(right) <= MOST_MILESTONES:
            trend.targets = [target for target in right if type(target) is int]
        if trend.targets:
            self.sample(trend, left)

    def see_lookup(self, site: Site, items: Any, index: int) -> None:
        trend, largest = self.lookups.get(site) or self.lookups.setdefault(site, (Trend(), None))
        if not self.is_due(trend):
            return
        self.sample(trend, index)
        if largest is None and trend.samples > 2 and trend.is_predictable():
            largest = sizes.largest_from(items, index, round(trend.slope()))
            trend.targets, self.lookups[site] = largest.positions, (trend, largest)

    def looks_up_varying_items(self) -> bool:
        return any(it and it.sizes_differ and trend.is_predictable() for trend, it in self.lookups.values())

    def has_new_comparison(self) -> bool:
        """One that the last round made for the first time needs another, to show how its numbers move."""
        return any(trend.samples == 1 and trend.round == self.round - 1 for trend in self.trends.values())

    def thresholds(self) -> list[tuple[float, Site]]:
        trends = ((site, it) for site, it in self.trends.items() if it.is_predictable() and not it.period)
        return [(iteration, site) for site, trend in trends for iteration in trend.crossings()]

    def largest_items(self) -> list[tuple[float, Site]]:
        trends = ((site, trend) for site, (trend, _) in self.lookups.items() if trend.is_predictable())
        return [(math.floor(iteration), site) for site, trend in trends for iteration in trend.crossings()]

    def stops(self, end: float, changes: list[int]) -> list[tuple[float, Site]]:
        """The iterations at which a condition may change. `changes` are those at which something did."""
        stops = self.thresholds()
        limits = [iteration for iteration, _ in stops if 0 < iteration < end]
        for site, trend in self.trends.items():
            if site[3] == DIVISION:
                stops += [(start, site) for start in trend.stage_starts(end)]
            elif trend.is_predictable() and trend.period:
                stops += [(trend.hits_around(start)[1], site) for start in (0, *limits, *changes)]
                stops += [
                    (trend.hits_around(last)[0], site) for last in (*limits, end - 1) if last < math.inf
                ]
        return stops

    def doubt_unpredictable(self) -> None:
        """Libraries compare many numbers that decide no stage, so only their counters are doubted."""
        why = "steps were skipped, and it is not known at which of them this condition changes"
        for site, trend in self.trends.items():
            is_users = site[0] in conditions.users_files
            if trend.missed_target or (is_users and (trend.lags or not trend.is_linear)):
                remedy = "To settle it, make the job take each branch early"
                conditions.doubt((site[0], site[4]), CALLS, bounds.FORCE, f"{why}. {remedy}")

    def doubt_compiled_counters(self, period: int) -> None:
        """A counter that compiled code keeps itself does not move on when iterations are skipped."""
        why = "compiled code counts steps for this condition. To settle it, make it change in the first steps"
        for iteration, site in self.stops(self.iteration, []):
            counts_steps = abs(self.trends[site].slope()) in (1, 1 / period)
            if (
                len(compiled_outcomes.get(site, ())) == 1
                and counts_steps
                and 0 < iteration < self.iteration - 1
            ):
                notes.write("unreached", site[0], site[4], why)

    def doubt_what_is_ahead(self, end: float, is_changing: bool) -> None:
        """For a loop that a made-up value or a clock has ended.

        `is_changing` says that its steps did not yet repeat.
        """
        place, staying = self.exits.taken
        remedy = "To settle it, turn early stopping off"
        why = f"a made-up value may have ended the loop before this condition changed. {remedy}"
        ahead = [site for iteration, site in self.stops(end, []) if self.iteration < iteration < end]
        doubts = [conditions.doubt((site[0], site[4]), ASSIGNS, bounds.AWAIT, why) for site in ahead]
        if is_changing:
            notes.write(
                "unreached", *place, f"a made-up value ended this loop before its steps repeated. {remedy}"
            )
        if is_changing or any(doubts):
            bounds.note_branch(place, bounds.STAY, staying)
