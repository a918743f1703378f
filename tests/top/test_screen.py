"""The live screen, in a real terminal. Its exact layout is tested by the snapshots in crates/top."""

import os
import re
import shutil
import subprocess

import pytest

from .machine import Terminal, ask

pytestmark = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
COLOUR = re.compile(r"\x1b\[(\d+;)*(3[0-8]|9[0-7])[;m]")


def test_keys_growth_and_a_resize(machine):
    machine.simulate("--gpus=2")
    small, large = machine.hold("0:600"), machine.hold("0:4000")
    with Terminal(machine, "env -u NO_COLOR vramscope top") as terminal:

        def order():
            listed = re.findall(r"^. *(\d+) .*holder", terminal("capture-pane", "-p"), re.MULTILINE)
            return [int(pid) for pid in listed]

        terminal.wait_for("4600 / 16384 MiB", "GPU 1", "sort: memory")
        assert order() == [large.pid, small.pid]
        assert COLOUR.search(terminal("capture-pane", "-pe"))

        ask(small, "0:250")
        terminal.wait_for("4850 / 16384 MiB", "+250")
        terminal.press("s")
        terminal.wait_for("sort: growth")
        assert order() == [small.pid, large.pid]

        terminal.press("Down", "Enter")
        terminal.wait_for(f"holder.py, pid {small.pid}", "850 MiB on GPU 0")
        terminal.press("r")
        terminal.wait_for(f"Release the idle memory of pid {small.pid}?")
        terminal.press("y")
        terminal.wait_for("it is not recorded")
        terminal.press("Left")

        for width, height in (30, 6), (140, 40):
            terminal("resize-window", "-x", str(width), "-y", str(height))
            lines = terminal.wait_for(" q quit  Enter", ">").splitlines()
            assert len(lines) == height
        terminal.wait_for("\n" * 30 + " q quit")

        large.kill()
        terminal.wait_for(" 850 / 16384 MiB")
        terminal.press("q")
        assert "GPU" not in terminal.wait_for("restored 0")


@pytest.mark.parametrize("ending", ["Ctrl-C", "SIGTERM"])
def test_without_colour_and_ended_abruptly(machine, ending):
    machine.simulate().hold("0:15000")
    with Terminal(machine, "NO_COLOR=1 sh -c 'echo $$ > pid; exec vramscope top'") as terminal:
        terminal.wait_for(">GPU 0", "15000 / 16384 MiB")
        assert not COLOUR.search(terminal("capture-pane", "-pe"))
        if ending == "Ctrl-C":
            terminal.press("C-c")
        else:
            machine.start("sh", "-c", "kill $(cat pid)").wait()
        terminal.wait_for("restored 0")


def test_it_ends_when_its_terminal_has_gone_though_no_signal_says_so(machine):
    ours, theirs = os.openpty()
    environment = machine.simulate().environment | {"TERM": "xterm"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(["vramscope", "top"], env=environment, start_new_session=True, **streams) as top:
        os.close(theirs)
        os.read(ours, 1)
        os.close(ours)
        try:
            assert top.wait(20) in (0, 2)
        finally:
            top.kill()


def test_attach_takes_over_the_terminal(machine):
    holder = machine.simulate().hold("0:600")
    with Terminal(machine, "vramscope top") as terminal:
        terminal.wait_for("holder.py")
        terminal.press("Down", "a")
        terminal.wait_for(f"watch pid {holder.pid}?")
        terminal.press("y")
        assert "sort: " not in terminal.wait_for("has not imported PyTorch", "restored 2")
