"""Computes small tensors on the CPU, since simulated kernels compute nothing.

Every operator still runs as PyTorch wrote it, so its allocations are the real ones. It is followed from a
dispatch key that lies below autograd and that PyTorch does not use. A dispatch mode would not do: autograd
and `torch.compile` see a mode, and act differently under it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch import Tensor

from . import memory, notes, picks, recipes
from .memory import ABSENT, GUESSED, KNOWN, ROUNDED, ROUTED, moved_to_host, tensors_in
from .pace import work
from .stacks import weights

KEY = "CustomRNGKeyId"
# `torch.empty` leaps from choosing its backend to running, so it can be followed only from further up.
EARLY_KEY = "TESTING_ONLY_GenericMode"
CPU, CUDA = torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA
ABOVE_BACKENDS = torch._C._dispatch_keyset_full() - torch._C._dispatch_keyset_full_after(
    torch._C.DispatchKey.Python
)
NO_GUARD = contextlib.nullcontext()

# These change no values, or are made of operators that are followed.
UNFOLLOWED = {"set_", "resize_", "resize_as_", "record_stream", "is_set_to", "is_pinned", "_pin_memory"}
UNFOLLOWED |= {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "index_put", "index_put_"}
# These turn a mask into indices with `nonzero`, which must be followed inside them.
MASKING = {"index", "_index_put_impl_", "masked_select"}
# These read what their own inner operators compute, mostly to check it, so those must be followed too.
CHECKING = {"normal", "isin", "linalg_matrix_exp", "segment_reduce", "linalg_eig", "multinomial"}
# The host needs values to learn these results, or their shapes.
READING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "bincount", "repeat_interleave"}
READING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}
# Through these a value can decide a size.
HANDING_OVER = (READING - {"equal", "allclose"}) | {"_to_copy", "copy_"}
# These use nothing of their first argument but its shape.
OVERWRITING = {"copy_", "fill_", "zero_", "random_", "uniform_", "normal_", "bernoulli_", "exponential_"}
EMPTY = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
ZEROS = {"zero_", "zeros_like", "new_zeros"}
# What these give for a mask that has no values. They mostly ask whether anything is amiss.
DEFAULT_ANSWERS = {"any": False, "all": True}
# A threshold on scores that have no values could select any of them, so its mask has none either.
THRESHOLDS = {"lt", "le", "gt", "ge"}
LOGICAL = {f"{kind}_{name}" for kind in ("bitwise", "logical") for name in ("and", "or", "xor", "not")}
# On the CPU these write wherever their input says, which is not safe with made-up values.
NEED_VALID_INPUTS = {"_convert_indices_from_coo_to_csr", "_convert_indices_from_csr_to_coo"}
# A gradient scaler goes on from these as if nothing had overflowed.
UNCHANGING = {"_amp_foreach_non_finite_check_and_unscale_"}

simulator = ctypes.PyDLL(None)
foreign_launches = ctypes.c_uint64.in_dll(simulator, "vramscope_sim_foreign_launches")
frameless = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("vramscope_sim_frameless", simulator))
# The registrations last as long as these do.
everything, aten = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
other_libraries: dict[str, Any] = {}
passed_through: set[str] = set()
# Each is called after every operator on dense tensors.
observers: list[Callable[[Operator, Any, dict[str, Any], Any], None]] = []
keys_in_use: dict[str, Any] = {}


def set_following(is_on: bool) -> None:
    """For this thread."""
    for key in keys_in_use.values():
        torch._C._dispatch_tls_set_dispatch_key_included(key, is_on)


def register(key_name: str, followed: Iterable[torch.FunctionSchema]) -> None:
    global keys_in_use
    key = torch._C._parse_dispatch_key(key_name)
    below = torch._C._dispatch_keyset_full_after(key)
    everything.m.fallback_fallthrough(key_name)
    for schema in followed:
        name = ".".join(filter(None, (schema.name, schema.overload_name)))
        parts = Operator(schema, below).run, torch._C._dynamo.eval_frame.set_eval_frame, None
        aten.m.impl(name, key_name, frameless(parts), True)
    keys_in_use = {**keys_in_use, key_name: key}
    set_following(True)


def follow_collectives() -> None:
    """They deliver into tensors that were made empty, which must then count as having values."""
    if EARLY_KEY not in keys_in_use:
        register(EARLY_KEY, [torch._C._get_schema("aten::empty", "memory_format")])


def pass_through(name: str) -> None:
    """An operator's default kernel also fills our key, where it would run in place of its CUDA kernel."""
    namespace = name.partition("::")[0]
    if namespace != "aten" and name not in passed_through:
        passed_through.add(name)
        if namespace not in other_libraries:
            other_libraries[namespace] = torch.library.Library(namespace, "IMPL")
        other_libraries[namespace].m.impl(name, KEY, torch.library.fallthrough_kernel, False)


def follow() -> None:
    register(KEY, schemas())
    for name in torch._C._dispatch_get_all_op_names():
        pass_through(name)
    look_up = torch._ops._OpNamespace.__getattr__

    def look_up_later_operator(namespace: Any, name: str) -> Any:
        packet = look_up(namespace, name)
        if isinstance(packet, torch._ops.OpOverloadPacket):
            for overload in packet._overload_names:
                pass_through(".".join(filter(None, (packet._qualified_op_name, overload))))
        return packet

    torch._ops._OpNamespace.__getattr__ = look_up_later_operator

    def start_thread(*event: object) -> None:
        sys.setprofile(None)
        set_following(True)

    threading.setprofile(start_thread)
    # A loader's worker cannot use the GPU, and should not pay for this.
    os.register_at_fork(after_in_child=lambda: set_following(not torch._C._cuda_isInBadFork()))


def schemas() -> Iterable[torch.FunctionSchema]:
    """Of the operators that make or change values themselves."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        if not name.startswith("aten::") or name[6:] in UNFOLLOWED:
            continue
        schema = torch._C._get_schema(name, overload)
        is_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
        if not is_view and not has_kernel(full_name, "CompositeImplicitAutograd"):
            yield schema


def count_operator() -> None:
    if not work.operators:
        notes.write("gpu")
    work.operators += 1
    if torch._C._current_graph_task_id() >= 0:
        if not work.backward_operators:
            notes.write("backward")
        work.backward_operators += 1


def launch_foreign_kernel() -> None:
    count_operator()
    simulator.cudaLaunchKernel()


class Operator:
    def __init__(self, schema: torch.FunctionSchema, below: Any) -> None:
        self.schema = schema
        self.below = below
        self.name = schema.name[6:]
        self.ignores_first = (
            self.name in OVERWRITING or self.name.endswith("_like") or self.name[:4] == "new_"
        )

    @functools.cached_property
    def handle(self) -> Any:
        return torch._C._dispatch_find_schema_or_throw(self.schema.name, self.schema.overload_name)

    @functools.cached_property
    def written(self) -> list[tuple[int, str]]:
        arguments = enumerate(self.schema.arguments)
        return [(at, it.name) for at, it in arguments if it.alias_info and it.alias_info.is_write]

    @functools.cached_property
    def overload(self) -> Any:
        return getattr(getattr(torch.ops.aten, self.name), self.schema.overload_name or "default")

    @functools.cached_property
    def is_cheap(self) -> bool:
        is_cheap = self.name in recipes.CHEAP or torch.Tag.pointwise in self.overload.tags
        return is_cheap and all(at == 0 for at, _ in self.written)

    @functools.cached_property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.overload.tags

    @functools.cached_property
    def tensor_places(self) -> list[int]:
        arguments = enumerate(self.schema.arguments)
        return [at for at, it in arguments if str(it.type) == "Tensor" and not it.kwarg_only]

    def run(self, keys: Any, /, *args: Any, **kwargs: Any) -> Generator[Any, tuple[Any, int], None]:
        """Yields the call to make, and then the result, as `vramscope_sim_frameless` expects."""
        keys = keys & self.below
        call: Callable[[], Any] = functools.partial(self.handle.redispatch_boxed, keys, *args, **kwargs)
        guard: Any = NO_GUARD
        if any(isinstance(args[at], (int, float, complex)) for at in self.tensor_places):
            # Only the ordinary way of calling takes the 2 of `x * 2` for a tensor again.
            call = functools.partial(self.overload._op, *args, **kwargs)
            guard = torch._C._ExcludeDispatchKeyGuard(ABOVE_BACKENDS)
        is_on_gpu = keys.highestPriorityTypeId() == CUDA
        may_use_gpu = is_on_gpu or self.name == "empty"
        if is_on_gpu:
            count_operator()
        try:
            with torch._C.DisableTorchFunction(), guard:
                set_following(False)
                if may_use_gpu and foreign_launches.value:
                    foreign_launches.value = 0
                    recipes.forget(memory.blank)
                    memory.doubt_blanks()
                if weights.mappings and self.name in weights.WATCHED:
                    call = weights.shortcut(self.name, self.overload, call, args, kwargs)
                if may_use_gpu and recipes.recipes and self.name in HANDING_OVER:
                    self.follow_recipes(args, kwargs)
                if may_use_gpu and self.name in READING:
                    call = self.read(args, kwargs) or call
                if may_use_gpu and self.name in MASKING:
                    set_following(any(map(is_mask, tensors_in(args[1:2]))))
                if may_use_gpu and self.name in CHECKING:
                    set_following(True)
                result, has_read = yield call
                set_following(False)
                if may_use_gpu:
                    self.compute(args, kwargs, result, has_read)
                elif has_read:
                    # An operator on sparse tensors has counted their values.
                    notes.guess()
                if observers and (is_on_gpu or keys.highestPriorityTypeId() == CPU):
                    for observe in observers:
                        observe(self, args, kwargs, result)
        finally:
            set_following(True)
        yield result

    def on_host(self, args: Any, kwargs: dict[str, Any]) -> Any:
        keywords = {name: moved_to_host(it) for name, it in kwargs.items()}
        return self.for_host(kwargs)(*moved_to_host(args), **keywords)

    def for_host(self, kwargs: dict[str, Any]) -> Callable[..., Any]:
        """A random draw follows from the state of the GPU's generator, and leaves the CPU's as it was."""
        if not self.is_random:
            return self.overload
        generator = kwargs.get("generator") or torch.cuda.default_generators[torch.cuda.current_device()]
        is_readable = generator.device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
        state = (generator.initial_seed(), generator.get_offset()) if is_readable else ()
        return functools.partial(draw, self.overload, hash(state))

    def follow_recipes(self, args: Any, kwargs: dict[str, Any]) -> None:
        """A float that the host reads is a measurement, and a lone truth value a check.

        Neither is worth the time.
        """
        if self.name in ("_to_copy", "copy_"):
            source, target = args[self.name == "copy_"], kwargs.get("device") or args[0].device
            needed = [source] if target.type == "cpu" and is_count(source) else []
        elif self.name == "_local_scalar_dense":
            needed = filter(is_count, args)
        else:
            needed = tensors_in(args)
        for tensor in filter(is_dense, needed):
            recipes.follow(tensor)

    def read(self, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """A call that stands for the operator, whose own code would read what no kernel has written."""
        inputs = tensors_in([*args, *kwargs.values()])
        if self.written or "output_size" in kwargs:
            return None
        first = inputs[0]
        # Code that asks whether two weights are tied compares them.
        if self.name == "equal" and first.is_cuda and first.is_set_to(inputs[1]):
            return lambda: True
        level = min(map(memory.certainty, inputs))
        note_reading(level, first)
        if level == ROUNDED and self.sizes_by_value(args, kwargs):
            notes.doubt_size(notes.users_line())
        if self.name == "nonzero" and memory.certainty(first) == ABSENT:
            notes.write_once("selected-all", *notes.users_line())
            shape = first.numel(), first.dim()
            return functools.partial(torch.empty, shape, dtype=torch.int64, device=first.device)
        answer = self.on_host(args, kwargs)
        if isinstance(answer, Tensor):
            return functools.partial(torch.empty_like, answer, device=first.device)
        if isinstance(answer, tuple):
            return functools.partial(
                tuple, map(functools.partial(torch.empty_like, device=first.device), answer)
            )
        return lambda: answer

    def sizes_by_value(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Without its inverse, `unique` mostly checks which labels there are."""
        named = dict(zip((it.name for it in self.schema.arguments), args, strict=False)) | kwargs
        return self.name in ("repeat_interleave", "unique_dim") or bool(named.get("return_inverse"))

    def compute(self, args: Any, kwargs: dict[str, Any], result: Any, has_read: int) -> None:
        """Gives the operator's results their values, where that is cheap, and their certainty."""
        changed = tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in self.written)
        outputs = changed or tensors_in([result])
        if not outputs or not all(map(is_dense, outputs)):
            return
        outs = {name for _, name in self.written}
        inputs = tensors_in(
            [*args[self.ignores_first :], *(it for name, it in kwargs.items() if name not in outs)]
        )
        if not all(map(is_dense, inputs)):
            return
        level = min(map(memory.certainty, inputs), default=KNOWN)
        if not any(output.is_cuda for output in outputs):
            if any(tensor.is_cuda for tensor in inputs):
                self.download(inputs[0], outputs[0], level)
            return
        if has_read and self.name not in READING and self.name not in MASKING:
            notes.guess()
        if self.name in UNCHANGING:
            level = min(memory.certainty(changed[-1]), GUESSED)
            memory.mark(changed[-1], level)
            return
        if memory.blank:
            for tensor in *inputs, *changed:
                memory.blank.pop(memory.address_of(tensor), None)
        # A recipe copies its inputs, so it is written before they change.
        has_recipes = recipes.has_any([*inputs, *changed])
        made = self.write_recipes(args, kwargs, inputs, outputs) if has_recipes else None
        if not self.try_to_fill(args, kwargs, inputs, outputs, level):
            if level > ABSENT and not has_recipes:
                made = self.write_recipes(args, kwargs, inputs, outputs)
            for output in changed:
                keeps_values = not memory.is_float(output) and memory.is_small(output)
                memory.mark(output, min(memory.certainty(output), GUESSED) if keeps_values else ABSENT)
        if made or has_recipes:
            recipes.assign(outputs, made)
        if self.name in ZEROS and (made or memory.certainty(outputs[0])):
            memory.mark_blank(outputs[0])

    def write_recipes(
        self, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]
    ) -> list[recipes.Recipe] | None:
        if not self.is_cheap or not all(map(recipes.is_available, inputs)) or outputs[0].requires_grad:
            return None
        if self.written:
            use_of_first = "overwritten" if self.ignores_first else "changed"
        else:
            use_of_first = "shape" if self.ignores_first else "read"
        return recipes.write(self.for_host(kwargs), args, kwargs, outputs, use_of_first)

    def try_to_fill(
        self, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor], level: int
    ) -> bool:
        if not all(map(memory.is_small, outputs)) or (level < KNOWN and self.name in NEED_VALID_INPUTS):
            return False
        try:
            return self.fill(args, kwargs, inputs, outputs, level)
        except (RuntimeError, IndexError, ValueError):
            # The CPU lacks the operator, or a made-up index is out of range.
            return False

    def fill(
        self, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor], level: int
    ) -> bool:
        """Returns whether the outputs now have values."""
        first = outputs[0]
        if self.name in EMPTY:
            # Any values are right for these. Integers get some, since a collective is about to fill them.
            if memory.is_float(first):
                return False
            memory.on_host(first).zero_()
            memory.mark_blank(first)
        elif (
            level == ABSENT
            and self.name in picks.DIMENSIONS
            and outputs[-1].dtype == torch.int64
            and len(outputs) > (self.name in ("max", "min"))
        ):
            named = dict(zip((it.name for it in self.schema.arguments), args, strict=False)) | kwargs
            picks.make_up(args[0], named.get("dim", picks.DIMENSIONS[self.name]), outputs[-1])
            return True
        elif level == ABSENT and (any(map(memory.is_float, outputs)) or self.makes_mask(first)):
            return False
        elif level == ABSENT and self.name == "_to_copy" and memory.is_float(inputs[0]) and is_index(first):
            memory.on_host(first).fill_(int(memory.SOME_FLOAT))
            memory.mark(first, ROUNDED)
            return True
        elif level == ABSENT and self.name in DEFAULT_ANSWERS:
            memory.on_host(first).fill_(DEFAULT_ANSWERS[self.name])
        elif not all(
            memory.is_small(tensor) or (level > ABSENT and not memory.is_float(first)) for tensor in inputs
        ):
            return False
        elif self.written:
            return self.fill_in_place(args, kwargs, outputs, memory.certainty_from(inputs))
        else:
            for output, answer in zip(outputs, tensors_in([self.on_host(args, kwargs)]), strict=True):
                memory.on_host(output).copy_(answer)
        for output in outputs:
            memory.mark(output, memory.certainty_from(inputs))
        return True

    def makes_mask(self, output: Tensor) -> bool:
        return output.numel() > 1 and (self.name in THRESHOLDS or self.name in LOGICAL)

    def fill_in_place(self, args: Any, kwargs: dict[str, Any], outputs: list[Tensor], level: int) -> bool:
        before = [KNOWN if memory.is_whole(output) else memory.certainty(output) for output in outputs]
        if ABSENT in before:
            return False
        for output, was in zip(outputs, before, strict=True):
            if memory.certainty(output) == ABSENT:
                memory.on_host(output).zero_()
            memory.mark(output, min(was, level))
        self.on_host(args, kwargs)
        return True

    def download(self, source: Tensor, target: Tensor, level: int) -> None:
        note_reading(level, source)
        # Filling a whole checkpoint would take the host's memory.
        is_small = target.numel() <= memory.MOST_INTEGERS or memory.is_small(target)
        if self.name in ("_to_copy", "copy_") and target.is_cpu and is_small:
            target.detach().copy_(memory.values(source))


def draw(operator: Callable[..., Any], seed: int, /, *args: Any, **kwargs: Any) -> Any:
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        return operator(*args, **kwargs)
    finally:
        torch.default_generator.set_state(state)


def note_reading(certainty: int, tensor: Tensor) -> None:
    if certainty < KNOWN:
        # A count of what a made-up mask selects is at its bound.
        notes.guess(is_unbounded=certainty == ROUNDED or (certainty == ABSENT and memory.is_float(tensor)))
    if certainty == ROUTED:
        picks.note_size()


def is_count(tensor: Tensor) -> bool:
    return not memory.is_float(tensor) and (tensor.dtype != torch.bool or tensor.numel() > 1)


def is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def is_mask(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bool, torch.uint8)


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, and not a sparse one or one that `torch.compile` is tracing."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout == torch.strided
