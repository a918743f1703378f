"""Rewrites the user's modules as they load. No file is changed, and no bytecode is kept."""

from __future__ import annotations

import ast
import builtins
import functools
import itertools
import os
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from . import conditions, counters, draws, flows, installed, loops, notes
from .conditions import Site
from .rewriter import LoopRewriter, hook_name

# An installed module that calls both of these has a training loop, and is rewritten as the user's are.
TRAINING_CALLS = {"backward", "zero_grad"}
# So has one that calls any of these, as torchtitan's, Megatron's, Detectron2's and MMEngine's trainers do.
STEP_CALLS = {"train_step", "run_step", "run_iter"}
# These libraries make such calls for a loop that is somebody else's.
WRAPPING_A_STEP = ("deepspeed.", "apex.", "diffusers.", "timm.", "trl.")

# How many different texts the user's code has run.
texts = itertools.count(1)


def hooks() -> dict[str, Callable[..., Any]]:
    by_name: dict[str, Callable[..., Any]] = {
        "for": loops.lead_for,
        "while": loops.lead_while,
        "count": counters.count,
        "collect": counters.collect,
        "compare": counters.compare,
        "divide": counters.divide,
        "look_up": counters.look_up,
        "draw": draws.draw,
        "operand": conditions.operand,
        "decide": conditions.decide,
        "run_text": run_text,
    }
    return {hook_name(name): hook for name, hook in by_name.items()}


def start() -> None:
    vars(builtins).update(hooks())
    get_code = SourceFileLoader.get_code

    def get_instrumented_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        file = os.fspath(loader.path)
        if name.partition(".")[0] == "vramscope" or not notes.is_users(file):
            code = get_code(loader, name)
            if not (notes.is_installed(file) and trains(name, code)):
                return code
        return instrumented(loader.get_data(file), file)

    SourceFileLoader.get_code = get_instrumented_code
    # multiprocessing's children load the script through runpy, which compiles it without a loader.
    runpy.compile = lambda source, file, mode: instrumented(source, file)
    if sys.argv[0].endswith(".py") and os.path.isfile(sys.argv[0]):
        sys.path_hooks.insert(0, Script)


def trains(name: str, code: CodeType | None) -> bool:
    if installed.is_in(installed.LEFT_ALONE + installed.LARGE, name) or name.startswith(WRAPPING_A_STEP):
        return False
    called = {called for inner in installed.codes_in(code) for called in inner.co_names}
    return called >= TRAINING_CALLS or not STEP_CALLS.isdisjoint(called)


def instrumented(source: bytes | str, file: str, first_statement: str = "") -> CodeType:
    tree = ast.parse(source, file)
    flows.add_file(file, tree)
    conditions.users_files.add(file)
    tree = LoopRewriter(file).visit(tree)
    if first_statement:
        is_prologue = [is_docstring(it) or getattr(it, "module", "") == "__future__" for it in tree.body]
        tree.body.insert([*is_prologue, False].index(False), ast.parse(first_statement).body[0])
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


def run_text(site: Site, function: Any) -> Any:
    """Stands for what is called under the name `exec` or `compile`."""
    if conditions.is_compiling():
        return function
    if function is builtins.exec:
        return functools.partial(execute, site)
    return functools.partial(compile_text, site) if function is builtins.compile else function


def execute(site: Site, code: Any, /, globals: Any = None, locals: Any = None, **options: Any) -> None:
    caller = sys._getframe(1)
    if globals is None:
        globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
    # A job may give the code builtins of its own choice.
    if isinstance(globals, dict) and isinstance(globals.get("__builtins__"), dict):
        globals["__builtins__"].update(hooks())
    is_text = isinstance(code, (str, bytes))
    exec(instrumented_text(site, code, "<string>") if is_text else code, globals, locals, **options)


def compile_text(site: Site, *args: Any, **options: Any) -> Any:
    match args:
        case (str() | bytes() as text, str() | os.PathLike() as file, "exec") if not options:
            return instrumented_text(site, text, os.fspath(file))
    # The code must not inherit this module's `from __future__`.
    return compile(*args, **(options if len(args) > 4 else {**options, "dont_inherit": True}))


@functools.cache
def instrumented_text(site: Site, text: str | bytes, file: str) -> CodeType:
    """A text with no file gets a name of its own, since conditions are told apart by their file and line."""
    callers_file, line, _, callers_scope, origins = site
    if file.startswith("<"):
        file = f"<text {next(texts)}, from {os.path.basename(callers_file)}:{line}>"
    flows.share_names(ast.parse(text, file), file, (f"{callers_file}:0", callers_scope), set(origins))
    return instrumented(text, file)


class Script:
    """Python compiles a script itself, unless a path hook takes it for a folder that has a `__main__`."""

    def __init__(self, path: str) -> None:
        if os.path.abspath(path) != os.path.abspath(sys.argv[0]):
            raise ImportError(path)
        sys.path_hooks.remove(Script)
        self.path = path

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "__main__":
            return None
        sys.path[0] = os.path.dirname(os.path.realpath(self.path))
        return ModuleSpec(name, self, origin=self.path)

    def get_code(self, name: str) -> CodeType:
        # A script has no spec. With one, multiprocessing's children would not import the script.
        with open(self.path, "rb") as file:
            return instrumented(file.read(), self.path, "__spec__ = __package__ = None")


def is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
