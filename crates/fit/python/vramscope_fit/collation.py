"""Tests whether a `collate_fn` treats each sample by itself, whichever library it computes with.

It collates a batch twice, with the same random draws but for one sample. Only that sample's rows may differ.
"""

from __future__ import annotations

import contextlib
import copy
import json
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import notes, operators, sizes

# A function that draws at random may mix only some batches, or pair a sample with itself.
DRAWS = 8

Collate = Callable[[Any], Any]

tested: set[tuple[str, int]] = set()


def note(collate: Collate, samples: Any) -> None:
    worker = torch.utils.data.get_worker_info()
    name = getattr(collate, "__qualname__", type(collate).__qualname__)
    if type(samples) is not list or (worker and worker.id) or (name, len(samples)) in tested:
        return
    tested.add((name, len(samples)))
    try:
        with same_draws_afterwards():
            may_mix = len(samples) > 1 and changes_other_rows(collate, samples)
    except Exception:
        # The job's own function refuses the test's batch, in whatever way.
        may_mix = True
    fact = {"function": name, "samples": len(samples), "may_mix": may_mix}
    notes.write("audit", json.dumps({"collation": fact}))


def changes_other_rows(collate: Collate, samples: list[Any]) -> bool:
    # The smallest is replaced, so that the padding stays. It comes last, so that the others' draws do.
    samples = sorted(samples, key=sizes.batch_size, reverse=True)
    changed = [*samples[:-1], copy_of(samples[0])]
    for _ in range(DRAWS):
        state = random_state()
        with same_draws_afterwards():
            before = arrays_in(collate(copy_of(samples)))
        after = arrays_in(collate(copy_of(changed)))
        if any(differs_widely(old, new, len(samples)) for old, new in zip(before, after, strict=False)):
            return True
        if random_state() == state:
            break
    return False


def copy_of(samples: Any) -> Any:
    """A function may change its samples. A deep copy of a view would copy the whole data set behind it."""
    clones = {id(part): part.clone() for part in sizes.parts_of(samples) if isinstance(part, Tensor)}
    return copy.deepcopy(samples, clones)


def differs_widely(old: Tensor, new: Tensor, samples: int) -> bool:
    """The samples may lie along any dimension, in any order, and may each take several rows."""
    shares = {dim: size // samples for dim, size in enumerate(old.shape) if size % samples == 0}
    if old.shape != new.shape or not shares or not old.numel():
        return False
    both = (old.nan_to_num(), new.nan_to_num())
    return all(
        count_distinct(torch.cat(both, dim), dim) - count_distinct(both[1], dim) > share
        for dim, share in shares.items()
    )


def count_distinct(tensor: Tensor, dim: int) -> int:
    return int(tensor.unique(dim=dim).shape[dim])


def arrays_in(batch: Any) -> list[Tensor]:
    """Those on the host. A simulated GPU has no values to compare."""
    arrays = []
    for part in sizes.parts_of(batch):
        if getattr(getattr(part, "dtype", None), "kind", "") in tuple("biuf"):
            part = torch.tensor(part.copy())
        if isinstance(part, Tensor) and part.is_cpu and operators.is_dense(part):
            arrays.append(torch.view_as_real(part) if part.is_complex() else part)
    return arrays


def random_state() -> bytes:
    numpy = sys.modules.get("numpy")
    states = random.getstate(), torch.get_rng_state().tolist(), numpy and numpy.random.get_state()
    return pickle.dumps(states)


@contextlib.contextmanager
def same_draws_afterwards() -> Iterator[None]:
    of_python, of_torch, of_numpy = pickle.loads(random_state())
    try:
        yield
    finally:
        random.setstate(of_python)
        torch.set_rng_state(torch.tensor(of_torch, dtype=torch.uint8, device="cpu"))
        if of_numpy:
            sys.modules["numpy"].random.set_state(of_numpy)
