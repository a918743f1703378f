"""The job's `if`s: which branches never ran, and whether a made-up value or a clock decided that."""

from __future__ import annotations

import dataclasses
from typing import Any

from . import bounds, flows, notes
from .notes import Place

# A file, a line, a column, and what rewriter.py knows of the code there.
Site = tuple[Any, ...]

# What a branch does at most: print or save; leave a loop or function; set a variable; call anything else.
HARMLESS, LEAVES, ASSIGNS, CALLS = range(4)
# The tests of a condition at which the second run takes its other branch. An optimizer has no state before
# its first step, so the first test is not enough.
FORCED_TESTS = 1, 3, 5

users_files: set[str] = set()
# The weights of each `if`'s branches that have not run, `else` first.
untaken: dict[Place, list[int]] = {}
# The `if`s that were reported, and the weight from which a branch of theirs matters.
doubted: dict[Place, int] = {}
# For the `if`s whose tests are being evaluated: what has decided one of their operands.
deciders: dict[Place, str] = {}


@dataclasses.dataclass
class Exits:
    """The ways out of one loop that a made-up value or a clock decides."""

    has_any: bool = False
    # The loop only repeats itself, so the next such way out is taken.
    must_leave: bool = False
    # The `if` by which the loop was left, and the outcome with which it would have gone on.
    taken: tuple[Place, bool] | None = None


# Of the loops that are running on a GPU, outermost first.
exits: list[Exits] = []


def is_compiling() -> bool:
    """PyTorch's own function replaces this. Compiled code must not depend on this module's state."""
    return False


def operand(site: Site, value: Any) -> Any:
    """Stands for each operand of an `if`'s `and`, `or` and `not`."""
    if is_compiling():
        return value
    file, line, _, condition, origins = site
    outcome = bool(value)
    # An object that is there is true whatever it holds.
    if not hasattr(type(value), "__bool__") and not hasattr(type(value), "__len__"):
        return outcome
    if (file, line) in notes.told or flows.made_up.reaches(origins):
        deciders[file, condition] = "a made-up value"
    elif exits and file in users_files and flows.clock.reaches(origins):
        deciders[file, condition] = "a clock"
    return outcome


def decide(site: Site, test: Any) -> Any:
    """Stands for the test of an `if` or a `while`."""
    if is_compiling():
        return test
    file, line, _, weights, ends_loop = site
    place, outcome = (file, line), bool(test)
    decider = deciders.pop(place, None)
    if decider and exits and any(ends_loop):
        outcome = leave_or_stay(exits[-1], place, outcome, ends_loop)
    if place in bounds.branches:
        outcome = steer(place, outcome, ends_loop)
    elif decider and bounds.IS_WORST_CASE and place not in untaken and not any(ends_loop):
        outcome = meet_in_second_run(place, outcome, weights)
    # Code that never runs, such as that which resumes from a checkpoint, carries no value.
    if (place, outcome) in flows.dormant:
        flows.connect(flows.dormant.pop((place, outcome)))
        notes.doubt_sizes()
    left = untaken.get(place) or untaken.setdefault(place, list(weights))
    left[outcome] = HARMLESS
    if place in doubted and max(left) < doubted[place]:
        del doubted[place]
        notes.write("reached", *place)
    if decider:
        why = f"{decider} decides this condition, and one of its branches never ran"
        doubt(place, CALLS, bounds.FORCE, f"{why}. To settle it, make the job take that branch once")
    return outcome


def leave_or_stay(loop: Exits, place: Place, outcome: bool, ends_loop: tuple[bool, bool]) -> bool:
    loop.has_any = True
    if loop.must_leave:
        return ends_loop[True]
    if ends_loop[outcome] and not ends_loop[not outcome]:
        loop.taken = place, not outcome
    return outcome


def meet_in_second_run(place: Place, outcome: bool, weights: tuple[int, int]) -> bool:
    """A branch that only the second run takes may have conditions of its own, and no third run follows."""
    if weights[not outcome] < CALLS:
        return outcome
    bounds.branches[place] = bounds.Branch(bounds.FORCE, not outcome, tests=1)
    return outcome if weights[outcome] == CALLS else not outcome


def steer(place: Place, outcome: bool, ends_loop: tuple[bool, bool]) -> bool:
    """Takes the branch that the first run did not."""
    branch = bounds.branches[place]
    branch.tests += 1
    loop = exits[-1] if exits else Exits()
    if branch.way == bounds.STAY and not loop.must_leave:
        is_steered = outcome != branch.outcome
    else:
        # A loop that is left at once would hide its other branches.
        is_too_early = branch.tests == 1 and ends_loop[branch.outcome]
        is_steered = branch.way == bounds.FORCE and branch.tests in FORCED_TESTS and not is_too_early
    if is_steered:
        outcome, loop.taken = branch.outcome, None
    if outcome == branch.outcome and (is_steered or branch.way != bounds.STAY):
        notes.write_once("reached", *place)
    return outcome


def doubt(place: Place, least_weight: int, way: str, why: str) -> bool:
    """Reports an `if` whose branch matters and has not run. `decide` takes that back if the branch runs."""
    left = untaken.get(place, [HARMLESS])
    matters = max(left) >= least_weight
    if matters and place not in doubted:
        doubted[place] = least_weight
        notes.write("unreached", *place, why)
        bounds.note_branch(place, way, left[True] >= least_weight)
    return matters
