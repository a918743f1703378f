"""No method of the job's classes is called, and no mode hears of anything."""

import collections

import torch
from forcing import censuses, device
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

calls = []


def watched(*bases, **keywords):
    """A subclass whose every special method, and whose metaclass's, leaves a mark."""

    def marking(name, base):
        return lambda *arguments: (calls.append(name), getattr(base, name)(*arguments))[1]

    names = "__getattribute__ __eq__ __hash__ __len__ __iter__ __getitem__ __repr__ __str__ __dir__ __index__"
    methods = lambda base: {name: marking(name, base) for name in names.split() if getattr(base, name, None)}  # noqa: E731
    return type("Meta", (type,), methods(type))("frame", bases, methods(bases[0]) | keywords)


class Dispatching(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, *_, **__):
        calls.append(str(function))
        return NotImplemented


class Overriding(torch.Tensor):
    grad = grad_fn = shape = property(lambda _: calls.append("property"))

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        calls.append(str(function))
        return super().__torch_function__(function, types, arguments, keywords)


class FunctionLog(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), keywords=None):
        calls.append(function.__name__)
        return function(*arguments, **keywords or {})


class DispatchLog(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
        calls.append(str(function))
        return function(*arguments, **keywords or {})


def tensor():
    return torch.ones(1 << 16, device=device, requires_grad=True)


kept = [watched(base)([tensor()]) for base in (list, tuple, set, collections.deque)]
kept += [
    watched(dict)({watched(str)("_modules"): tensor(), watched(int)(1): tensor()}),
    watched(torch.nn.Linear)(2, 2),
]
kept += [watched(object)(), watched(object, __slots__=["value"])()]
kept[-1].value, kept[-2].value = tensor(), tensor()
kept += [torch.Tensor._make_subclass(Dispatching, tensor(), dispatch_sizes_strides_policy="sizes")]
kept += [(tensor() * 2).as_subclass(Overriding), torch.ones(8, 8).to_sparse(), torch.ones(8, device="meta")]
with DispatchLog():
    tensor().sin()
calls.clear()
with censuses(gap=4), FunctionLog(), DispatchLog():
    result = (tensor() * 3).sin().sum()
print(calls)
