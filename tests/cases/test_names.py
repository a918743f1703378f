"""Facts decide a verdict, and names do not. renaming.rs in crates/wording tries every kept recording."""

import os
import sys

CPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}

SIMULATION = """\
import torch
import stencil

frames = []


def forward(field):
    for _ in range(40):
        field = stencil.smooth(field)
        frames.append(field)


forward(torch.eye(1024))
"""


def test_a_folder_is_installed_by_what_it_holds(record, tmp_path):
    own, installed = tmp_path / "ml-packages/site-packages/torch/nn", tmp_path / "vendor"
    own.mkdir(parents=True)
    (own / "train.py").write_text(SIMULATION)
    (installed / "stencil-1.0.dist-info").mkdir(parents=True)
    (installed / "stencil.py").write_text("def smooth(field):\n    return field.roll(1, 0)\n")
    search_path = os.pathsep.join([str(installed), *filter(None, [os.environ.get("PYTHONPATH")])])

    run = record([sys.executable, own / "train.py"], env=CPU | {"PYTHONPATH": search_path})

    (alarm,) = run.alarms
    assert (alarm["kind"], alarm["holder"]) == ("tensor-accumulation", "frames[*] (global)")
    lines = [(location["file"], location["line"]) for location in alarm["locations"]]
    assert lines[:2] == [(str(own / "train.py"), 9), (str(own / "train.py"), 10)]


def test_a_modules_forward_is_its_call_even_when_called_directly(record):
    job = """\
        import torch

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(12))

            def forward(self, x):
                for layer in self.layers:
                    x = x + layer(x).relu()
                return x

        model = Net().eval()
        for _ in range(3):
            score = model.forward(torch.randn(4096, 256)).mean().item()
        """
    (alarm,) = record(job, env=CPU).alarms
    assert (alarm["kind"], alarm["locations"][0]["line"]) == ("grad-in-eval", 15)
    assert "no_grad" in alarm["edits"][0]["text"]
