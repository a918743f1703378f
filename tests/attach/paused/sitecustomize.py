"""Holds train.py the second time that it comes to a line in `PAUSE_AT`, until stdin has a line."""

import os
import select
import sys
import threading
from collections import Counter

lines, visits = {int(line) for line in os.environ.pop("PAUSE_AT", "").split()}, Counter()
# The program's other threads wait too.
turn = threading.RLock()


def on_line(frame, event, _):
    with turn:
        if event == "line" and frame.f_lineno in lines:
            visits[frame.f_lineno] += 1
            if visits[frame.f_lineno] == 2:
                lines.clear()
                print("paused", flush=True)
                while not select.select([sys.stdin], [], [], 0.01)[0]:
                    pass
    return on_line if lines else sys.settrace(None)


def on_call(frame, *_):
    return on_line if frame.f_code.co_filename.endswith("train.py") else None


if lines:
    sys.settrace(on_call)
    threading.settrace(on_call)
