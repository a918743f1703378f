"""Each wording gives its figures, and the figures give the cause."""

import pytest
from explaining import GIB, MIB, TRACEBACK, alarm, alarms, oom, place, report, run

CAUSES = {
    "full of tensors": (oom(own=15.7), "oom-capacity"),
    "larger than the card": (oom(request=40, free=14, live=1), "oom-giant-request"),
    "idle cache covers the request": (oom(live=11, idle=4), "fragmentation"),
    "idle cache and free memory cover it": (oom(request=4, free=2, live=10, idle=3.5), "fragmentation"),
    "much idle cache, yet no room": (oom(request=7, free=1, live=10, idle=4.5), "oom-capacity"),
    "a large neighbour": (oom(live=6, own=6.75, others=[9]), "oom-other-processes"),
    "a neighbour, in a container": (oom(live=6, others=[9, 6.75]), "oom-other-processes"),
    "a neighbour that NVML does not list": (oom(live=6, own=6.75), "oom-other-processes"),
    "a neighbour that makes no difference": (
        oom(request=12, free=3, live=6, own=6.75, others=[6]),
        "oom-capacity",
    ),
    "alone in a container": (oom(others=[15.7]), "oom-capacity"),
    "contexts": (oom(live=13.5, own=14.25, others=[0.5] * 3), "stray-context"),
    "contexts too small to matter": (oom(request=2, live=13.9, own=14.9, others=[0.4] * 2), "oom-capacity"),
    "a second allocator": (oom(live=2, own=15.7), "outside-allocator"),
    "a cap": (oom(free=7, live=7.5, cap=8), "oom-memory-cap"),
    "room left": (oom(free=7, live=7.5), "undetermined"),
    "spilled to the host": (oom(free=0, live=22), "oom-capacity"),
    "unmapped tensors and a neighbour": (oom(live=22, own=3, others=[12.7]), "oom-other-processes"),
}


@pytest.mark.parametrize(("message", "kind"), CAUSES.values(), ids=CAUSES)
def test_the_figures_decide_the_cause(message, kind):
    finding = alarm(TRACEBACK + message)
    assert (finding["kind"], finding["device"], finding["severity"]) == (kind, "gpu:1", "error")
    assert place(finding) == ("/home/ada/net.py", 41)
    assert finding["fix"]
    assert finding["holder"] is None


OLD = "CUDA out of memory. Tried to allocate 512.00 MiB (GPU 1; 16.00 GiB total capacity; "
WORDINGS = {
    "1.0": OLD + "14.50 GiB already allocated; 256.00 MiB free; 256.00 MiB cached)",
    "1.4": OLD + "14.50 GiB already allocated; 256.00 MiB free; 14.75 GiB reserved in total by PyTorch)",
    "2.1": oom().replace("capacity", "capacty"),
    "2.3": oom().replace("GPU 1", "GPU \x01"),
    "2.3 in a pager": oom().replace("GPU 1", "GPU ^A"),
    "2.3 in a repr": repr(oom().replace("GPU 1", "GPU \x01")),
    "ROCm": oom().replace("CUDA", "HIP"),
    "XPU": oom().replace("CUDA", "XPU"),
    "without its start": oom().partition("memory. ")[2],
}


@pytest.mark.parametrize("message", WORDINGS.values(), ids=WORDINGS)
def test_every_wording_gives_the_same_figures(message):
    finding = alarm(message)
    assert (finding["kind"], finding["device"]) == ("oom-capacity", "gpu:1")
    assert finding["figures"] == {
        "requested_bytes": 512 * MIB,
        "total_bytes": 16 * GIB,
        "allocated_bytes": 14.5 * GIB,
        "reserved_bytes": 14.75 * GIB,
        "free_bytes": 256 * MIB,
        "limit_bytes": None,
    }


def async_message(live, limit="17179869184.00 GiB", free="0 bytes"):
    return f"""Allocation on device 0 would exceed allowed memory. (out of memory)
Currently allocated     : {live} GiB
Requested               : 300.00 MiB
Device limit            : 8.00 GiB
Free (according to CUDA): {free}
PyTorch limit (set by user-supplied memory fraction)
                        : {limit}"""


def mps_message(live, other):
    return (
        f"MPS backend out of memory (MPS allocated: {live} GiB, other allocations: {other} GiB, "
        "max allowed: 9.00 GiB). Tried to allocate 300.00 MiB on shared pool."
    )


OTHERS = [
    (async_message(7.2), "oom-capacity", 300 * MIB),
    (async_message(2.0), "undetermined", 300 * MIB),
    (async_message(3.9, "4.00 GiB", "3.00 GiB"), "oom-memory-cap", 300 * MIB),
    ("torch.OutOfMemoryError: Allocation on device ", "undetermined", None),
    (mps_message(8.5, 0.4), "oom-capacity", 300 * MIB),
    (mps_message(1.5, 7.4), "outside-allocator", 300 * MIB),
    ("CUDA out of memory. Tried to allocate 64.00 MiB. GPU ", "undetermined", 64 * MIB),
    ("CUDA out of memory. Tried to allocate more than 1EB memory.", "oom-giant-request", None),
    (
        "CUDA out of memory. Allocation was preemptively rejected because it would exceed "
        "per_process_memory_fraction limit. Requested size: 2.00 GiB",
        "oom-memory-cap",
        2 * GIB,
    ),
    ("RuntimeError: CUDA error: out of memory", "undetermined", None),
    ("RuntimeError: CUDA driver error: out of memory", "undetermined", None),
    (
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/b/c10/cuda/CUDACachingAllocator.cpp":9',
        "undetermined",
        None,
    ),
    ("RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", "undetermined", None),
    ("RuntimeError: FIND was unable to find an engine to execute this computation", "undetermined", None),
    ("gpu7:11:12 [2] alloc.h:9 NCCL WARN Failed to CUDA calloc async 608 bytes", "undetermined", 608),
    ("gpu7:11:12 [2] alloc.h:9 NCCL WARN Failed to CUDA host alloc 4096 bytes", "oom-host", 4096),
    ("DefaultCPUAllocator: not enough memory: you tried to allocate 9000 bytes.", "oom-host", 9000),
    ("not enough memory: you tried to allocate 40GB. Buy new RAM!", "oom-host", 40 * GIB),
    (
        "numpy.core._exceptions._ArrayMemoryError: Unable to allocate 2.00 TiB for an",
        "oom-giant-request",
        2048 * GIB,
    ),
    ("MemoryError", "oom-host", None),
    ("OSError: [Errno 12] Cannot allocate memory", "oom-host", None),
    ("RuntimeError: unable to write to file </torch_18_3625>", "oom-host", None),
    ("NCCL WARN Error: failed to extend /dev/shm/nccl-a1 to 96 bytes", "oom-host", None),
    ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "oom-host", None),
    ("RuntimeError: DataLoader worker (pid(s) 7, 8) exited unexpectedly", "undetermined", None),
    ("slurmstepd: error: Detected 2 oom_kill events in StepId=5.0.", "oom-host", None),
    ("Memory cgroup out of memory: Killed process 77 (python) total-vm:9kB, anon-rss:4kB", "oom-host", None),
    ("  traceback : Signal 9 (SIGKILL) received by PID 77", "undetermined", None),
    ("Killed", "undetermined", None),
    ("[W CudaIPCTypes.cpp:9] Producer process tried to deallocate over 1000 memory blocks", "ipc-held", None),
]


@pytest.mark.parametrize(("message", "kind", "requested"), OTHERS, ids=range(len(OTHERS)))
def test_other_backends_and_neighbouring_failures(message, kind, requested):
    # Far from both ends of a log, only a message with one of the scanner's anchors is seen.
    filler = "step 12 loss 0.5 " + "." * 2000 + "\n"
    for text in (message, filler * 700 + message + "\n" + filler * 400):
        finding = alarm(text)
        assert (finding["kind"], (finding["figures"] or {}).get("requested_bytes")) == (kind, requested)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "epoch 1 done\nall tests passed\n",
        "Tip: if you see CUDA out of memory, lower the batch size.",
        '    if "CUDA error: out of memory" in str(error):',
        "gpu7:11:12 [2] transport.cc:9 NCCL WARN Cuda failure 999 'unknown error'",
        "the server tried to allocate 3 GB of disk",
        TRACEBACK + "KeyError: 'label'",
        bytes(range(256)) * 8,
    ],
    ids=range(8),
)
def test_unrelated_text_is_not_recognised(text):
    found = report(text)
    assert found["findings"] == []
    assert found["notices"][0].startswith("nothing was recognised in stdin")


@pytest.mark.parametrize(
    "message",
    [
        "RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
        "RuntimeError: The server socket has failed to listen on any local network address.",
        "[W] memory allocation failed with OOM on device 0 while trying to allocate 4096  bytes",
    ],
)
def test_what_is_no_memory_failure_raises_no_alarm(message):
    assert [finding["severity"] for finding in report(message)["findings"]] == ["note"]
    assert alarms(message) == []


def test_the_text_shows_the_arithmetic_and_judges_the_hint():
    shown = run("-", text=TRACEBACK + oom(live=6, own=6.75, others=[9])).stdout.decode()
    assert "of 16.00 GiB: 6.00 live, 0.25 idle cache, 9.50 not this allocator's, 0.25 free" in shown
    assert "hint about fragmentation does not apply" in shown
    assert "41 | scores = self.attention(queries, keys)" in shown
    assert "hint about fragmentation does apply" in run("-", text=oom(live=11, idle=4)).stdout.decode()


def test_fail_on_and_accept_set_the_exit_status():
    assert run("-", text=oom()).returncode == 0
    assert run("-", "--fail-on", "error", text=oom()).returncode == 1
    assert run("-", "--fail-on", "error", "--accept", "oom-capacity", text=oom()).returncode == 0
