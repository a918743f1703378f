import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import vramscope
from torch.fx.experimental.proxy_tensor import make_fx

CASES = Path(__file__).with_name("leak_cases.py")


@pytest.mark.parametrize(
    ("device", "machine"),
    [("cpu", []), ("cuda:1", ["vramscope-sim", "--gpus", "2", "--"])],
    ids=["cpu", "gpu"],
)
def test_every_case_gets_its_verdict(device, machine):
    verdicts = json.loads(subprocess.check_output([*machine, sys.executable, CASES, device]))
    assert verdicts
    for name, (expected, message) in verdicts.items():
        if expected is None:
            assert message is None, name
        else:
            assert re.search(expected, message or ""), (name, message)
            assert message.splitlines()[0].endswith(f" on {device}"), (name, message)


def test_an_exception_passes_through_unchecked():
    kept = []

    @vramscope.no_leaks()
    def fails():
        kept.append(torch.ones(10))
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        fails()
    assert caught.value.__context__ is None


def test_graphs_are_left_alone_during_a_backward_pass():
    seen = []

    def hook(_):
        seen.append(vramscope.holders())
        with pytest.raises(RuntimeError, match="put it around the call to backward"), vramscope.no_leaks():
            pass

    weight = torch.ones(4, requires_grad=True)
    weight.register_hook(hook)
    weight.sum().backward()
    assert "A backward pass is running" in seen[0].notices[0]


def test_another_threads_backward_pass_is_waited_for():
    inside, may_finish, finished = threading.Event(), threading.Event(), []

    def hook(_):
        inside.set()
        may_finish.wait()
        finished.append(True)

    weight = torch.ones(4, requires_grad=True)
    weight.register_hook(hook)
    thread = threading.Thread(target=weight.sum().backward)
    thread.start()
    inside.wait()
    threading.Timer(0.2, may_finish.set).start()
    assert not vramscope.holders().notices
    assert finished
    thread.join()


def test_the_search_is_seen_by_no_tracer_or_subclass():
    calls = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            calls.append(function)
            return super().__torch_function__(function, types, arguments, keywords)

    def searching(value):
        with vramscope.no_leaks():
            assert any("unrelated" in holder.path for holder in vramscope.holders(1000))
        return value * 2

    def nodes(function):
        found = [node.target for node in make_fx(function)(torch.ones(3)).graph.nodes if node.args]
        # PyTorch 2.16 has no TorchScript tracer.
        if hasattr(torch.jit, "trace"):
            graph = torch.jit.trace(function, torch.ones(3), check_trace=False).graph
            found += [node.kind() for node in graph.nodes()]
        return found

    unrelated = (torch.ones(1 << 16, requires_grad=True) * 2).as_subclass(Watched)
    calls.clear()
    assert nodes(searching) == nodes(lambda value: value * 2)
    assert calls == []
    del unrelated
