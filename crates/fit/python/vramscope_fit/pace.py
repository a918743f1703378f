"""Decides how many of a loop's iterations can be skipped. Only counts decide it, and never a clock.

A round is the iterations from one optimizer step to the next, or one iteration of a loop that does not train.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import os
import sys
import threading

from . import conditions, counters, draws, flows, installed, loaders, notes
from .conditions import Site
from .growth import Growth, Rate
from .lockstep import Lockstep

SKIP_VARIABLE = "VRAMSCOPE_FIT_SKIP"
# Rounds repeat once this many have allocated no more than an earlier one.
QUIET_ROUNDS = 3
# A difference of less than this share is none.
NOISE = 0.01
# Loops of no more rounds than this run whole. One that neither trains nor loads data may be over layers.
SHORT, SHORT_WITHOUT_DATA = 12, 200
# Rounds whose sizes vary for no known reason are watched for this long.
VARYING_ROUNDS = 64
# The largest batch and draws are given to this many rounds on end: a stop's own, and those around it.
LARGEST_ROUNDS = 3
# Memory that grows is watched until it has risen this often, so that its cause can be found. A loop that ends
# within the larger number of rounds runs whole.
RISES, SHORT_AND_GROWING = 30, 280
# Growth is ignored if it comes to less than this share of the card by the loop's end.
SLIGHT_GROWTH = 0.005
# How many iterations a loop of unknown length is taken to have, to judge whether its growth is slight.
LONG = 1_000_000


@dataclasses.dataclass
class Work:
    """What the process has done so far."""

    operators: int = 0
    backward_operators: int = 0
    optimizers: int = 0
    steps: int = 0
    skips: int = 0
    # The bytes that skipped iterations would have kept.
    growth: int = 0


work = Work()
# The loops of which an iteration has been traced for the installed functions that it calls.
traced: set[Site] = set()


class Pace(counters.Watcher):
    """One run of a loop. `advance` is called between its iterations."""

    def __init__(self, site: Site, is_endless: bool = False) -> None:
        super().__init__()
        self.site = site
        self.is_endless = is_endless
        self.at_start = self.at_round = self.at_iteration = dataclasses.replace(work)
        self.fetches = loaders.fetches
        self.loaders: list[loaders.Reader] = []
        self.round_began, self.period = 0, 1
        # What the counters that go on from round to round gained in the last one, and where they all began
        # it.
        self.last_gains: dict[counters.Counter, int] = {}
        self.last_starts: dict[counters.Counter, float] = {}
        # The bytes allocated in all, and in each of the last rounds; the most in a round, and at one time.
        self.allocated: int | None = None
        self.traffic: collections.deque[int] = collections.deque(maxlen=QUIET_ROUNDS + 1)
        self.most_traffic = self.peak = 0
        self.quiet = 0
        self.growth = Growth()
        # Whether the largest batch and draws have been looked for, and how many rounds are yet to get them.
        self.has_sought_largest = False
        self.largest_rounds = 0
        # No round was larger than those with the largest draws, which were alike.
        self.draws_explain_sizes = False
        self.rounds_left = 0
        self.is_bound_for_stop = False
        # No loop inside the last round has skipped.
        self.is_whole = False
        self.lockstep: Lockstep | None = None
        self.watch()

    def watch(self) -> None:
        """Loops that come before any use of the GPU, as in preparing data, should not pay for this."""
        if work.operators and self not in counters.watchers:
            counters.watchers.append(self)
            conditions.exits.append(self.exits)
            draws.loops.append(self.draws)

    def advance(self, remaining: int | None, explains_sizes: bool = False) -> float:
        """Returns how many iterations to skip, which is infinite if nothing is known to lie ahead."""
        self.iteration += 1
        self.exits.taken = None
        before = self.at_iteration
        if work.operators == before.operators:
            return 0
        self.at_iteration = dataclasses.replace(work)
        self.watch()
        is_accumulating = work.optimizers and work.backward_operators > before.backward_operators
        if is_accumulating and work.steps == before.steps:
            return 0
        trains = work.steps > self.at_round.steps
        self.end_round()
        # A loop over a loader, through `zip` or a generator, is as long as the loader.
        if remaining is None and self.loaders and self.loaders[0].given >= self.iteration:
            remaining = self.loaders[0].remaining()
        shortest = SHORT if trains or self.loaders else SHORT_WITHOUT_DATA
        if SKIP_VARIABLE not in os.environ:
            return 0
        if remaining is not None and self.iteration + remaining <= shortest * self.period:
            if trains and remaining and self.site not in traced and flows.made_up.is_passed_on():
                self.trace()
            return 0
        if self.site not in traced and (remaining is not None or trains or self.round >= SHORT):
            self.trace()
        if self.round <= QUIET_ROUNDS or (remaining is None and self.round < shortest and not trains):
            return 0
        if self.collects and not trains:
            return 0
        self.lockstep = self.lockstep or Lockstep(self.site)
        explains_sizes = explains_sizes or bool(self.loaders) or self.looks_up_varying_items()
        return self.lockstep.least(self.propose(remaining, explains_sizes or self.draws_explain_sizes))

    def trace(self) -> None:
        traced.add(self.site)
        installed.start_tracing(self)

    def end_round(self) -> None:
        statistics = sys.modules["torch"].cuda.memory_stats_as_nested_dict()
        tensors = statistics["allocated_bytes"]["all"] if statistics else collections.Counter()
        # What a round allocates says nothing if a loop inside it has skipped.
        self.is_whole = self.allocated is not None and work.skips == self.at_round.skips
        # Requests do not depend on which cached block served them. Only the native allocator counts them.
        requested = statistics and statistics["requested_bytes"]["all"]["allocated"]
        allocated = requested or tensors["allocated"]
        traffic = allocated - self.allocated if self.is_whole else 0
        is_new = traffic > self.most_traffic * (1 + NOISE) or tensors["peak"] > self.peak * (1 + NOISE)
        if is_new:
            self.most_traffic, self.peak = max(traffic, self.most_traffic), tensors["peak"]
        installed.stop_tracing(self)
        # Counters that were not watched until now need some rounds to show how they move.
        self.quiet = 0 if installed.rewrite_called() or is_new else self.quiet + 1
        self.allocated = allocated
        self.traffic.append(traffic)
        if statistics:
            self.growth.end_round(self.iteration, statistics, work.growth, self.is_whole and bool(requested))
        self.loaders, self.fetches = loaders.read_since(self.fetches), loaders.fetches
        self.period, self.round_began = self.iteration - self.round_began, self.iteration
        # A counter that begins each round at the same value belongs to that round alone.
        moved = (it for it, start in self.starts.items() if self.last_starts.get(it, start) != start)
        self.last_gains = {counter: self.gains[counter] for counter in moved}
        self.last_starts, self.starts, self.gains = self.starts, {}, {}
        self.at_round = self.at_iteration
        self.round += 1
        if self.largest_rounds:
            self.largest_rounds -= 1
            self.queue_largest()
            if not self.largest_rounds and self.drawing_sites():
                least = min(self.traffic[-1], self.traffic[-2])
                self.draws_explain_sizes |= least * (1 + NOISE) >= self.most_traffic

    def rate(self) -> Rate:
        return self.growth.rate(self.iteration, self.period)

    def is_growth_slight(self, end: float) -> bool:
        return self.rate().until(self.horizon(end)) <= int(os.environ[SKIP_VARIABLE]) * SLIGHT_GROWTH

    def horizon(self, end: float) -> float:
        return end if end < math.inf else self.iteration + LONG

    def drawing_sites(self) -> set[Site]:
        """A lookup whose index only counts on has its largest item among the stops."""
        return self.draws.sites - {
            site for site, (trend, _) in self.lookups.items() if trend.is_predictable()
        }

    def seek_largest(self, end: float) -> bool:
        """Returns whether the next rounds get a larger batch or draw. An inner loop sees to its own."""
        if self.has_sought_largest:
            return False
        self.has_sought_largest = True
        self.rounds_left = int(min(end - self.iteration, LONG)) // self.period + 1
        has_larger_batch = [reader.has_larger_batch(self.site) for reader in self.loaders]
        if not any(has_larger_batch) and not (self.is_whole and self.drawing_sites()):
            return False
        self.largest_rounds = LARGEST_ROUNDS
        self.queue_largest()
        return True

    def queue_largest(self) -> None:
        for reader in self.loaders:
            reader.is_largest_due = self.largest_rounds > 0
        self.draws.begin_round(self.drawing_sites() if self.largest_rounds else (), self.rounds_left)

    def propose(self, remaining: int | None, explains_sizes: bool) -> float:
        end = math.inf if remaining is None else self.iteration + remaining
        # A rise may come again with a periodic condition, so its next hit runs, until the rate is known.
        is_rate_known = self.rate().size and (self.growth.records >= RISES or self.is_growth_slight(end))
        changes = [] if is_rate_known else [iteration for iteration, *_ in self.growth.rises][-1:]
        # A stop's own round runs, and so do the rounds before and after it.
        stops = self.stops(end, changes) + self.largest_items()
        stops = [it for it in stops if self.iteration - self.period <= it[0] < end]
        stop, site = min(stops, key=lambda it: it[0], default=(end - 1, None))
        count = max(stop - self.iteration - self.period, 0)
        if count < math.inf:
            count = int(count) // self.period * self.period
        if not self.may_skip_growth(end, stop if site else math.inf):
            return 0
        if not count or (self.quiet < QUIET_ROUNDS and not self.growth_is_the_only_change()):
            return 0
        if self.steps_lengthen(min(end, LONG)) or self.has_new_comparison():
            return 0
        # A stop's own rounds always run, so only those before the first skip must be waited for.
        is_seeking = self.largest_rounds and self.landing < 0
        if is_seeking or self.growth.is_being_measured() or self.seek_largest(end):
            return 0
        if not explains_sizes and self.sizes_vary():
            if self.round < VARYING_ROUNDS or end - self.iteration <= SHORT_WITHOUT_DATA * self.period:
                return 0
            why = "the sizes in this loop vary from step to step, so a step that was skipped may be larger"
            notes.write("unreached", *self.site[:2], f"{why}. To settle it, give every step the largest size")
        self.is_bound_for_stop = site is not None
        notes.write("goal", f"{os.path.basename(site[0])}:{site[1]}" if site else "the job's end")
        return count

    def growth_is_the_only_change(self) -> bool:
        is_even = max(self.traffic) <= min(self.traffic) * (1 + NOISE)
        return self.round >= RISES and self.rate().size > 0 and is_even

    def steps_lengthen(self, length: float) -> bool:
        """Whether each round is larger than the last, as when a sequence gains a token."""
        rise = min(new - old for old, new in itertools.pairwise(self.traffic))
        return rise * length / self.period > int(os.environ[SKIP_VARIABLE]) * SLIGHT_GROWTH

    def sizes_vary(self) -> bool:
        sizes = sorted(self.traffic)
        return sum(high > low * (1 + NOISE) for low, high in itertools.pairwise(sizes)) >= 2

    def may_skip_growth(self, end: float, stop: float) -> bool:
        """Waits for the job to be stopped if its growth fills the card."""
        if end == math.inf:
            end = max((at for at, _ in self.thresholds() if at > self.iteration - self.period), default=end)
        if self.is_growth_slight(end):
            return True
        rate = self.rate()
        if self.growth.records < RISES:
            return stop <= rate.last + rate.spacing
        if end - self.iteration <= SHORT_AND_GROWING * self.period or (
            end == math.inf and not self.is_endless
        ):
            return False
        # What has grown may be let go at the next stop.
        growth = work.growth - self.at_start.growth + rate.until(min(stop, self.horizon(end)))
        if self.peak + growth > int(os.environ[SKIP_VARIABLE]):
            notes.write("growth", *self.site[:2], growth)
            notes.write("fills")
            # Steps that ran until `fit` ends the job would make a periodic leak seem to have stopped.
            threading.Event().wait()
        return True

    def skip(self, count: int) -> None:
        """Accounts for iterations that did not run."""
        if not count:
            return
        growth = self.growth.skip(self.rate(), self.iteration + count)
        self.iteration += count
        self.round_began, self.landing = self.iteration, self.round
        for counter, gain in self.last_gains.items():
            gained = gain * count // self.period
            counters.owed[counter] = counters.owed.get(counter, 0) + gained
            for outer in counters.watchers[: counters.watchers.index(self)]:
                outer.gains[counter] = outer.gains.get(counter, 0) + gained
        work.skips += 1
        notes.write("skip")
        if growth:
            work.growth += growth
            notes.write("growth", *self.site[:2], work.growth - self.at_start.growth)
        # The stage that begins at a stop may take most with the largest batch.
        if self.is_bound_for_stop and (self.loaders or self.draws_explain_sizes):
            self.largest_rounds = LARGEST_ROUNDS
            self.queue_largest()
        self.at_round = self.at_iteration = dataclasses.replace(work)

    def close(self, remaining: int | None) -> None:
        """`remaining` is how many iterations the loop had left, if that is known."""
        if self not in counters.watchers:
            return
        del conditions.exits[counters.watchers.index(self)]
        draws.loops.remove(self.draws)
        counters.watchers.remove(self)
        installed.stop_tracing(self)
        if self.landing >= 0:
            self.doubt_unpredictable()
            self.doubt_compiled_counters(self.period)
        if self.exits.taken and remaining != 0:
            if self.round > 2:
                is_changing = self.traffic[-1] > self.traffic[-2] * (1 + NOISE)
            else:
                # So few rounds show neither how counters move nor whether sizes do.
                is_changing = work.backward_operators > self.at_start.backward_operators
            self.doubt_what_is_ahead(
                math.inf if remaining is None else self.iteration + remaining, is_changing
            )
