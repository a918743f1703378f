"""Which of the job's variables may hold a made-up value, or one from a clock.

Values are followed through the source, along a graph whose nodes are texts:

    train.py:12:best    a variable of the function that starts at that line, or of the module for line 0
    train.py:40         what the calls at that line have read from a GPU
    .best               an attribute of any object, or a key of any dictionary
    evaluate()          what any function of that name returns
    update(0)           what it is passed at that position, or under that keyword
    train.py:40 size    the size of a tensor that is made at that line
"""

from __future__ import annotations

import ast
import collections
import re
from collections.abc import Iterable, Iterator

# Calls that take no GPU memory to speak of: output, saving, and arithmetic on numbers.
HARMLESS_CALL = re.compile(
    r"(print\w*|log|log_\w+|info|debug|warn\w*|error|write\w*|flush|add_scalars?|set_(description|postfix)\w*"
    r"|save\w*|state_dict|dumps?|makedirs|join|item|time|perf_counter|exit|get_last_lr|append"
    r"|copyfile|format|zero_grad|float|int|str|len|min|max|sum|mean|round|abs|\w*Error|Exception)"
)
# What these give does not depend on a value.
SHAPES_AND_TYPES = {
    "len",
    "shape",
    "size",
    "dim",
    "ndim",
    "numel",
    "dtype",
    "device",
    "isinstance",
    "hasattr",
}
# An object keeps what these methods are passed.
KEEPING = {"append", "appendleft", "extend", "insert", "add", "put", "update", "step"}
# The positional arguments of these are sizes.
SIZED = {"empty", "zeros", "ones", "rand", "randn", "arange", "new_empty", "new_zeros", "new_ones", "repeat"}
# How many arguments are followed into an object's `__call__`.
CALL_ARGUMENTS = 4
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef

Branch = tuple[tuple[str, int], bool]
# From some nodes to some others.
Flow = tuple[set[str], set[str]]

# Where the value of each node goes.
edges: dict[str, set[str]] = collections.defaultdict(set)
# The edges of each branch that has not run, by the place of its `if` and the outcome that takes it.
dormant: dict[Branch, list[Flow]] = collections.defaultdict(list)
# The file and line of each node that is a size.
sizes: dict[str, tuple[str, int]] = {}


class Taint:
    """The nodes that some values can reach."""

    def __init__(self, *origins: str) -> None:
        self.reached = set(origins)

    def add(self, nodes: Iterable[str]) -> None:
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            self.reached.add(node)
            waiting += edges.get(node, set()) - self.reached

    def reaches(self, nodes: Iterable[str]) -> bool:
        return not self.reached.isdisjoint(nodes)

    def is_passed_on(self) -> bool:
        """Whether it is an argument of a function that could act on it."""
        calls = (re.fullmatch(r"(\w+)\(\w+\)", node) for node in self.reached)
        return any(call and not HARMLESS_CALL.fullmatch(call[1]) for call in calls)


made_up = Taint()
# The made-up values that stand for a number of any size.
unbounded = Taint()
clock = Taint("time()", "time_ns()", "perf_counter()", "monotonic()", "now()")


def name_of(node: ast.AST) -> str:
    """The last word of a variable, an attribute or what is called."""
    if isinstance(node, ast.Call):
        return name_of(node.func)
    return getattr(node, "id", None) or getattr(node, "attr", "")


def holder(node: ast.AST) -> str:
    """The node of a variable, an attribute or an item."""
    if isinstance(node, ast.Subscript):
        key = getattr(node.slice, "value", None)
        return f".{key}" if isinstance(key, str) else holder(node.value)
    if isinstance(node, ast.Name):
        return f"{getattr(node, 'scope', '')}:{node.id}"
    return f".{node.attr}" if isinstance(node, ast.Attribute) else ""


def lines_of(node: ast.AST) -> set[str]:
    return {f"{getattr(node, 'file', '')}:{line}" for line in range(node.lineno, node.end_lineno + 1)}


def sources(node: ast.AST) -> set[str]:
    """The nodes on whose values an expression depends."""
    if name_of(node) in SHAPES_AND_TYPES and not isinstance(node, ast.Name):
        return set()
    if isinstance(node, ast.Compare) and all(map(is_never_measured, node.comparators)):
        return set()
    # Whether a dictionary has a key does not depend on its values.
    if isinstance(node, ast.Compare) and is_never_measured(node.left):
        return set()
    own = {holder(node)}
    if isinstance(node, ast.Call):
        own = {f"{name_of(node)}()"}
    if isinstance(node, (ast.Call, ast.IfExp, ast.BoolOp)):
        own |= lines_of(node)
    return own.union(*map(sources, ast.iter_child_nodes(node))) - {"", "()"}


def is_never_measured(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and (node.value is None or isinstance(node.value, str))


def stored(node: ast.AST) -> set[str]:
    return {holder(it) for it in ast.walk(node) if isinstance(getattr(it, "ctx", None), ast.Store)} - {""}


def own_nodes(file: str, scope: ast.AST) -> Iterator[tuple[ast.AST, Branch | None]]:
    """Of a module or a function, but not of the functions in it. Each comes with its innermost branch."""
    waiting: list[tuple[ast.AST, Branch | None]] = [(node, None) for node in ast.iter_child_nodes(scope)]
    while waiting:
        node, branch = waiting.pop()
        yield node, branch
        if isinstance(node, ast.If):
            place = file, node.test.lineno
            waiting += [(node.test, branch), *((it, (place, True)) for it in node.body)]
            waiting += [(it, (place, False)) for it in node.orelse]
        elif not isinstance(node, FUNCTIONS):
            waiting += [(inner, branch) for inner in ast.iter_child_nodes(node)]


def add_file(file: str, tree: ast.AST) -> None:
    """It also marks the tree with the file and the scopes, which `sources` reads."""
    add_scope(file, tree, {})


def share_names(tree: ast.AST, file: str, scopes: Iterable[str], origins: set[str]) -> None:
    """The code of an `exec` has the variables of these scopes, or of a dictionary made from `origins`."""
    for name in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}:
        inside, outside = {f"{file}:0:{name}"}, {f".{name}", *(f"{scope}:{name}" for scope in scopes)}
        connect([(outside | origins, inside), (inside, outside)])


def connect(flows: Iterable[Flow]) -> None:
    for origins, targets in flows:
        for origin in origins:
            edges[origin] |= targets
        for taint in made_up, unbounded, clock:
            if taint.reaches(origins):
                taint.add(targets)


def add_scope(file: str, tree: ast.AST, outer_scopes: dict[str, str]) -> None:
    scope, branches = f"{file}:{getattr(tree, 'lineno', 0)}", dict(own_nodes(file, tree))
    nodes = list(branches)
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound -= {name for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names}
    scopes = outer_scopes | dict.fromkeys(bound, scope)
    for node in nodes:
        if isinstance(node, ast.Name):
            node.scope = scopes.get(node.id, f"{file}:0")
        elif isinstance(node, ast.expr):
            node.file = file
        elif isinstance(node, ast.ClassDef):
            name_methods_as_called(node)
    for node, branch in branches.items():
        if isinstance(node, FUNCTIONS):
            add_scope(file, node, scopes)
        elif isinstance(node, ast.If):
            connect(flows_of_condition(node))
        elif branch:
            dormant[branch] += flows_of(node)
        else:
            connect(flows_of(node))
    if isinstance(tree, FUNCTIONS):
        connect(flows_of_function(tree, scope, nodes))


def name_methods_as_called(owner: ast.ClassDef) -> None:
    names = {"__init__": owner.name, "__call__": f"{owner.name}()"}
    for method in owner.body:
        if isinstance(method, FUNCTIONS) and method.name in names:
            method.called_as = names[method.name]


def flows_of_function(
    function: ast.FunctionDef | ast.AsyncFunctionDef, scope: str, nodes: list[ast.AST]
) -> Iterator[Flow]:
    name = getattr(function, "called_as", function.name)
    parameters = [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]
    for at, parameter in enumerate(it.arg for it in parameters if it.arg not in ("self", "cls")):
        yield {f"{name}({at})", f"{name}({parameter})"}, {f"{scope}:{parameter}"}
    is_property = any(name_of(decorator).endswith("property") for decorator in function.decorator_list)
    for node in nodes:
        if isinstance(node, (ast.Return, ast.Yield)) and node.value:
            yield sources(node.value), {f".{name}" if is_property else f"{name}()"}


def flows_of_condition(node: ast.If) -> Iterator[Flow]:
    """Early stopping counts the epochs in which a measurement did not improve."""
    for setting in filter(is_flag_or_counter, [*node.body, *node.orelse]):
        yield sources(node.test) | lines_of(node.test), stored(setting)


def flows_of(node: ast.AST) -> Iterator[Flow]:
    if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
        targets = getattr(node, "targets", None) or [node.target]
        for target in targets:
            parts = getattr(target, "elts", []), getattr(node.value, "elts", [])
            pairs = zip(*parts, strict=True) if len(parts[0]) == len(parts[1]) > 0 else [(target, node.value)]
            yield from ((sources(value), stored(part)) for part, value in pairs)
        if isinstance(node.value, ast.Call):
            yield from flows_of_instance(name_of(targets[0]), name_of(node.value))
    elif isinstance(node, (ast.For, ast.comprehension)):
        # The first item of `enumerate` only counts.
        counts = name_of(node.iter) == "enumerate" and isinstance(node.target, ast.Tuple)
        yield sources(node.iter), stored(node.target.elts[-1] if counts else node.target)
    elif isinstance(node, ast.Call):
        yield from flows_of_arguments(node)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and (kept := keeper(node.value)):
        yield set().union(*map(sources, node.value.args)), {kept}


def flows_of_instance(variable: str, kind: str) -> Iterator[Flow]:
    """Calling the variable calls its class's `__call__`."""
    for at in range(CALL_ARGUMENTS):
        yield {f"{variable}({at})"}, {f"{kind}()({at})"}
    yield {f"{kind}()()"}, {f"{variable}()"}


def flows_of_arguments(call: ast.Call) -> Iterator[Flow]:
    for key, argument in [*enumerate(call.args), *((it.arg, it.value) for it in call.keywords)]:
        yield sources(argument), {f"{name_of(call)}({key})"}
    is_of_torch = isinstance(call.func, ast.Attribute) and name_of(call.func.value) not in ("np", "numpy")
    if name_of(call) in SIZED and is_of_torch:
        size = f"{call.file}:{call.lineno} size"
        sizes[size] = call.file, call.lineno
        yield set().union(*map(sources, call.args)), {size}


def keeper(call: ast.Call) -> str:
    """A call whose result is not used is made for what it changes: `losses.append(x)`, or `stopper(x)`."""
    if isinstance(call.func, ast.Attribute) and call.func.attr in KEEPING:
        return holder(call.func.value) if name_of(call.func.value) != "self" else ""
    return (
        holder(call.func)
        if isinstance(call.func, ast.Name) and not HARMLESS_CALL.fullmatch(call.func.id)
        else ""
    )


def is_flag_or_counter(node: ast.AST) -> bool:
    return isinstance(node, (ast.Assign, ast.AugAssign)) and isinstance(node.value, ast.Constant)
