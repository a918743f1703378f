"""Finds operators that mix a tensor's rows with no gradient, as `rewards - rewards.mean()` does.

Autograd's graph does not show them. One counts only if its result goes on into a tensor of floats, so a
figure that is just printed does not. What NumPy or Python computes from the rows cannot be seen, so each
tensor whose values they get is noted.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from . import collation, installed, memory, notes, operators, sizes

REDUCING = {"mean", "sum", "std", "var", "var_mean", "std_mean", "max", "min", "amax", "amin", "median"}
REORDERING = {"flip", "roll", "cumsum", "sort", "_softmax"}

Shape = tuple[int, ...]
# An operator's name, and its input's shape.
Mixing = tuple[str, Shape]

found: set[Mixing] = set()
# By the address of each storage that was computed from one. The weak reference keeps that address its own.
results: dict[int, tuple[set[Mixing], StorageWeakRef]] = {}
# Two runs may skip different steps, so after the first pass each line and operator counts only once.
lines: set[tuple[notes.Place | None, str]] = set()
is_first_pass = True
# The number of samples that a loader is collating.
collated = 0
# The shapes of what the host has read in this forward pass, and of those after which the graph went on.
read: set[Shape] = set()
read_for_graph: set[Shape] = set()


def start() -> None:
    for name in "numpy", "tolist":
        setattr(Tensor, name, noting_read(getattr(Tensor, name)))
    fetcher = torch.utils.data._utils.fetch._BaseDatasetFetcher
    initialise = fetcher.__init__

    def initialise_observed(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if self.auto_collation and self.collate_fn is not torch.utils.data.default_collate:
            self.collate_fn = functools.partial(collate_observed, self.collate_fn, itertools.count())

    fetcher.__init__ = initialise_observed


def noting_read(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def note_and_read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and tensor.dim():
            note_read(tuple(tensor.shape))
        return method(tensor, *args, **kwargs)

    return note_and_read


def note_read(shape: Shape) -> None:
    if not is_loading() and installed.own_line():
        read.add(shape)


def note_graph_goes_on() -> None:
    read_for_graph.update(read)


def end_pass() -> list[Shape]:
    """Returns the shapes of what the host read, and may have computed a part of the loss from."""
    global is_first_pass
    is_first_pass, shapes = False, list(read_for_graph)
    read.clear()
    read_for_graph.clear()
    return shapes


def collate_observed(collate: collation.Collate, calls: Iterator[int], samples: Any) -> Any:
    global collated
    if next(calls) == 0:
        collation.note(collate, samples)
    collated = len(samples) if hasattr(samples, "__len__") else 0
    operators.set_following(True)
    try:
        return collate(samples)
    finally:
        collated = 0
        operators.set_following(not torch._C._cuda_isInBadFork())


def is_loading() -> bool:
    return sizes.is_fetching or torch.utils.data.get_worker_info() is not None


def observe(operator: operators.Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    inputs = list(filter(operators.is_dense, operators.tensors_in(args)))
    origins = {it for tensor in inputs for it in results.get(memory.address_of(tensor), ((),))[0]}
    outputs = list(filter(operators.is_dense, operators.tensors_in([result])))
    if operator.name == "_local_scalar_dense":
        for _, shape in origins:
            note_read(shape)
    if any(output.numel() > 1 and memory.is_float(output) for output in outputs):
        for name, shape in origins - found:
            notes.write("audit", json.dumps({"mixing": [name, shape]}))
        found.update(origins)
        origins = set()
    if inputs and mixes_rows(operator, inputs[0], args, kwargs):
        origins |= worth_following(operator.name, inputs[0])
    elif operator.name == "randperm" and outputs:
        origins |= worth_following(operator.name, outputs[0])
    for output in outputs if origins else ():
        results[memory.address_of(output)] = origins, StorageWeakRef(output.untyped_storage())


def worth_following(name: str, rows: Tensor) -> set[Mixing]:
    """A data set works on one sample at a time, whose rows are no samples."""
    if is_loading() and not (collated and rows.shape[:1] == (collated,)):
        return set()
    line = installed.own_line(), name
    is_new = is_first_pass or line not in lines
    lines.add(line)
    return {(name, tuple(rows.shape))} if is_new else set()


def mixes_rows(operator: operators.Operator, rows: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    if (
        operator.name not in REDUCING | REORDERING
        or (rows.requires_grad and torch.is_grad_enabled())
        or not memory.is_float(rows)
    ):
        return False
    given = dict(zip((it.name for it in operator.schema.arguments), args, strict=False)) | kwargs
    dimensions = given.get("dim", given.get("dims"))
    if dimensions is None or dimensions == []:
        return operator.name != "sort" or rows.dim() == 1
    return bool({0, -rows.dim()} & set([dimensions] if isinstance(dimensions, int) else dimensions))
