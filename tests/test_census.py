"""What a census reads from memory is what Python and PyTorch would say."""

import json
import sysconfig

import pytest
from recorded import events

JOB = """
import collections, ctypes, json, torch
from torch import nn

def block(index):
    return torch.ones((1 << 18) + index)

class Slotted:
    __slots__ = ["slot"]

class Derived(Slotted):
    __slots__ = []

class Plain:
    def __init__(self):
        self.first, self.second = 1, block(1)

class Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(block(2))
        ctx.extra = block(3)
        return value.sum()

def suspended():
    local = block(4)
    yield

def closure(captured, given):
    return lambda first=0, default=given: captured

def main():
    derived, plain, generator, function = Derived(), Plain(), suspended(), closure(block(5), block(6))
    derived.slot = block(7)
    next(generator)
    weight = torch.ones(4, requires_grad=True)
    custom = Keep.apply(weight)
    indexed = weight[block(8).long()].sum()
    total = (weight[:1] * block(9)).sum()
    for _ in range(5):
        total = total + 1
    recent = collections.deque([[block(10), 0]], maxlen=9)
    checkpoint = {"model": block(11), "shared": block(12)}
    alias, view = checkpoint["model"], block(13)[:4]
    json.hidden = checkpoint["shared"]
    model = nn.Sequential(collections.OrderedDict(head=nn.Linear(2, 3, bias=False))).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    ballast = torch.empty(16 << 20)
    dtypes = {kind for kind in vars(torch).values() if type(kind) is torch.dtype and ".q" not in str(kind)}
    sized = enumerate(dtypes, 100)
    shapes = [torch.empty(16 * size, dtype=torch.uint8).view(dtype) for size, dtype in sized]
    shapes.append(torch.empty(1, 2, 3, 1, 2, 3, 5))
    ctypes.PyDLL(None).vramscope_run_tasks_now(2)
    print(json.dumps({tensor.data_ptr(): f"{tensor.dtype}{list(tensor.shape)}"[6:] for tensor in shapes}))

main()
"""


def words(step):
    ((kind, fields),) = step.items() if isinstance(step, dict) else [(step, {})]
    return " ".join([kind, *map(str, fields.values() if isinstance(fields, dict) else [fields])])


@pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="it has no censuses")
def test_names_shapes_lengths_owners_and_models(record):
    run = record(JOB)
    assert run.status == 0, run.stderr
    (*_, census) = (
        fields for kind, fields in events(run.recording) if kind == "Census" and fields["modules"]
    )
    blocks = [(seen, holding) for holding in census["holdings"] for seen in holding["blocks"]]
    numbered = {seen["size"] // 4 - (1 << 18): (seen, holding) for seen, holding in blocks}

    def path(index):
        found = numbered[index][1]["path"]
        steps = [words(step).partition(" /")[0] for step in found["steps"]]
        return [found["root"]["Local"]["name"], *steps]

    def owners(index):
        number = numbered[index][0]["owners"]
        return number is not None and {name["root"]["Local"]["name"] for name in census["owners"][number]}

    assert path(1) == ["plain", "Attribute second Plain"]
    assert path(2) == ["custom", "Graph  0 KeepBackward saved tensors"]
    assert path(3)[-1] == "Attribute extra KeepBackward"
    assert path(4) == ["generator", "Local local suspended"]
    assert [path(5)[1], path(6)[1]] == ["Closure captured <lambda>", "Closure default <lambda>"]
    assert path(7) == ["derived", "Attribute slot Derived"]
    assert path((1 << 18) + 16) == ["indexed", "Graph SumBackward0 1 IndexBackward0 saved indices"]
    assert path(9) == ["total", "Graph AddBackward0 5 MulBackward0 saved other"]
    assert numbered[10][1]["lengths"] == [{"items": 1, "bound": 9}, {"items": 2, "bound": None}]
    assert [owners(index) for index in (9, 11, 12, 13)] == [
        {"total"},
        {"checkpoint", "alias"},
        False,
        {"view"},
    ]
    assert numbered[13][0]["viewed"] == 16

    shapes = json.loads(run.stdout)
    assert {
        str(seen["address"]): seen["shape"] for seen, _ in blocks if str(seen["address"]) in shapes
    } == shapes
    model, head = census["modules"]
    assert (model["name"], model["class"], model["training"]) == ("model", "Sequential", False)
    assert (head["name"], head["parent"]) == ("head", model["address"])
    assert [(weight["dims"], weight["requires_grad"]) for weight in head["parameters"]] == [([3, 2], True)]
    (optimizer,) = census["optimizer_settings"]
    assert {("lr", "0.5"), ("nesterov", "False"), ("foreach", "None")} < set(
        map(tuple, optimizer["settings"])
    )


@pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="it has no censuses")
def test_what_an_emptied_ctx_leaves_behind_is_not_taken_for_its_tensors(record):
    # A backward pass empties each list, and leaves the addresses of live tensors in its spare room.
    run = record("""
        import ctypes, torch

        class Keep(torch.autograd.Function):
            @staticmethod
            def forward(ctx, value, saved):
                ctx.save_for_backward(saved)
                return value.sum()

            @staticmethod
            def backward(ctx, gradient):
                return gradient.expand(4), None

        weight = torch.ones(4, requires_grad=True)
        used = [Keep.apply(weight * 2, weight) for _ in range(200)]
        (first := sum(used)).backward()
        ballast = torch.empty(16 << 20)
        ctypes.PyDLL(None).vramscope_run_tasks_now(2)
        unused = Keep.apply(weight, torch.ones(300_001))
        ctypes.PyDLL(None).vramscope_run_tasks_now(2)
    """)
    assert run.status == 0, run.stderr
    *_, census = (fields for kind, fields in events(run.recording) if kind == "Census")
    (path,) = (
        holding["path"]
        for holding in census["holdings"]
        if any(seen["size"] == 4 * 300_001 for seen in holding["blocks"])
    )
    assert [words(step) for step in path["steps"]] == ["Graph  0 KeepBackward saved tensors"]
