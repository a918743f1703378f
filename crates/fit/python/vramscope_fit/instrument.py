"""Rewrites the user's modules as they load, so that their loops, counters and conditions report to `fit`.

Lines and columns stay as they were. No file is changed, and no bytecode is kept.
"""

from __future__ import annotations

import ast
import builtins
import os
import re
import runpy
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from . import branches, loops, notes
from .branches import ASSIGNS, CALLS, HARMLESS, LEAVES

HOOKS = {
    "for": loops.lead_for,
    "while": loops.lead_while,
    "count": branches.count,
    "collect": branches.collect,
    "compare": branches.compare,
    "decide": branches.decide,
}
# Calls that take no GPU memory to speak of: output, saving, and arithmetic on numbers.
HARMLESS_CALL = re.compile(
    r"(print\w*|log|log_\w+|info|debug|warn\w*|error|write\w*|flush|add_scalars?|set_(description|postfix)\w*"
    r"|save\w*|state_dict|dumps?|makedirs|join|format|item|time|perf_counter|exit|get_last_lr|append"
    r"|float|int|str|len|min|max|sum|mean|round|abs|\w*Error|Exception)"
)
READING_CALLS = {"item", "tolist", "numpy", "cpu"}
TRACED_DECORATOR = re.compile(r"compile|jit|script|vectorize|kernel")


def start() -> None:
    for name, hook in HOOKS.items():
        setattr(builtins, hook_name(name), hook)
    get_code = SourceFileLoader.get_code

    def get_instrumented_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if name.partition(".")[0] == "vramscope" or not notes.is_users(os.fspath(loader.path)):
            return get_code(loader, name)
        return instrumented(loader.get_data(loader.path), os.fspath(loader.path))

    SourceFileLoader.get_code = get_instrumented_code
    # multiprocessing's children load the script through runpy, which compiles it without a loader.
    runpy.compile = lambda source, file, mode: instrumented(source, file)
    if sys.argv[0].endswith(".py") and os.path.isfile(sys.argv[0]):
        sys.path_hooks.insert(0, Script)


def instrumented(source: bytes, file: str, first_statement: str = "") -> CodeType:
    tree = ast.parse(source, file)
    tree = Rewriter(file, measured_names(tree)).visit(tree)
    if first_statement:
        is_prologue = [is_docstring(it) or getattr(it, "module", "") == "__future__" for it in tree.body]
        tree.body.insert([*is_prologue, False].index(False), ast.parse(first_statement).body[0])
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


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


def hook_name(name: str) -> str:
    return f"__vramscope_{name}__"


def name_of(node: ast.AST) -> str:
    """The last word of a variable, an attribute or what is called."""
    if isinstance(node, ast.Call):
        return name_of(node.func)
    return getattr(node, "id", None) or getattr(node, "attr", "")


def mentions(expression: ast.AST, names: set[str]) -> bool:
    return any(name_of(node) in names for node in ast.walk(expression))


def measured_names(tree: ast.AST) -> set[str]:
    """The variables and functions whose values may come from a tensor, judged by name across the file."""
    flows: list[tuple[set[str], set[str]]] = []

    def flow(targets: set[str], value: ast.AST | None) -> None:
        if value:
            flows.append((targets - {""}, {name_of(node) for node in ast.walk(value)}))

    for node in ast.walk(tree):
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign)):
            stored = (it for it in ast.walk(node) if isinstance(getattr(it, "ctx", None), ast.Store))
            flow(set(map(name_of, stored)), node.value)
        elif isinstance(node, ast.FunctionDef):
            for inner in ast.walk(node):
                if isinstance(inner, ast.Return):
                    flow({node.name}, inner.value)
    names = set(READING_CALLS)
    while new := {name for targets, sources in flows if sources & names for name in targets} - names:
        names |= new
    return names


def weight(statements: list[ast.stmt]) -> int:
    """The most that a branch can do to the job's memory."""

    def of(node: ast.AST) -> int:
        if isinstance(node, ast.Raise):
            return HARMLESS
        own = HARMLESS
        if isinstance(node, ast.Call) and not HARMLESS_CALL.fullmatch(name_of(node)):
            own = CALLS
        elif isinstance(node, ast.Call) and name_of(node) == "append":
            own = ASSIGNS
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            own = CALLS if name_of(node) == "requires_grad" else ASSIGNS
        elif isinstance(node, (ast.Break, ast.Continue, ast.Return)) or name_of(node) == "exit":
            own = LEAVES
        return max([own, *map(of, ast.iter_child_nodes(node))])

    return max(map(of, statements), default=HARMLESS)


def contains(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(inner, kinds) for inner in ast.walk(node))


class Rewriter(ast.NodeTransformer):
    def __init__(self, file: str, measured: set[str]) -> None:
        self.file = file
        self.measured = measured
        # The line of the `if` whose test is being visited.
        self.condition = 0

    def call(self, hook: str, node: Any, facts: tuple[Any, ...], *arguments: ast.expr) -> ast.expr:
        """The first argument describes the place in full, since code may be sent to another process."""
        site = ast.Constant((self.file, node.lineno, node.col_offset, *facts))
        call = ast.Call(ast.Name(hook_name(hook), ast.Load()), [site, *arguments], [])
        return ast.copy_location(call, node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """Compilers trace these. Their loops are over layers, which must all run."""
        decorators = " ".join(map(ast.unparse, node.decorator_list))
        is_traced = node.name == "forward" or TRACED_DECORATOR.search(decorators)
        return node if is_traced else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if not contains(node, ast.Yield, ast.YieldFrom, ast.Await):
            node.iter = self.call("for", node.iter, (), node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        is_endless = isinstance(node.test, ast.Constant) and not (
            contains(node, ast.Break, ast.Return, ast.Raise) or mentions(node, {"exit", "next"})
        )
        self.generic_visit(node)
        if node.orelse or contains(node, ast.Yield, ast.YieldFrom, ast.Await):
            return node
        leave = ast.copy_location(ast.If(node.test, [ast.Pass()], [ast.Break()]), node.test)
        turns = self.call("while", node.test, (is_endless,))
        turn = ast.Name(hook_name("turn"), ast.Store())
        return ast.copy_location(ast.For(turn, turns, [leave, *node.body], []), node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, (ast.Add, ast.Sub)) and not isinstance(node.target, ast.Subscript):
            node.value = self.call("count", node.value, (), node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if name_of(node) in ("append", "extend") and len(node.args) == 1 and not contains(node, ast.Starred):
            node.args = [self.call("collect", node.args[0], (), node.args[0])]
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        weights = weight(node.orelse), weight(node.body)
        if max(weights) == HARMLESS:
            return node
        test, node.test = node.test, ast.Constant(True)
        self.generic_visit(node)
        facts = weights, mentions(test, self.measured)
        self.condition = test.lineno
        node.test = self.call("decide", test, facts, self.visit(spelled_out(test)))
        self.condition = 0
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        relations = [type(relation).__name__ for relation in node.ops]
        # The middle of a chain is evaluated twice.
        if not all(it in branches.RELATIONS for it in relations) or any(
            contains(middle, ast.Call, ast.NamedExpr) for middle in operands[1:-1]
        ):
            return node
        links = []
        for at, relation in enumerate(relations):
            left, right = operands[at : at + 2]
            is_periodic = isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod)
            parts = [left.left, left.right, right] if is_periodic else [left, right]
            links.append(self.call("compare", left, (relation, self.condition), *parts))
        return ast.copy_location(ast.BoolOp(ast.And(), links) if links[1:] else links[0], node)


def spelled_out(test: ast.expr) -> ast.expr:
    """Turns the `step % 100` of a test into `step % 100 != 0`."""
    if isinstance(test, ast.BoolOp):
        test.values = list(map(spelled_out, test.values))
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test.operand = spelled_out(test.operand)
    elif isinstance(test, ast.BinOp) and isinstance(test.op, ast.Mod):
        return ast.copy_location(ast.Compare(test, [ast.NotEq()], [ast.Constant(0)]), test)
    return test
