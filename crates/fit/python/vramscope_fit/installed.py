"""Rewrites the counters and conditions of the installed functions that a loop calls.

A callback or an optimizer may start a new stage at some step, as the user's own code does. Rewriting whole
packages would take too long, so one iteration of each loop is traced to find the functions that it calls.
"""

from __future__ import annotations

import ast
import dis
import gc
import sys
import tokenize
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from . import conditions, flows, notes
from .rewriter import Rewriter

# frameworks.py and loaders.py keep the counters of these, or they have no stages.
LEFT_ALONE = (
    *("transformers.trainer.", "lightning.", "pytorch_lightning.", "lightning_fabric."),
    *("torch._", "torch.utils.data.", "accelerate.data_loader.", "datasets.", "triton.", "vramscope"),
)
# A step calls hundreds of these packages' functions. Only those that keep or test a counter are rewritten.
LARGE = ("torch.", "transformers.", "accelerate.", "torchvision.", "peft.", "bitsandbytes.")
# The exceptions to both lists.
WITH_STAGES = (
    *("torch.distributed.algorithms.ddp_comm_hooks.", "torch.distributed.algorithms.model_averaging."),
    *("lightning.pytorch.callbacks.", "pytorch_lightning.callbacks."),
)
# A module that works with tensors has one of these names.
TORCH_NAMES = {"torch", "nn", "Tensor", "Module", "pl"}
COMPARING = {dis.opmap["COMPARE_OP"], dis.opmap["CONTAINS_OP"]}
# `+=` is an instruction of its own up to Python 3.10.
ADDING = {dis.opmap[name] for name in ("BINARY_OP", "INPLACE_ADD") if name in dis.opmap}

# By identity, as hashing code is slow.
seen: dict[int, CodeType] = {}
waiting: list[CodeType] = []
tracing_loops: set[Any] = set()
# Of the large packages: the attributes that a function adds to, and the functions that compare something.
counted: set[str] = set()
comparing: list[CodeType] = []
# The files that have a function which the user's code calls itself, and so may pass a made-up value to.
called_by_user: set[str] = set()


def is_in(packages: tuple[str, ...], module: str) -> bool:
    return f"{module}.".startswith(packages) and not module.startswith(WITH_STAGES)


def own_line() -> notes.Place | None:
    """The line that has called PyTorch, unless it is in a trainer or one of the large libraries."""
    frame: FrameType | None = sys._getframe()
    while frame and (module := f"{frame.f_globals.get('__name__')}.").startswith(("torch.", "vramscope")):
        frame = frame.f_back
    is_own = frame and not module.startswith(LEFT_ALONE + LARGE)
    return (frame.f_code.co_filename, frame.f_lineno) if frame and is_own else None


def notice_call(frame: FrameType, event: str, argument: Any) -> None:
    code = frame.f_code
    if id(code) in seen:
        return
    seen[id(code)] = code
    module, file = str(frame.f_globals.get("__name__")), code.co_filename
    if is_in(LEFT_ALONE, module) or TORCH_NAMES.isdisjoint(frame.f_globals) or code.co_name.startswith("<"):
        return
    operations = set(code.co_code[::2])
    if (
        not notes.is_installed(file)
        or file in conditions.users_files
        or not (COMPARING | ADDING) & operations
    ):
        return
    is_called_by_user = frame.f_back is not None and frame.f_back.f_code.co_filename in conditions.users_files
    if not is_in(LARGE, module):
        waiting.append(code)
        if is_called_by_user:
            called_by_user.add(file)
    elif attributes := ADDING & operations and attributes_added_to(code):
        counted.update(attributes)
        waiting.append(code)
    elif COMPARING & operations:
        # The user may pass a counter, as to AdaLoRA. PyTorch's functions are passed tensors and settings.
        (waiting if is_called_by_user and not module.startswith("torch.") else comparing).append(code)


def attributes_added_to(code: CodeType) -> set[str]:
    """In `self.steps += 1`, one instruction lies between the addition and the store."""
    if dis.opmap["STORE_ATTR"] not in code.co_code[::2]:
        return set()
    steps = list(dis.get_instructions(code))
    return {
        store.argval
        for add, store in zip(steps, steps[2:], strict=False)
        if store.opname == "STORE_ATTR" and (add.argrepr == "+=" or add.opname == "INPLACE_ADD")
    }


def start_tracing(loop: Any) -> None:
    """A debugger's own trace function stays."""
    if sys.gettrace() in (None, notice_call):
        tracing_loops.add(loop)
        sys.settrace(notice_call)


def stop_tracing(loop: Any) -> None:
    if loop in tracing_loops:
        tracing_loops.remove(loop)
        if not tracing_loops:
            sys.settrace(None)


def rewrite_called() -> bool:
    """Returns whether there was anything to rewrite."""
    waiting.extend(code for code in comparing if not counted.isdisjoint(code.co_names))
    comparing.clear()
    if not waiting:
        return False
    called = waiting.copy()
    waiting.clear()
    rewritten = {}
    for file in {code.co_filename for code in called}:
        codes = {start_of(code): code for code in called if code.co_filename == file}
        for new in codes_in(rewrite(file, set(codes))):
            old = codes.get(start_of(new))
            if old and old.co_freevars == new.co_freevars:
                rewritten[id(old)] = new
    for function in gc.get_objects():
        if type(function) is FunctionType and id(function.__code__) in rewritten:
            function.__code__ = rewritten[id(function.__code__)]
            seen[id(function.__code__)] = function.__code__
    return True


def start_of(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def codes_in(code: CodeType | None) -> Iterator[CodeType]:
    for constant in code.co_consts if code else ():
        if isinstance(constant, CodeType):
            yield constant
            yield from codes_in(constant)


def rewrite(file: str, starts: set[tuple[str, int]]) -> CodeType | None:
    """Compiles a file, with the functions that start at these lines rewritten."""
    try:
        with tokenize.open(file) as source:
            tree = ast.parse(source.read(), file)
    except OSError:
        return None
    if file in called_by_user:
        flows.add_file(file, tree)

    def visit(node: ast.AST) -> None:
        if (
            isinstance(node, ast.FunctionDef)
            and (node.name, [*node.decorator_list, node][0].lineno) in starts
        ):
            ast.fix_missing_locations(Rewriter(file, file in called_by_user).visit(node))
            return
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                visit(child)

    visit(tree)
    return compile(tree, file, "exec", dont_inherit=True)
