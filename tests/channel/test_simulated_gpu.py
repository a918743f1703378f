"""Who may use a GPU slot. Simulated GPUs hold no values, so what is copied is not checked here."""

import subprocess
import sys

JOB = """
import multiprocessing, os, pickle, signal, sys, torch, vramscope
from vramscope._channel import Deadline

def die_with_a_slot(channel, pipe):
    deadline = Deadline(None)
    lease = channel._open_link(deadline).endpoint.begin_send(deadline)
    if os.fork() == 0:
        pipe.recv()
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)

def can_send(channel, timeout):
    try:
        return bool(channel._link.endpoint.begin_send(Deadline(timeout)))
    except TimeoutError:
        return False

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    with vramscope.Channel([torch.empty(8)], slots=1, device="cuda") as channel:
        sender = context.Process(target=die_with_a_slot, args=(channel, there))
        sender.start()
        sender.join()
        print(sender.exitcode, can_send(channel, 3))
        here.send("exit")
        print(can_send(channel, 60))
"""


def test_a_killed_senders_slot_is_withheld_for_as_long_as_its_forked_child_lives(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    output = subprocess.check_output(
        ["vramscope-sim", "--", sys.executable, "job.py"], cwd=tmp_path, text=True
    )
    assert output == "-9 False\nTrue\n"
