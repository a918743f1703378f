"""Attaches to a busy job at seeded moments, and kills `attach` in half of them. The job must not notice.

VRAMSCOPE_TEST_ATTACHES sets how many. With `-s`, the job's longest pause is printed.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from attaching import HERE, running

ATTACHES = int(os.environ.get("VRAMSCOPE_TEST_ATTACHES", 12))


def states(pid):
    """Each thread's state, and its tracer."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            fields = dict(line.split(":", 1) for line in (thread / "status").read_text().splitlines())
            yield fields["State"].split()[0], int(fields["TracerPid"])


def is_at_work(pid, attach):
    return any(tracer for _, tracer in states(pid)) or attach.poll() is not None


def test_the_job_is_never_harmed(tmp_path):
    chance, errors = random.Random(16), tmp_path / "errors"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", HERE / "busy_job.py"]
    with errors.open("w") as stderr, running(command, tmp_path, stderr=stderr) as job:
        for number in range(ATTACHES):
            time.sleep(chance.uniform(0, 0.1))
            command = ["vramscope", "attach", str(job.pid), "--for", f"{chance.uniform(0, 0.3):.3f}"]
            with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as attach:
                if number % 4 == 1:
                    time.sleep(chance.uniform(0, 0.7) ** 2)
                # A moment that is drawn blindly would seldom fall in the millisecond of tracing.
                while number % 4 == 3 and not is_at_work(job.pid, attach):
                    pass
                if number % 2:
                    attach.kill()
                text = attach.communicate()[1]
            assert job.poll() is None, errors.read_text()
            assert number % 2 or (attach.returncode, "no problems so far" in text) == (0, True), text
            assert not any(state in "Tt" or tracer for state, tracer in states(job.pid))
        outcome = json.loads(job.communicate()[0])
    print(outcome)
    assert (job.returncode, errors.read_text()) == (0, "")
    assert set(outcome["rounds"]) == {"epoch", "arithmetic", "signalling", "sleeping"}
