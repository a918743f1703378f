"""Records what the job trains on. crates/fit/src/audit.rs compares two runs by it.

It describes one optimizer step of each stage. The first step begins a stage, and so does a later one in which
the job's own code adds something new to the graph, or in which batch norm begins to update its statistics.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import itertools
import json
import os
import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import installed, memory, notes, operators, row_mixing

# These say how a loss is reduced, in `at::Reduction`.
MEAN, SUM = 1, 2
# These keep their input's shape, and mix its items along one dimension.
MIXING = ("Softmax", "LogSoftmax", "Cumsum", "Sort", "Roll", "Flip")
# These mix everything but the samples, which lie along their first dimension.
BY_SAMPLE = ("Convolution", "ScaledDotProduct")
PRODUCTS = ("Addmm", "Mm", "Convolution")
# One line may run any of these for one batch and not for another.
CHOSEN_BY_SHAPE = {"clone", "mm", "bmm", "addmm"}
FIRST_BATCHES = 8
USED_BY_EDITS = ("accelerate", "bitsandbytes", "liger_kernel", "peft")

with_buffers: weakref.WeakSet[Any] = weakref.WeakSet()
buffers_assigned = 0
samplers: weakref.WeakSet[Any] = weakref.WeakSet()
# The shapes of a part and of the whole, for what was joined since the latest backward pass.
joined: set[tuple[torch.Size, torch.Size]] = set()
# A line and an operator's name.
Source = tuple[notes.Place, str]
# Those that have made a node of a backward pass's graph, and this forward pass's others by node number.
trained_sources: set[Source] = set()
new_sources: dict[int, Source] = {}
has_counted_batches = False


@dataclasses.dataclass
class Step:
    """The optimizer step that is under way."""

    begins_stage: bool = False
    has_passes: bool = False
    batches_counted: int = 0


step = Step(begins_stage=True)


def start() -> None:
    # Two runs can be compared only if they draw the same samples.
    torch.manual_seed(0)
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if os.environ.get("RANK", "0") == "0":
        write("packages", missing=[name for name in USED_BY_EDITS if not importlib.util.find_spec(name)])
        watch_samplers()
        torch.nn.modules.module.register_module_buffer_registration_hook(note_buffer)
        row_mixing.start()
        operators.observers[:] = row_mixing.observe, observe_graph
        discount_setup()
        discount_broadcasts()
        watch_backward()
        register_optimizer_step_post_hook(end_step)


def write(kind: str, **facts: object) -> None:
    notes.write("audit", json.dumps({kind: facts}))


def watch_samplers() -> None:
    iterate = torch.utils.data.BatchSampler.__iter__

    def batches(self: Any) -> Iterator[list[int]]:
        remaining = iterate(self)
        if self not in samplers and hasattr(self.sampler, "__len__"):
            samplers.add(self)
            first = list(itertools.islice(remaining, FIRST_BATCHES))
            order = [repr(index) for batch in first for index in batch]
            write(
                "loader",
                batch=self.batch_size,
                samples=len(self.sampler),
                drops_last=self.drop_last,
                order=order,
            )
            yield from first
        yield from remaining

    torch.utils.data.BatchSampler.__iter__ = batches


def note_buffer(module: Any, name: str, buffer: Any) -> None:
    global buffers_assigned
    buffers_assigned += 1
    with_buffers.add(module)


def batches_counted() -> int:
    """Batch norm counts its own updates, and an edit may restore that count with the statistics."""
    counters = (getattr(module, "num_batches_tracked", None) for module in with_buffers)
    return sum(int(known(counter) or 0) for counter in counters if counter is not None)


def other_updates() -> int:
    modules = (module for module in with_buffers if getattr(module, "num_batches_tracked", None) is None)
    buffers = (buffer for module in modules for buffer in module.buffers(recurse=False))
    return sum(buffer._version for buffer in buffers if not buffer.is_inference())


def start_counting_updates() -> None:
    global buffers_assigned
    step.batches_counted, buffers_assigned = batches_counted(), -other_updates()


def discount_setup() -> None:
    """A model that is loaded in another way, as a quantised one is, sets its buffers more or less often."""
    add = torch.optim.Optimizer.add_param_group

    def add_first_group(*args: Any, **kwargs: Any) -> None:
        start_counting_updates()
        torch.optim.Optimizer.add_param_group = add
        add(*args, **kwargs)

    torch.optim.Optimizer.add_param_group = add_first_group


def discount_broadcasts() -> None:
    """DDP writes every buffer before each forward pass, with the values that rank 0 has already."""
    wrapper = torch.nn.parallel.DistributedDataParallel
    synchronise = wrapper._sync_module_buffers

    def synchronise_uncounted(*args: Any, **kwargs: Any) -> None:
        global buffers_assigned
        before = other_updates() + batches_counted()
        synchronise(*args, **kwargs)
        buffers_assigned -= other_updates() + batches_counted() - before

    wrapper._sync_module_buffers = synchronise_uncounted


def end_step(*event: object) -> None:
    global step
    if torch.compiler.is_compiling() or not (step.has_passes or step.begins_stage):
        return
    operators.observers.clear()
    if step.begins_stage:
        updates = buffers_assigned + other_updates() + batches_counted() - step.batches_counted
        write("step", buffer_updates=updates, joined=list(joined))
    step = Step()
    start_counting_updates()
    operators.observers[:] = row_mixing.observe, observe_graph


def observe_graph(operator: operators.Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    makes_node = (
        torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in memory.tensors_in(args[operator.ignores_first :]))
        and any(map(memory.is_float, memory.tensors_in([result])))
    )
    if makes_node and (place := installed.own_line()):
        row_mixing.note_graph_goes_on()
        source = place, "" if operator.name in CHOSEN_BY_SHAPE else operator.name
        if source not in trained_sources:
            new_sources[torch.autograd._get_sequence_nr() - 1] = source


def notice_new_stage(roots: list[Any]) -> None:
    """A line that only computes a figure for a log is in no backward pass's graph."""
    global has_counted_batches
    for node in walk(roots if new_sources else [], lambda node: True):
        if source := new_sources.get(node._sequence_nr()):
            trained_sources.update([source, (source[0], "")])
            step.begins_stage = True
    new_sources.clear()
    if not has_counted_batches and batches_counted() > step.batches_counted:
        has_counted_batches = step.begins_stage = True


def known(scalar: Tensor) -> float | None:
    is_known = not scalar.is_meta and memory.certainty(scalar) == memory.KNOWN
    return float(memory.values(scalar.detach())) if is_known else None


def watch_backward() -> None:
    run = torch.autograd.backward

    @functools.wraps(run)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        # The reentrant kind of checkpointing starts backward passes of its own.
        if torch._C._current_graph_task_id() >= 0:
            return run(tensors, *args, **kwargs)
        # Gradients are summed over the rows, which is no fault.
        operators.observers.clear()
        step.has_passes = True
        losses = [tensors] if isinstance(tensors, Tensor) else tensors
        roots = [loss.grad_fn for loss in losses if isinstance(loss, Tensor)]
        notice_new_stage(roots)
        read_on_host = row_mixing.end_pass()
        facts = describe_pass(roots) if step.begins_stage else {}
        del roots
        run(tensors, *args, **kwargs)
        if facts:
            write("pass", **facts, read_on_host=read_on_host)
        joined.clear()
        operators.observers[:] = observe_joining, observe_graph

    torch.autograd.backward = backward


def describe_pass(roots: list[Any]) -> dict[str, Any]:
    nodes = list(walk(roots, lambda node: True))
    return {
        "terms": [watch_term(node) for node in walk(roots, is_scalar) if not is_scalar(node)],
        "operators": sorted({it for node in nodes for it in describe(node)}),
        "products": sum(node.name().startswith(PRODUCTS) for node in nodes),
    }


def observe_joining(operator: operators.Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """An edit joins the parts of each result that the loop reads after its backward pass."""
    if operator.name == "cat" and result.is_cuda and result.shape[1:] == args[0][0].shape[1:]:
        joined.add((args[0][0].shape, result.shape))


def walk(roots: list[Any], goes_through: Any) -> Iterator[Any]:
    pending, seen = list(roots), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if goes_through(node):
                pending += [child for child, _ in node.next_functions]


def shape(node: Any, output: int = 0) -> tuple[int, ...]:
    outputs = getattr(node, "_input_metadata", ())
    is_plain = output < len(outputs) and not outputs[output].is_nested_tensor
    return tuple(outputs[output].shape) if is_plain else ()


def inputs(node: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(shape(child, output) for child, output in node.next_functions if child is not None)


def is_scalar(node: Any) -> bool:
    """Whether it computes from single numbers alone, as the sum of two losses does."""
    return all(torch.Size(dims).numel() == 1 for dims in inputs(node))


def describe(node: Any) -> Iterator[tuple[str, tuple[int, ...], tuple[tuple[int, ...], ...]]]:
    """An operator's name, its result's shape and its inputs'.

    One that mixes along some dimensions is also given as a reduction to the others.
    """
    name, result = node.name(), shape(node)
    if torch.Size(result).numel() == 1:
        return
    yield name, result, inputs(node)
    mixed = getattr(node, "_saved_dims", None) or [getattr(node, "_saved_dim", None)]
    if name.startswith(MIXING) and 0 in mixed:
        yield name, result[1:], (result,)
    elif name.startswith(BY_SAMPLE):
        yield name, result[:1], (result,)
    elif hasattr(node, "_saved_batch_first") and len(result) == 3:
        yield name, (result[not node._saved_batch_first],), (result,)


def watch_term(node: Any) -> dict[str, Any]:
    """One reduction in the loss. The backward pass fills in its gradient, if that is not made up."""
    name = node.name()
    reduction = MEAN if name.startswith("Mean") else SUM if name.startswith("Sum") else None
    reduction = getattr(node, "_saved_reduction", reduction)
    term: dict[str, Any] = {"is_mean": reduction == MEAN, "items": None, "ignored": None, "gradient": None}
    if name.startswith("NllLoss"):
        term.update(count_targets(node))
    elif reduction in (MEAN, SUM):
        term["items"] = torch.Size(inputs(node)[0]).numel()

    def read(gradients: tuple[Tensor | None, ...]) -> None:
        if (gradient := gradients[0]) is not None and gradient.numel() == 1:
            term.update(gradient=known(gradient), rounding=torch.finfo(gradient.dtype).eps)

    node.register_prehook(read)
    return term


def count_targets(node: Any) -> dict[str, Any]:
    targets, weights = node._saved_target, node._saved_weight
    if any(it is not None and memory.certainty(it) != memory.KNOWN for it in (targets, weights)):
        return {}
    # PyTorch gives this back unsigned.
    ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63
    counted = memory.values(targets)[memory.values(targets) != ignored]
    items = counted.numel() if weights is None else float(memory.values(weights)[counted].sum())
    return {"items": items, "ignored": ignored, "has_ignored": counted.numel() < targets.numel()}
