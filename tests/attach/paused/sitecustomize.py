"""Holds train.py in mid-run, the second time that it comes to one of the lines in `PAUSE_AT`, until stdin has a line."""

import os
import select
import sys
from collections import Counter

lines, visits = {int(line) for line in os.environ.pop("PAUSE_AT", "").split()}, Counter()


def on_line(frame, event, _):
    if event == "line" and frame.f_lineno in lines:
        visits[frame.f_lineno] += 1
        if visits[frame.f_lineno] == 2:
            lines.clear()
            sys.settrace(None)
            print("paused", flush=True)
            while not select.select([sys.stdin], [], [], 0.01)[0]:
                pass
    return on_line if lines else None


if lines:
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.endswith("train.py") else None)
