"""Rewrites a syntax tree, so that its loops, counters and conditions call `fit`. Lines and columns stay."""

from __future__ import annotations

import ast
import copy
import re
from typing import Any

from . import draws
from .conditions import ASSIGNS, CALLS, HARMLESS, LEAVES
from .counters import DIVISION, RELATIONS
from .flows import HARMLESS_CALL, name_of, sources

TRACED_DECORATOR = re.compile(r"compile|jit|script|vectorize|kernel")
SUSPENDING = ast.Yield, ast.YieldFrom, ast.Await


def hook_name(name: str) -> str:
    return f"__vramscope_{name}__"


def contains(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(inner, kinds) for inner in ast.walk(node))


def is_exit(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and name_of(statement.value) in ("exit", "_exit", "quit")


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

    # A job that takes such a branch has failed, whatever its memory.
    if statements and isinstance(statements[-1], ast.Raise):
        return HARMLESS
    if statements and is_exit(statements[-1]) and any(map(is_failure, statements[-1].value.args)):
        return LEAVES
    return max(map(of, statements), default=HARMLESS)


def weigh_guards(block: list[Any]) -> None:
    """An `if` that ends with a jump has the rest of its block for an `else`."""
    for at, node in enumerate(block):
        if isinstance(node, ast.If) and isinstance(node.body[-1], (ast.Break, ast.Continue, ast.Return)):
            node.weight_of_rest = weight(block[at + 1 :])


def is_failure(status: ast.expr) -> bool:
    return not isinstance(status, ast.Constant) or bool(status.value)


def is_plain(node: ast.AST) -> bool:
    """Whether it only names a value, so that it can be evaluated twice."""
    if isinstance(node, ast.Subscript):
        return is_plain(node.value) and isinstance(node.slice, ast.Constant)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and is_plain(node.value))


def loaded(target: ast.expr) -> ast.expr:
    read = copy.deepcopy(target)
    read.ctx = ast.Load()
    return read


def spelled_out(test: ast.expr) -> ast.expr:
    """Turns the `step % 100` of a test into `step % 100 != 0`."""
    if isinstance(test, ast.BinOp) and isinstance(test.op, ast.Mod):
        return ast.copy_location(ast.Compare(test, [ast.NotEq()], [ast.Constant(0)]), test)
    return test


class Rewriter(ast.NodeTransformer):
    """It rewrites counters and conditions. `LoopRewriter` does the rest."""

    def __init__(self, file: str, has_flows: bool = True) -> None:
        self.file = file
        # Whether flows.py has read the file.
        self.has_flows = has_flows
        # The line of the `if` whose test is being visited.
        self.condition = 0
        self.is_in_loop = False

    def call(self, hook: str, node: Any, facts: tuple[Any, ...], *arguments: ast.expr) -> ast.expr:
        """The first argument describes the place in full, since code may be sent to another process."""
        site = ast.Constant((self.file, node.lineno, node.col_offset, *facts))
        call = ast.Call(ast.Name(hook_name(hook), ast.Load()), [site, *arguments], [])
        return ast.copy_location(call, node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.stmt):
            weigh_guards(getattr(node, "body", []))
            weigh_guards(getattr(node, "orelse", []))
        return super().generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if not TRACED_DECORATOR.search(" ".join(map(ast.unparse, node.decorator_list))):
            rewriter = self.rewriter_of(node)
            weigh_guards(node.body)
            node.body = [rewriter.visit(statement) for statement in node.body]
        return node

    def rewriter_of(self, function: ast.FunctionDef) -> Rewriter:
        return Rewriter(self.file, self.has_flows)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """An annotation may be kept as text."""
        node.value = node.value and self.visit(node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        node.value = self.counted(node.target, node.op, self.visit(node.value))
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        target, value = node.targets[0], node.value
        counts = isinstance(value, ast.BinOp) and ast.unparse(value.left) == ast.unparse(target)
        self.generic_visit(node)
        if counts:
            value.right = self.counted(target, value.op, value.right)
        return node

    def counted(self, target: ast.expr, operator: ast.operator, amount: ast.expr) -> ast.expr:
        if not isinstance(operator, (ast.Add, ast.Sub)) or not is_plain(target):
            return amount
        owner = copy.deepcopy(getattr(target, "value", ast.Constant(None)))
        return self.call("count", amount, (), amount, loaded(target), owner)

    def visit_If(self, node: ast.If) -> ast.AST:
        weights = max(weight(node.orelse), getattr(node, "weight_of_rest", HARMLESS)), weight(node.body)
        if max(weights) == HARMLESS:
            return node
        exits = self.ends_loop(node.orelse), self.ends_loop(node.body)
        test, node.test = node.test, ast.Constant(True)
        self.generic_visit(node)
        node.test = self.decided(test, weights, exits)
        return node

    def ends_loop(self, branch: list[ast.stmt]) -> bool:
        ends = bool(branch) and (isinstance(branch[-1], (ast.Break, ast.Return)) or is_exit(branch[-1]))
        return ends and self.is_in_loop

    def decided(self, test: ast.expr, weights: tuple[int, int], exits: tuple[bool, bool]) -> ast.expr:
        self.condition = test.lineno
        decision = self.call("decide", test, (weights, exits), self.operands(test))
        self.condition = 0
        return decision

    def operands(self, test: ast.expr) -> ast.expr:
        """Each operand reports for itself, since `and` and `or` may not come to it."""
        if isinstance(test, ast.BoolOp):
            test.values = list(map(self.operands, test.values))
            return test
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test.operand = self.operands(test.operand)
            return test
        facts = self.condition, tuple(sorted(sources(test))) if self.has_flows else ()
        return self.call("operand", test, facts, self.visit(spelled_out(test)))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        relations = [type(relation).__name__ for relation in node.ops]
        # The middle of a chain is evaluated twice.
        if not all(it in RELATIONS for it in relations) or any(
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


class LoopRewriter(Rewriter):
    """It also rewrites loops, and the ways in which they read and gather data."""

    def __init__(self, file: str, first_line: int = 0) -> None:
        super().__init__(file)
        # As flows.py names the module or the function.
        self.scope = f"{file}:{first_line}"

    def rewriter_of(self, function: ast.FunctionDef) -> Rewriter:
        """The loops of a `forward` are over layers, which must all run."""
        return Rewriter(self.file) if function.name == "forward" else LoopRewriter(self.file, function.lineno)

    def visit_loop(self, node: ast.For | ast.While) -> None:
        outer, self.is_in_loop = self.is_in_loop, True
        self.generic_visit(node)
        self.is_in_loop = outer

    def visit_For(self, node: ast.For) -> ast.AST:
        self.visit_loop(node)
        if not contains(node, *SUSPENDING):
            node.iter = self.call("for", node.iter, (), node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        if node.orelse or contains(node, *SUSPENDING):
            return self.generic_visit(node)
        names = set(map(name_of, ast.walk(node)))
        can_end = contains(node, ast.Break, ast.Return, ast.Raise) or names & {"exit", "next"}
        is_endless = isinstance(node.test, ast.Constant) and not can_end
        weights = LEAVES, weight(node.body)
        test, node.test = node.test, ast.Constant(True)
        self.visit_loop(node)
        leave = ast.If(self.decided(test, weights, (True, False)), [ast.Pass()], [ast.Break()])
        turns = self.call("while", test, (is_endless,))
        turn = ast.Name(hook_name("turn"), ast.Store())
        return ast.copy_location(ast.For(turn, turns, [ast.copy_location(leave, test), *node.body], []), node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.FloorDiv):
            return node
        return self.call("divide", node, (DIVISION, 0), node.left, node.right)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if name_of(node) in ("append", "extend") and len(node.args) == 1 and not contains(node, ast.Starred):
            owner = getattr(node.func, "value", None)
            items = copy.deepcopy(owner) if owner and is_plain(owner) else ast.Constant(None)
            node.args = [
                self.call("collect", node.args[0], (name_of(node) == "append",), items, node.args[0])
            ]
        elif name_of(node) in draws.NAMES:
            is_of_one_number = bool(node.args) and ast.unparse(node.args[-1]) in ("1", "(1,)", "[1]", "()")
            node.func = self.call("draw", node.func, (is_of_one_number,), node.func)
        elif isinstance(node.func, ast.Name) and node.func.id in ("exec", "compile"):
            # The variables of a dictionary that is passed by its name are followed by their own names.
            written_out = (it for it in node.args[1:] if not isinstance(it, ast.Name))
            origins = tuple(sorted(set().union(*map(sources, written_out))))
            node.func = self.call("run_text", node.func, (self.scope, origins), node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        is_lookup = isinstance(node.ctx, ast.Load) and is_plain(node.value)
        self.generic_visit(node)
        holder, field = (node.slice, "lower") if isinstance(node.slice, ast.Slice) else (node, "slice")
        index = getattr(holder, field)
        if is_lookup and isinstance(index, (ast.Name, ast.Attribute, ast.BinOp, ast.Call, ast.Subscript)):
            facts = (holder is node,)
            setattr(holder, field, self.call("look_up", index, facts, copy.deepcopy(node.value), index))
        return node
