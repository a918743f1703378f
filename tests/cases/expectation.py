"""What a test program says about itself, and the comparison of that with a verdict.

A program's docstring ends in `label: value` lines. They are model-labelled. `a|b` means either.

    kind       The kind of its one alarm. `none` is a healthy program, which has no `--fixed` twin.
    runs-on    `any` (the default): CPU tensors or a GPU. `cpu`: the CPU alone. `gpu`: a GPU, real or not.
    simulator  Options of `vramscope-sim`, for a program that only runs there. `gpus` says how many.
    holder     A name in the holder's path.
    says       Words that the fix uses, with commas between them.
    avoids     Words that the fix does not use.
    mib        The range of the finding's bytes.
    device     Where the finding is, if not on the first device.
    edit       `safe` or `unsafe`, if the alarm comes with an edit. The edited program must be healthy.
    exit       The faulty program's exit status, if not 0.

One of the lines that end in `# blamed` is among the alarm's first three locations.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from recorded import has_source

BLAME = "  # blamed"
LABELS = {"kind", "runs-on", "simulator", "gpus", "holder", "says", "avoids", "mib", "device", "edit", "exit"}

# With any of these, no kept recording stands in for a run.
LIVE = {"VRAMSCOPE_TEST_ALL", "VRAMSCOPE_TEST_GPU", "VRAMSCOPE_KEEP"}


class Program:
    def __init__(self, path):
        source = path.read_text()
        docstring = ast.parse(source).body[0]
        lines = source.splitlines()
        self.name = path.stem
        self.labels = dict(re.findall(r"^([a-z-]+): (.+)$", docstring.value.value, re.MULTILINE))
        assert set(self.labels) <= LABELS, f"{path} has an unknown label"
        self.blamed = {number for number, line in enumerate(lines, 1) if line.endswith(BLAME)}
        # vramscope reads the source, so the answers are taken out. Line numbers stay.
        code = [line.removesuffix(BLAME) for line in lines[docstring.end_lineno :]]
        self.script = "\n" * docstring.end_lineno + "\n".join(code) + "\n"

    @property
    def faulty(self):
        return self.labels["kind"] != "none"

    def _folder(self, fixed):
        return Path(__file__).with_name("kept") / (f"{self.name}_fixed" if fixed else self.name)

    def kept(self, *, fixed=False):
        """A recording of the program as it now reads, which spares a test the start of PyTorch."""
        folder = self._folder(fixed)
        return folder if LIVE.isdisjoint(os.environ) and has_source(folder, self.script) else None

    def keep(self, run, *, fixed=False):
        """Under `scripts/renew-verdicts --record`, puts the recording in kept/, without local paths."""
        if tool := os.environ.get("VRAMSCOPE_KEEP"):
            kept = self._folder(fixed)
            shutil.rmtree(kept, ignore_errors=True)
            kept.parent.mkdir(exist_ok=True)
            places = {run.recording.parent: "/job", sys.prefix: "/venv", sys.base_prefix: "/usr"}
            places |= {Path(sys.prefix).resolve(): "/venv", Path(__file__).parents[2]: "/vramscope"}
            subprocess.run(
                [tool, run.recording, kept, *(f"{old}={new}" for old, new in places.items())], check=True
            )

    def check_diagnosis(self, run, first_device):
        _fail_on(list(self._mistakes(run, first_device)), run)

    def _mistakes(self, run, first_device):
        if run.status != int(self.labels.get("exit", 0)):
            yield f"the exit status is {run.status}"
        if not run.alarms:
            yield f"no alarm, where {self.labels['kind']} is true"
            return
        alarm, *others = run.alarms
        if others:
            yield f"one cause gave further alarms: {[other['kind'] for other in others]}"
        if alarm["kind"] not in self.labels["kind"].split("|"):
            yield f"the kind is {alarm['kind']}, not {self.labels['kind']}"
        if alarm["device"] != (device := self.labels.get("device", first_device)):
            yield f"the device is {alarm['device']}, not {device}"
        if "mib" in self.labels:
            low, high = map(int, self.labels["mib"].split("-"))
            if not low <= (mib := (alarm["bytes"] or 0) >> 20) <= high:
                yield f"the size is {mib} MiB, not {low} to {high}"
        lines = {place["line"] for place in alarm["locations"][:3] if Path(place["file"]).name == "train.py"}
        if self.blamed and not lines & self.blamed:
            yield f"the lines are {sorted(lines)}, and none of {sorted(self.blamed)}"
        holder = self.labels.get("holder")
        if holder and not re.search(rf"\b({holder})\b", alarm["holder"] or ""):
            yield f"the holder is {alarm['holder']!r}, not {holder}"
        if alarm["applicability"] != (edit := self.labels.get("edit")):
            yield f"the edit is {alarm['applicability']}, not {edit}"
        yield from self._mistakes_in_fix((alarm["fix"] or "").lower())

    def _mistakes_in_fix(self, fix):
        if not fix:
            yield "there is no fix"
        for choices in self._words("says"):
            if not any(word in fix for word in choices.split("|")):
                yield f"the fix does not say {choices}"
        for word in self._words("avoids"):
            if word in fix:
                yield f"the fix says {word}, which does not help"

    def _words(self, label):
        return [word.strip() for word in self.labels.get(label, "").lower().split(",") if word]


def check_healthy(run):
    mistakes = [f"false alarm: {alarm['kind']}" for alarm in run.alarms]
    if run.status:
        mistakes.append(f"the exit status is {run.status}")
    _fail_on(mistakes, run)


def _fail_on(mistakes, run):
    if not any(use["allocations"] for process in run.report["processes"] for use in process["devices"]):
        mistakes.append("no allocation was recorded")
    if mistakes:
        raise AssertionError(f"{'; '.join(mistakes)}\nrecording: {run.recording}\n\n{run.stderr[-5000:]}")
