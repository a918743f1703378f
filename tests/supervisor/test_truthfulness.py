"""The verdict says what became of the job, quotes only what ran, and keeps the user's code private."""

import os
import re
import resource
import stat
import subprocess
import sys
import textwrap

import pytest

NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"


def quoted(run):
    uses = [use for process in run.report["processes"] for use in process["devices"]]
    return [line["location"]["source"] for use in uses for line in use["peak_lines"]]


@pytest.mark.parametrize(
    ("ending", "words", "signal"),
    [
        ("ctypes.string_at(0)", "died of SIGSEGV", "SIGSEGV"),
        ("sys.exit(139)", "failed with status 139", None),
    ],
)
def test_a_failed_job_gets_no_all_clear(record, prelude, ending, words, signal):
    run = record(prelude + NO_CORE + f"c10.churn(1); {ending}")
    later = subprocess.run(["vramscope", "report", run.recording], capture_output=True, text=True).stdout
    for text in (run.stderr, later):
        assert f"the job {words}; the recording shows no cause" in text
        assert "no problems" not in text
    assert (run.report["job"]["exit_status"], run.report["job"]["signal"]) == (139, signal)


def test_a_crashed_child_is_named_though_the_job_succeeds(record, prelude):
    job = """
        import subprocess
        c10.churn(1)
        if (child := os.fork()) == 0:
            c10.churn(1)
            os.abort()
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        print(child)
        while b"died of" not in subprocess.check_output(["vramscope", "report", "recording-0"]):
            pass
    """
    run = record(prelude + NO_CORE + textwrap.dedent(job), timeout=120)
    assert run.status == 0
    assert any(f"(pid {int(run.stdout)}) died of SIGABRT" in notice for notice in run.report["notices"])


def test_a_ring_that_cannot_be_made_is_the_reason_given(record, prelude):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))

    run = record(prelude + "c10.churn(1); print(os.getpid())", preexec_fn=small_files)
    (notice,) = run.report["notices"]
    assert run.status == 0
    assert notice.startswith(f"nothing was recorded in pid {int(run.stdout)}: the limit on file sizes")


@pytest.mark.parametrize(
    "edit",
    [
        "open(__file__, 'w').write('wrong()\\n' * 9)",
        "os.replace('older.py', __file__)",
    ],
)
def test_a_file_that_changed_before_it_was_read_is_not_quoted(record, prelude, tmp_path, edit):
    (tmp_path / "older.py").write_text("wrong()\n" * 9)
    run = record(prelude + f"import time; time.sleep(0.05)\n{edit}\nc10.take(4096)")
    assert quoted(run) == [None]
    assert any("train.py changed after the job started" in notice for notice in run.report["notices"])


AWAIT_SOURCE = """
import subprocess
c10.take(4096)
while b"c10.take" not in subprocess.check_output(["vramscope", "report", "recording-0", "--json", "-"]):
    pass
"""


def test_a_file_that_changes_later_is_quoted_as_it_ran(record, prelude):
    edit = "open(__file__, 'w').write('wrong()\\n' * 9)\n"
    # The child stays until the supervisor has seen that it is a fork.
    fork = "if os.fork(): os.wait(); sys.exit()" + AWAIT_SOURCE.replace('b"c10.take"', 'b": 8192"')
    run = record(prelude + AWAIT_SOURCE + edit + fork.replace("4096", "8192"), timeout=120)
    assert quoted(run) == ["c10.take(4096)", "c10.take(8192)"]
    assert any("train.py changed after the job loaded it" in notice for notice in run.report["notices"])


def test_two_versions_of_a_file_are_not_mixed(record, prelude):
    second = prelude + "\n\nc10.take(8192)"
    again = f"open(__file__, 'w').write({second!r}); subprocess.run([sys.executable, __file__])"
    assert quoted(record(prelude + AWAIT_SOURCE + again, timeout=120)) == [None, None]


@pytest.mark.parametrize(("options", "modes"), [([], {0o700, 0o600}), (["--share"], {0o755, 0o644})])
def test_a_recording_is_its_owners_unless_shared(record, options, modes):
    run = record([sys.executable, "-c", ""], options=options, preexec_fn=lambda: os.umask(0o022))
    assert {stat.S_IMODE(path.stat().st_mode) for path in [run.recording, *run.recording.rglob("*")]} == modes


def test_the_table_has_the_lines_of_the_tensors_peak_when_the_card_is_fullest_of_cache(record):
    job = """
        import torch
        large = torch.empty(1000 << 18, device="cuda")
        del large
        with torch.cuda.stream(torch.cuda.Stream()):
            small = torch.empty(100 << 18, device="cuda")
    """
    table = record(job, gpus=1).stderr
    assert re.search(
        r"1000 MiB +live tensors at their own peak.*\n +1000 MiB +other tensors +train.py:3", table
    )


def test_a_mapping_that_fails_hides_no_later_event(record):
    job = """
        import contextlib, torch
        shared = torch.UntypedStorage._new_shared(8 << 20)
        with contextlib.suppress(RuntimeError):
            torch.UntypedStorage.from_file("missing", False, 4096)
        del shared
        shared = torch.UntypedStorage._new_shared(16 << 20)
    """
    assert record(job).use("cpu")["peak_shared_bytes"] == 16 << 20
