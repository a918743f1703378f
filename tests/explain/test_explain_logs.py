"""The first failure is found among its echoes, and the user's line in its traceback."""

import itertools

import pytest
from explaining import TRACEBACK, alarm, alarms, oom, place, prefixed, report

OTHER_TRACEBACK = TRACEBACK.replace("net.py", "sync.py")
PRODUCER = (
    "[W CudaIPCTypes.cpp:16] Producer process has been terminated before all shared CUDA tensors released.\n"
)


def interleaved(*texts):
    rows = itertools.zip_longest(*(text.splitlines(keepends=True) for text in texts), fillvalue="")
    return "".join(itertools.chain.from_iterable(rows))


@pytest.mark.parametrize(
    "prefix",
    [
        "[rank{}]: ",
        "[default{}]:",
        " {}: ",
        "[1,{}]<stderr>:",
        "(Worker rank={} pid=5) ERROR 01-02 03:04:05 [w.py:6] ",
    ],
)
def test_interleaved_ranks_keep_their_own_tracebacks(prefix):
    first = prefixed(prefix.format(3), TRACEBACK + oom(live=11, idle=4))
    echo = prefixed(prefix.format(0), OTHER_TRACEBACK + "RuntimeError: CUDA error: out of memory\n")
    finding = alarm(interleaved(first, echo) + PRODUCER)
    assert (finding["kind"], place(finding)) == ("fragmentation", ("/home/ada/net.py", 41))
    assert finding["summary"].startswith("rank 3 ")


def test_ranks_that_fail_alike_make_one_finding():
    finding = alarm(interleaved(*(prefixed(f"[rank{n}]: ", TRACEBACK + oom(gpu=n)) for n in (2, 0, 1))))
    assert finding["device"] == "gpu:2"
    assert "ranks 0, 1 and 2 failed in this way" in finding["details"]


def test_a_message_cut_short_does_not_take_the_next_ones_figures():
    cut = "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 64.00 MiB. GPU \n"
    finding = alarm(cut + oom())
    assert (finding["device"], finding["figures"]["requested_bytes"]) == ("gpu:1", 512 << 20)
    assert any(detail.startswith("just before it") and "64 MiB" in detail for detail in finding["details"])


def test_a_caught_failure_gives_way_to_the_fatal_one():
    caught = "WARNING: skipping batch: " + oom(request=40, free=14, live=1)
    assert alarm(caught + TRACEBACK + oom())["kind"] == "oom-capacity"
    assert alarm(caught)["severity"] == "warning"


IN_HANDLER = 'Traceback (most recent call last):\n  File "/home/ada/fit.py", line 3, in attempt\n    net(x)\n'
PROGRESS = "Epoch 1 loss 0.3\nEpoch 2 loss 0.2\n"
MISSING_FILE = TRACEBACK + "FileNotFoundError: [Errno 2] No such file or directory: 'out/x'\n"
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"


@pytest.mark.parametrize(
    ("text", "severity"),
    [
        (TRACEBACK + oom() + "Batch size 64 failed, trying 32\n" + PROGRESS + MISSING_FILE, "warning"),
        (TRACEBACK + oom() + "Out of memory, halving the batch\n" + PROGRESS, "warning"),
        (IN_HANDLER + oom() + PROGRESS + MISSING_FILE, "warning"),
        # Buffered output is written as a process dies.
        (TRACEBACK + oom() + PROGRESS, "error"),
        (IN_HANDLER + oom() + PROGRESS, "error"),
        (TRACEBACK + oom() + PROGRESS + MISSING_FILE, "error"),
        (IN_HANDLER + oom() + CHAINED + MISSING_FILE + PROGRESS, "error"),
    ],
    ids=range(7),
)
def test_a_job_that_went_on_did_not_die_of_it(text, severity):
    finding = alarm(text)
    details = " ".join(finding["details"])
    assert (finding["severity"], "went on" in details) == (severity, severity == "warning")
    assert ("FileNotFoundError was raised later" in details) == (MISSING_FILE in text)


@pytest.mark.parametrize(
    ("line", "is_failure"),
    [
        ('config: {"retry_on": ["CUDA error: out of memory"], "lr": 0.1}', False),
        ("Namespace(transient=['timeout', 'CUDA out of memory', 'CUBLAS_STATUS_ALLOC_FAILED'])", False),
        ('+ python fit.py --retry-on "CUDA error: out of memory"', False),
        ('settings: {"oom_pattern": "Error: not enough memory"}', False),
        ('{"retry_on": ["CUDA error: out of memory"], "lr": 0.1}', False),
        ('  "oom_pattern": "CUDA error: out of memory",', False),
        ('{"retry_on": "timeout", "error": "RuntimeError: CUDA error: out of memory"}', True),
        ('{"level": "error", "message": "CUDA error: out of memory"}', True),
        ('{"errors": ["CUDA error: out of memory"]}', True),
        ("trial 3: RuntimeError('CUDA error: out of memory')", True),
    ],
)
def test_a_setting_that_quotes_a_message_is_no_failure(line, is_failure):
    assert bool(alarms(f"{line}\nEpoch 1\nDone\n")) == is_failure


def test_a_kill_is_confirmed_by_the_scheduler():
    died = TRACEBACK + "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly\n"
    finding = alarm(died + "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=5.batch\n")
    assert (finding["kind"], place(finding)) == ("oom-host", ("/home/ada/net.py", 41))


def test_a_worker_that_crashed_did_not_run_out_of_memory():
    died = TRACEBACK + "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly\n"
    assert alarms("DataLoader worker (pid 7) is killed by signal: Segmentation fault.\n" + died) == []
    assert "KeyError was raised shortly before" in alarm(TRACEBACK + "KeyError: 1\n" + died)["details"][-1]


def test_a_device_assertion_explains_a_cublas_failure():
    assertion = "Indexing.cu:1: indexSelect: block: [1,0,0], thread: [2,0,0] Assertion `i < n` failed.\n"
    failure = (
        TRACEBACK + "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate`\n"
    )
    for text in (assertion + failure, failure + assertion):
        [finding] = report(text)["findings"]
        assert finding["severity"] == "note"
        assert "not a lack of memory" in finding["summary"]


def test_the_producer_warning_is_a_finding_only_without_a_crash():
    assert alarm(PRODUCER)["kind"] == "ipc-producer-exit"
    assert alarms(TRACEBACK + "KeyError: 'label'\n" + PRODUCER) == []


def test_an_earlier_exceptions_traceback_is_not_borrowed():
    assert alarm(TRACEBACK + "KeyError: 'label'\n" + oom())["locations"] == []


TRACEBACKS = {
    "IPython 7": """\
OutOfMemoryError                          Traceback (most recent call last)
/home/ada/net.py in forward(self, x)
     40         keys = self.keys(x)
---> 41         scores = attend(keys)
     42         return scores

/usr/local/lib/python3.7/dist-packages/torch/nn/functional.py in softmax(input)
-> 1888         ret = input.softmax(dim)

""",
    "IPython 8": """\
Cell In[4], line 2
----> 2 fit(model)

File /home/ada/net.py:41, in Net.forward(self, x)
     40 keys = self.keys(x)
---> 41 scores = attend(keys)

""",
    "rich": """\
╭──────────── Traceback (most recent call last) ────────────╮
│ /home/ada/net.py:41 in forward                            │
│                                                           │
│   40 │   │   keys = self.keys(x)                          │
│ ❱ 41 │   │   scores = attend(keys)                        │
╰───────────────────────────────────────────────────────────╯
""",
    "pytest": "/home/ada/net.py:41: in forward\n    scores = attend(keys)\nE   ",
    "a replica with no line of the user's": """\
Traceback (most recent call last):
  File "/home/ada/net.py", line 41, in forward
    scores = attend(keys)
torch.OutOfMemoryError: Caught OutOfMemoryError in replica 0 on device 0.
Original Traceback (most recent call last):
  File "/env/site-packages/torch/nn/parallel/parallel_apply.py", line 85, in _worker
    output = module(*input)
""",
    "an unknown prefix": '@job 7@   File "/home/ada/net.py", line 41, in forward\n'
    "@job 7@     scores = attend(keys)\n",
}


@pytest.mark.parametrize("traceback", TRACEBACKS.values(), ids=TRACEBACKS)
def test_the_users_line_is_found_in_each_style(traceback):
    finding = alarm(traceback + oom())
    assert place(finding) == ("/home/ada/net.py", 41)
    assert finding["locations"][0]["source"] == "scores = attend(keys)"


def test_a_file_for_each_rank_makes_one_finding(tmp_path):
    texts = [TRACEBACK + "Last error:\nCuda failure 2 'out of memory'\n", TRACEBACK + oom(), "all is well\n"]
    files = [tmp_path / f"{rank}.log" for rank in range(3)]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    finding = alarm(files=files)
    assert finding["kind"] == "oom-capacity"
    assert f"from line 9 of {files[1]}" in finding["details"]


@pytest.mark.parametrize("offset", range(0, 900, 150))
def test_a_failure_across_the_scanners_blocks_is_read_once_and_whole(offset):
    line = "." * 127 + "\n"
    before = line * (6 * 2048 - 8) + "." * (1024 - offset) + "\n"
    finding = alarm(before + TRACEBACK + oom() + line * 6000)
    assert (finding["kind"], place(finding)) == ("oom-capacity", ("/home/ada/net.py", 41))
    assert "from line 12,290 of stdin" in finding["details"]


def test_endless_caught_failures_do_not_hide_the_last():
    caught = "WARNING: retrying after " + oom(request=40, free=14, live=1) + "." * 20_000 + "\n"
    found = report(caught * 400 + TRACEBACK + oom())
    assert found["findings"][0]["kind"] == "oom-capacity"
    assert "not every repeat was read" in found["notices"][0]
