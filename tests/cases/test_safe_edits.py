"""Whatever `vramscope fix` calls safe keeps a program's exit status and its output.

Each program is a few faults in a row. Each fault has one or two parts that make its edit harder.
The seed decides the combinations. VRAMSCOPE_TEST_SEEDS=N tries N seeds.
"""

import os
import random
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field

import pytest

ENVIRONMENT = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
HEADER = """\
import functools, io, os, tempfile, weakref
import torch
from torch import nn
torch.manual_seed(0)
"""


@dataclass
class Fault:
    """`$slot` is a line of the template that parts fill. A name that ends in `_` gets a number."""

    template: str
    defaults: dict
    parts: dict = field(default_factory=dict)

    def compose(self, chosen, number):
        slots = {slot: [] for slot in re.findall(r"\$(\w+)", self.template)}
        for name in chosen:
            for slot, code in self.parts[name].items():
                slots[slot].append(textwrap.dedent(code).strip())

        def fill(match):
            indent, slot = match.groups()
            code = slots[slot][-1:] if slot in self.defaults else slots[slot]
            return textwrap.indent("\n".join(code) or self.defaults.get(slot, "pass"), indent)

        text = re.sub(r"^( *)\$(\w+)$", fill, textwrap.dedent(self.template), flags=re.MULTILINE)
        return re.sub(r"(?<![.\w])([A-Za-z]\w*[a-z])_\b", rf"\g<1>{number}", text)


NOISY = """
    class Noisy_:
        def __del__(self):
            print("freed")
"""

GRAPH_PARTS = {
    "a number at first": {
        "make": "value_ = 0.5 if step_ < 2 else (torch.rand(512, 512) * weight_).exp().mean()"
    },
    "printed": {"end": "print(kept_)"},
    "printed through an alias": {"end": "other_ = kept_\nprint(f'{[other_]}')"},
    "printed by a closure": {"start": "def show_():\n    print(repr(kept_))", "end": "show_()"},
    "read by a generator": {"start": "lazy_ = (str(kept_) for _ in range(1))", "end": "print(*lazy_)"},
    "a finaliser": {
        "start": NOISY,
        "before": "if step_ == 5:\n    value_.note = Noisy_()",
        "end": "print('last')",
    },
    "a weak reference": {"before": "if step_ == 5:\n    weakref.finalize(value_, print, 'freed')"},
    "reshaped in place": {"after": "if step_ == 23:\n    value_.unsqueeze_(0)"},
    "written in place": {"after": "with torch.no_grad():\n    value_ *= 2"},
    "saved": {
        "end": "file_ = io.BytesIO()\ntorch.save(kept_, file_)\nfile_.seek(0)\nprint(torch.load(file_))"
    },
}

FAULTS = {
    "a list of graphs": Fault(
        """
        weight_, kept_ = torch.rand(512, 512, requires_grad=True), []
        $start
        for step_ in range(24):
            $make
            $before
            kept_.append(value_)
            $after
        $end
        print(f"{sum(kept_).sum():.5f}")
        """,
        {"make": "value_ = (torch.rand(512, 512) * weight_).exp().mean()"},
        {
            **GRAPH_PARTS,
            "asked for its graph": {"end": "print(kept_[3].requires_grad)"},
            "given to einsum": {"end": "print(torch.einsum('i,i', kept_[7].view(-1), kept_[8].view(-1)))"},
            "found by identity": {"end": "print(kept_[-1] is value_)"},
            "a late backward pass": {"end": "kept_[7].sum().backward()\nprint(weight_.grad.sum().item())"},
            "an attribute": {
                "before": "if step_ == 4:\n    value_.label = 'a'",
                "end": "print(kept_[4].label)",
            },
            "shapes": {"end": "print([getattr(item, 'shape', None) for item in kept_])"},
        },
    ),
    "a running sum": Fault(
        """
        class Meter_:
            def __init__(self):
                self.total = 0
            def add(self, value):
                self.total += value
        weight_, meter_ = torch.rand(512, 512, requires_grad=True), Meter_()
        $start
        for step_ in range(24):
            $make
            meter_.add(value_)
        $end
        print(f"{meter_.total:.5f}")
        """,
        {"make": "value_ = (torch.rand(512, 512) * weight_).exp().mean()"},
        {
            "a number at first": GRAPH_PARTS["a number at first"],
            "printed": {"end": "print(meter_.total)"},
            "printed by reflection": {"end": "print(vars(meter_))"},
            "printed by a computed name": {"end": "print(getattr(meter_, 'to' + 'tal'))"},
            "printed by a closure": {"start": "show_ = lambda: print('%s' % meter_.total)", "end": "show_()"},
            "asked for its graph": {"end": "print(meter_.total.grad_fn is None)"},
        },
    ),
    "views": Fault(
        """
        layer_, kept_ = nn.Linear(16, 2048), []
        $start
        with torch.no_grad():
            for step_ in range(24):
                $make
                $before
                kept_.append(hidden_[:, 0])
                $after
        $end
        print(torch.cat([torch.as_tensor(item) for item in kept_]).sum().item())
        """,
        {"make": "hidden_ = layer_(torch.randn(256, 16))"},
        {
            "written in place": {"after": "hidden_.clamp_(0, 1)"},
            "written by an operator": {"after": "hidden_ += 1"},
            "written through an alias": {"before": "other_ = hidden_.t()", "after": "other_.zero_()"},
            "written through NumPy": {"after": "hidden_.numpy()[:] = 1"},
            "written by a closure": {"start": "def wipe_():\n    hidden_.data.mul_(0.5)", "after": "wipe_()"},
            "sorted by NumPy": {"after": "hidden_.numpy().sort()"},
            "written by a changed layer": {
                "start": "relu_ = nn.ReLU()\nrelu_.inplace = True",
                "after": "relu_(hidden_)",
            },
            "written by a library": {"after": "nn.init.ones_(hidden_)"},
            "written by a layer": {"after": "nn.ReLU(True)(hidden_)"},
            "written through the view": {"after": "kept_[-1].zero_()\nprint(hidden_.sum().item())"},
            "written by a hook": {
                "start": "def reset_(*_):\n    if kept_:\n        hidden_.fill_(2)\n"
                "layer_.register_forward_pre_hook(reset_)"
            },
            "an array at first": {
                "make": "hidden_ = torch.randn(256, 2048) if step_ else torch.ones(2, 2).numpy()"
            },
            "its strides": {"end": "print(kept_[-1].stride())"},
            "a weak reference": {"before": "if step_ == 5:\n    weakref.finalize(hidden_, print, 'freed')"},
        },
    ),
    "a stale name": Fault(
        """
        $make
        $start
        weight_ = nn.Parameter(state_["weight"][:64].clone())
        for step_ in range(300):
            $before
            (torch.rand(8, 64) @ weight_).square().mean().backward()
        $end
        print(weight_.grad.sum().item())
        """,
        {"make": "state_ = {'weight': torch.rand(16384, 1024)}"},
        {
            "read by a generator": {
                "start": "rows_ = enumerate(state_['weight'][i] for i in range(300))",
                "before": "next(rows_)",
            },
            "read by a closure": {"start": "size_ = lambda: len(state_)", "end": "print(size_())"},
            "read by a default": {"end": "def size_(state_=state_):\n    return len(state_)\nprint(size_())"},
            "read by a comprehension": {"end": "print([state_ for state_ in state_])"},
            "read by reflection": {"start": "names_ = globals()", "end": "print(len(names_['state_']))"},
            "owns a folder": {
                "make": "state_ = {'weight': torch.rand(16384, 1024), "
                "'folder': tempfile.TemporaryDirectory()}",
                "start": "where_ = state_['folder'].name if len(state_) > 1 else '.'",
                "end": "print(os.path.isdir(where_))",
            },
            "a weak reference": {
                "start": "weak_ = weakref.ref(state_['weight'])",
                "end": "print(weak_() is None)",
            },
            "a finaliser": {
                "start": textwrap.dedent(NOISY) + "state_['note'] = Noisy_()",
                "end": "print('last')",
            },
        },
    ),
    "gradients in evaluation": Fault(
        """
        class Net_(nn.Module):
            def __init__(self):
                super().__init__()
                pairs = [(nn.Linear(16, 16), nn.Tanh()) for _ in range(24)]
                self.layers = nn.Sequential(*[layer for pair in pairs for layer in pair])
            def forward(self, x):
                x = self.layers(x)
                $inside
                return x
            $method
        net_, kept_ = Net_().eval(), []
        $start
        for step_ in range(6):
            out_ = net_(torch.rand(32768, 16)).mean()
            kept_.append(out_)
            $after
        $end
        print(f"{sum(kept_):.6f}")
        """,
        {},
        {
            "asks for the mode": {"inside": "x = x * 2 if torch.is_grad_enabled() else x"},
            "asks its input": {"inside": "x = x + x.requires_grad"},
            "registers a hook": {"inside": "x.register_hook(print)"},
            "keeps a tensor": {"inside": "self.last = x[0, 0]", "end": "print(net_.last)"},
            "a hook": {"start": "net_.register_forward_hook(lambda _, __, out: out + out.requires_grad)"},
            "printed": {"after": "print(out_)"},
            "caches a view": {
                "method": "@functools.cached_property\ndef tied(self):\n    return self.layers[0].weight.t()",
                "inside": "x = x + self.tied[0]",
                "end": "print(net_.tied.requires_grad)",
            },
            "takes a fast path": {
                "start": "block_ = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)\n"
                "encoder_ = nn.TransformerEncoder(block_, 1).eval()",
                "inside": "padding = torch.arange(8).view(2, 4) % 4 > 1\n"
                "x = encoder_(x[:8].view(2, 4, 16), src_key_padding_mask=padding) + x[0]",
            },
        },
    ),
}


def run_before_and_after(tmp_path, script):
    """Returns the edited script, once it is seen to end and print as the original does."""
    (tmp_path / "train.py").write_text(script)

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)

    before = run("vramscope", "run", "--output", "recording", "--", sys.executable, "train.py")
    assert before.returncode == 0, f"{script}\n{before.stderr}"
    fix = run("vramscope", "fix", "recording")
    assert fix.returncode == 0, fix.stderr
    edited = (tmp_path / "train.py").read_text()
    if edited != script:
        after = run(sys.executable, "train.py")
        assert (after.returncode, after.stdout) == (0, before.stdout), (
            f"{edited}\n{fix.stdout}\n{after.stderr}"
        )
    return edited


@pytest.mark.parametrize("seed", range(int(os.environ.get("VRAMSCOPE_TEST_SEEDS", 8))))
def test_safe_edits_keep_status_and_output(tmp_path, seed):
    pick, pieces = random.Random(seed), []
    for number, fault in enumerate(pick.choices(list(FAULTS.values()), k=4)):
        pieces.append(fault.compose(pick.sample(sorted(fault.parts), pick.choice([1, 1, 2])), number))
    run_before_and_after(tmp_path, HEADER + "".join(pieces))


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_alone_is_edited(tmp_path, name):
    script = HEADER + FAULTS[name].compose([], 0)
    assert run_before_and_after(tmp_path, script) != script
