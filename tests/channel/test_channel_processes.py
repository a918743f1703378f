"""Passing channels to other processes, and what happens when those die."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from channel_support import (
    PATIENCE,
    answer,
    die,
    eventually,
    finish,
    interrupted_pair,
    is_asleep,
    needs_gpu,
    on_each_device,
    pair,
    quick,
    run,
    run_script,
    running,
    values,
)
from vramscope import Broadcast, Channel

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

ROOT = Path(__file__).parents[2]
fork = multiprocessing.get_context("fork")
kept = []


def keep(*objects):
    kept[:] = objects


def echo(channel, board, device="cpu"):
    tensors = pair(0, device)
    channel.send(tensors, tag=board.fetch_into(tensors, PATIENCE), timeout=PATIENCE)


def echo_kept():
    echo(*kept)


def send(channel, value, device="cpu"):
    channel.send(pair(value, device), timeout=PATIENCE)


def drain(channel):
    received = []
    with contextlib.suppress(TimeoutError):
        while True:
            with channel.receive(timeout=0) as message:
                received.append(values(message.tensors))
    return received


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_processes_pools_and_executors(method):
    context = multiprocessing.get_context(method)
    with Channel(pair(0), slots=8) as channel, Broadcast(pair(0)) as board:
        board.publish(pair(5))
        both = channel, board
        assert run(echo, *both, context=context) == 0
        with context.Pool(1, keep, both) as pool:
            pool.apply(echo_kept)
            pool.starmap(echo, [both] * 2, chunksize=1)
        with ProcessPoolExecutor(1, context, keep, both) as executor:
            executor.submit(echo, *both).result()
            executor.submit(echo_kept).result()
        assert drain(channel) == [{5}] * 6


def relay(channel):
    send(channel, 1)
    assert run(send, channel, 2, context=fork) == 0
    send(channel, 3)


def test_a_sender_can_fork_a_sender():
    with Channel(pair(0)) as channel:
        assert run(relay, channel) == 0
        assert drain(channel) == [{1}, {2}, {3}]


def test_a_forked_child_copies_large_tensors_after_its_parent_used_openmp():
    large = [torch.ones(2000, 2000).add_(1)[:, ::2]]
    with Channel(large) as channel:
        assert run(channel.send, large, context=fork) == 0
        assert drain(channel) == [{2}]


def test_a_child_forked_inside_a_block_does_not_release_the_slot():
    with Channel(pair(0), slots=1) as channel:
        send(channel, 1)
        with channel.receive() as message:
            assert run(message.__exit__, context=fork) == run(channel.close, context=fork) == 0
            with pytest.raises(TimeoutError):
                channel.send(pair(2), timeout=0)


@on_each_device
def test_closing_a_copy_leaves_the_original_open(device):
    with Channel(pair(0, device)) as channel:
        with pickle.loads(pickle.dumps(channel)) as copied:
            send(copied, 1, device)
        with pytest.raises(BrokenPipeError, match="has been closed"):
            send(copied, 2, device)
        assert drain(channel) == [{1}]


def die_while_sending(channel, device):
    send(channel, 1, device)
    channel.send(interrupted_pair(2, device, die))


@on_each_device
def test_a_sender_killed_mid_copy_loses_only_that_message(device):
    with Channel(pair(0, device), slots=2) as channel:
        assert run(die_while_sending, channel, device) == -signal.SIGKILL
        send(channel, 3, device)
        assert drain(channel) == [{1}, {3}]


def stall_with_a_child(channel, pipe):
    def stall():
        if os.fork() != 0:
            pipe.send("copying")
        with contextlib.suppress(EOFError):
            pipe.recv()
        os._exit(0)

    channel.send(interrupted_pair(1, "cpu", stall))


def test_a_waiting_sender_gets_the_slot_of_a_killed_one_whose_child_lives_on():
    here, there = quick.Pipe()
    with here, Channel(pair(0), slots=1) as channel, running(stall_with_a_child, channel, there) as victim:
        assert answer(here) == "copying"
        with pytest.raises(TimeoutError):
            channel.send(pair(2), timeout=0.05)
        threading.Timer(0.05, victim.kill).start()
        send(channel, 2)
        assert drain(channel) == [{2}]


def queue_a_late_write(channel, pipe, with_child):
    def delay():
        torch.cuda._sleep(1_000_000_000)
        threading.Timer(0.05, pipe.send, ["queued"]).start()

    # Loading a kernel for the first time would wait for the delay.
    send(channel, 0, "cuda")
    if with_child and os.fork() == 0:
        with contextlib.suppress(EOFError):
            pipe.recv()
        os._exit(0)
    channel.send(interrupted_pair(1, "cuda", delay))


@needs_gpu
@pytest.mark.parametrize("with_child", [False, True])
def test_a_killed_senders_queued_kernel_does_not_reach_the_next_message(with_child):
    here, there = quick.Pipe()
    with (
        here,
        Channel(pair(0, "cuda"), slots=1) as channel,
        running(queue_a_late_write, channel, there, with_child) as victim,
    ):
        with channel.receive(PATIENCE):
            pass
        answer(here)
        victim.kill()
        if with_child:
            with pytest.raises(TimeoutError):
                channel.send(pair(2, "cuda"), timeout=0.5)
            here.close()
        send(channel, 2, "cuda")
        torch.cuda._sleep(2_000_000_000)
        assert drain(channel) == [{2}]


def test_an_error_mid_copy_discards_the_message():
    with Channel(pair(0), slots=1) as channel:
        with pytest.raises(ZeroDivisionError):
            channel.send(interrupted_pair(1, "cpu", lambda: 1 / 0))
        channel.send(pair(2), timeout=0)
        assert drain(channel) == [{2}]


def die_while_receiving(channel):
    with channel.receive() as message:
        assert values(message.tensors) == {1}
        die()


@on_each_device
def test_another_process_can_receive_and_be_killed(device):
    with Channel(pair(0, device), slots=1) as channel:
        send(channel, 1, device)
        assert run(die_while_receiving, channel) == -signal.SIGKILL
        send(channel, 2, device)
        assert drain(channel) == [{2}]


def create_and_idle(pipe, device):
    channel = Channel(pair(0, device), slots=1)
    # A forked child that outlives the creator must not keep the channel looking alive.
    if os.fork() != 0:
        pipe.send(channel)
    with contextlib.suppress(EOFError):
        pipe.recv()
    os._exit(0)


@on_each_device
def test_the_creators_death_is_an_error_not_a_hang(device):
    here, there = quick.Pipe()
    with here, running(create_and_idle, there, device) as creator:
        channel = answer(here)
        send(channel, 1, device)
        threading.Timer(0.05, creator.kill).start()
        for stranded in (channel, channel, pickle.loads(pickle.dumps(channel))):
            with pytest.raises(BrokenPipeError, match="creator"):
                send(stranded, 2, device)


def test_a_message_is_not_sent_to_a_creator_that_died_during_the_copy():
    here, there = quick.Pipe()
    with here, running(create_and_idle, there, "cpu") as creator:
        channel = answer(here)
        with pytest.raises(BrokenPipeError):
            channel.send(interrupted_pair(1, "cpu", lambda: (creator.kill(), creator.join())))


def test_a_stopped_creator_is_a_timeout():
    here, there = quick.Pipe()
    with here, running(create_and_idle, there, "cpu") as creator:
        channel = answer(here)
        os.kill(creator.pid, signal.SIGSTOP)
        tasks = Path(f"/proc/{creator.pid}/task")
        eventually(lambda: all(") T " in (task / "stat").read_text() for task in tasks.iterdir()))
        with pytest.raises(TimeoutError, match="stopped"):
            channel.send(pair(1), timeout=0)


def test_close_wakes_a_waiting_thread():
    channel = Channel(pair(0))
    threading.Timer(0.05, channel.close).start()
    with pytest.raises(BrokenPipeError):
        channel.receive(PATIENCE)


def wait_for_ever(pipe, what):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    channel, board = Channel(pair(0), slots=1), Broadcast(pair(0))
    if what == "send":
        channel.send(pair(1))
    waits = {"send": channel.send, "fetch_into": board.fetch_into, "receive": lambda _: channel.receive()}
    wait = functools.partial(waits[what], pair(0))
    pipe.send("waiting")
    with pytest.raises(KeyboardInterrupt):
        wait()


@pytest.mark.parametrize("what", ["send", "receive", "fetch_into"])
def test_ctrl_c_interrupts_a_wait(what):
    here, there = quick.Pipe()
    with running(wait_for_ever, there, what) as waiter:
        answer(here)
        eventually(lambda: is_asleep(waiter.pid))
        os.kill(waiter.pid, signal.SIGINT)
        assert finish(waiter) == 0


def test_a_wait_does_not_poll():
    def wakeups():
        status = Path("/proc/thread-self/status")
        text = status.read_text() if status.exists() else ""
        return int(text.partition("\nvoluntary_ctxt_switches:")[2].partition("\n")[0] or 0)

    with Channel(pair(0)) as channel:
        before = wakeups()
        with pytest.raises(TimeoutError):
            channel.receive(timeout=0.5)
        if wakeups() == 0:
            pytest.skip("this kernel does not count context switches")
        assert wakeups() - before <= 3


def shared_memory_files():
    links = (Path("/proc/self/fd") / name for name in os.listdir("/proc/self/fd"))
    return {link for link in links if link.exists() and os.readlink(link).startswith("/dev/shm/")}


def test_shared_memory_is_reserved_at_once_and_has_no_name():
    before = shared_memory_files()
    with Channel([torch.empty(2**20)], slots=3):
        (file,) = shared_memory_files() - before
        assert (file.stat().st_blocks * 512, file.stat().st_nlink) == (12 * 2**20, 0)


def test_closing_frees_the_memory_though_a_forked_child_has_it_mapped():
    with Channel([torch.empty(2**20)], slots=3) as channel:
        (path,) = (file for file in shared_memory_files() if file.stat().st_size == 12 * 2**20)
        with running(signal.pause, context=fork), path.open("rb") as file:
            channel.close()
            eventually(lambda: os.fstat(file.fileno()).st_blocks == 0)


def test_a_dropped_channel_leaves_no_descriptor_or_thread():
    def census():
        return descriptors(), len(os.listdir("/proc/self/task"))

    before = census()
    for _ in range(20):
        channel = Channel(pair(0))
        send(channel, 1)
        drain(channel)
    del channel
    eventually(lambda: all(now <= then for now, then in zip(census(), before, strict=True)))


def test_an_idle_pool_worker_attaches_once_and_lets_go_of_a_closed_channel():
    with quick.Pool(1) as pool:
        maps = Path(f"/proc/{pool.apply(os.getpid)}/maps")
        before = maps.read_text().count("/dev/shm/")
        with Channel(pair(0)) as channel:
            pool.starmap(send, [(channel, 1)] * 3, chunksize=1)
            assert maps.read_text().count("/dev/shm/") == before + 1
        eventually(lambda: maps.read_text().count("/dev/shm/") == before)
        with pytest.raises(BrokenPipeError):
            pool.apply(send, (channel, 1))


@needs_gpu
def test_closing_frees_gpu_memory_that_an_idle_worker_had_open():
    like = [torch.empty(2**26, device="meta")]
    with quick.Pool(1) as pool, Channel(like, device="cuda") as channel:
        pool.apply(channel.send, ([torch.ones(1).expand(2**26)],))
        free = torch.cuda.mem_get_info()[0]
        channel.close()
        eventually(lambda: torch.cuda.mem_get_info()[0] >= free + 2**30)


def use_the_cpu(channel, board):
    echo(channel, board)
    with channel.receive(), Channel(pair(0)):
        assert not torch.cuda.is_initialized()
        assert not (torch.cuda.is_available() and torch._C._cuda_hasPrimaryContext(0))


def test_a_cpu_channel_opens_no_context():
    with Channel(pair(0)) as channel, Broadcast(pair(0)) as board:
        board.publish(pair(1))
        assert run(use_the_cpu, channel, board) == 0


@needs_gpu
def test_a_fork_after_cuda_has_started_is_explained():
    def try_to_send():
        with pytest.raises(RuntimeError, match="spawn"):
            send(channel, 1)

    with Channel(pair(0, "cuda")) as channel:
        assert run(try_to_send, context=fork) == 0


@needs_gpu
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators(allocator):
    script = """
        import multiprocessing, torch, vramscope
        channel = vramscope.Channel([torch.empty(9)], device="cuda")
        sender = multiprocessing.get_context("spawn").Process(target=channel.send, args=([torch.ones(9)],))
        sender.start()
        with channel.receive(60) as message:
            print(message.tensors[0].sum().item())
        sender.join()
    """
    result = run_script(script, PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert (result.returncode, result.stdout) == (0, "9.0\n"), result.stderr


@on_each_device
def test_random_kills_lose_tear_and_double_nothing(device):
    command = [sys.executable, ROOT / "benchmarks/channel_kills.py", f"--device={device}", "--messages=1000"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Producer process" not in result.stderr


@on_each_device
def test_the_example_learns(device):
    command = [sys.executable, ROOT / "examples/federated_averaging.py", f"--device={device}", "--clients=2"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    accuracies = [float(line.split()[-1].rstrip("%")) for line in output.splitlines()]
    assert accuracies[0] < 40
    assert accuracies[-1] > 90
