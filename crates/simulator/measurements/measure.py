"""Takes the measurements behind the stand-ins for cuDNN and NCCL. It needs a GPU that nothing else is using.

    python measure.py FOLDER

The tests of each stand-in compare its model with the CSV files that this writes.
"""

from __future__ import annotations

import csv
import itertools
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist
from torch import nn

Row = dict[str, Any]

SMALLEST_TENSOR, LARGEST_TENSOR = 2 << 20, 300 << 20
PASSES = "forward", "input_gradient", "filter_gradient"


def requested(statistic: str) -> int:
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"])


def convolution_shapes(seed: int) -> Iterator[Row]:
    draw = random.Random(seed).choice
    while True:
        dimensions, inputs = draw([2, 2, 2, 3]), draw([1, 3, 16, 32, 32, 64, 64, 96, 128, 256, 512, 1024])
        kernel, stride = draw(
            [(1, 1), (1, 2), (2, 2), (3, 1), (3, 1), (3, 1), (3, 2), (4, 2), (5, 1), (7, 2)]
        )
        outputs = draw([32, 64] if inputs < 4 else [4, inputs // 2, inputs, inputs, inputs, 2 * inputs])
        groups = draw([1, 1, 1, 1, inputs // 8, inputs]) if inputs == outputs else 1
        side = draw([7, 14, 28, 32, 56, 64, 128, 224] if dimensions == 2 else [16, 32, 64, 96, 128])
        batch = draw([2, 8, 16, 32, 64, 128, 256] if dimensions == 2 else [1, 2, 4])
        kind = draw(["float32", "float32", "bfloat16", "float16"])
        size = batch * max(inputs, outputs) * side**dimensions * getattr(torch, kind).itemsize
        if SMALLEST_TENSOR < size <= LARGEST_TENSOR:
            yield {
                "type": kind,
                "channels_last": draw([0, 0, 0, 1]),
                "dimensions": dimensions,
                "batch": batch,
                "inputs": inputs,
                "outputs": outputs,
                "groups": groups,
                "side": side,
                "kernel": kernel,
                "stride": stride,
                "padding": (kernel - 1) // 2,
            }


def convolution(shape: Row, log: TextIO) -> Row | None:
    """cuDNN's front end logs each engine that `cudnn.benchmark` considers, the heuristics' choice first."""
    dimensions, kernel = shape["dimensions"], shape["kernel"]
    last = torch.channels_last if dimensions == 2 else torch.channels_last_3d

    def tensor(rows: int, columns: int, side: int) -> torch.Tensor:
        layout = last if shape["channels_last"] else torch.contiguous_format
        sizes = rows, columns, *[side] * dimensions
        return torch.empty(sizes, dtype=getattr(torch, shape["type"]), device="cuda", memory_format=layout)

    x = tensor(shape["batch"], shape["inputs"], shape["side"])
    weight = tensor(shape["outputs"], shape["inputs"] // shape["groups"], kernel)
    output_side = (shape["side"] + 2 * shape["padding"] - kernel) // shape["stride"] + 1
    y = tensor(shape["batch"], shape["outputs"], output_side)
    stride, pad, dilation, output_pad = (
        [it] * dimensions for it in (shape["stride"], shape["padding"], 1, 0)
    )
    settings = None, stride, pad, dilation, False, output_pad, shape["groups"]
    passes = [
        lambda: torch.ops.aten.convolution(x, weight, *settings),
        lambda: torch.ops.aten.convolution_backward(y, x, weight, *settings, [True, False, False]),
        lambda: torch.ops.aten.convolution_backward(y, x, weight, *settings, [False, True, False]),
    ]
    for name, run in zip(PASSES, passes, strict=True):
        run()
        workspaces = [int(size) for size in re.findall(r"workSpaceSize: (\d+)", log.read())]
        # PyTorch has its own kernels for some convolutions.
        if not workspaces:
            return None
        shape |= {name: workspaces[0], f"largest_{name}": max(workspaces)}
    return shape


def convolutions(worker: int) -> Iterator[Row]:
    """It goes on until its process is ended."""
    torch.backends.cudnn.benchmark = True
    # An engine that has no room is logged, and is not tried.
    torch.cuda.set_per_process_memory_fraction(0.05)
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ.update(CUDNN_FRONTEND_LOG_INFO="1", CUDNN_FRONTEND_LOG_FILE=log.name)
        yield from filter(None, (convolution(shape, log) for shape in convolution_shapes(worker)))


def recurrent_networks(worker: int) -> Iterator[Row]:
    draw = random.Random(worker).choice
    for _ in range(25):
        yield recurrent_network(
            {
                "gates": draw([1, 3, 4]),
                "input": draw([40, 128, 300, 1024]),
                "hidden": draw([128, 320, 650, 1024]),
                "layers": draw([1, 2, 3]),
                "directions": draw([1, 2]),
                "steps": draw([50, 128, 300]),
                "batch": draw([32, 64, 200]),
                "drops_out": draw([0, 1]),
                "is_training": draw([0, 1]),
            }
        )


def recurrent_network(shape: Row) -> Row:
    shape["drops_out"] &= shape["is_training"] and shape["layers"] > 1
    network = {1: nn.RNN, 3: nn.GRU, 4: nn.LSTM}[shape["gates"]](
        shape["input"],
        shape["hidden"],
        shape["layers"],
        dropout=0.1 * shape["drops_out"],
        bidirectional=shape["directions"] == 2,
        device="cuda",
    ).train(bool(shape["is_training"]))
    x = torch.zeros(shape["steps"], shape["batch"], shape["input"], device="cuda")
    state = torch.zeros(shape["layers"] * shape["directions"], shape["batch"], shape["hidden"], device="cuda")
    states = (state, state) if shape["gates"] == 4 else state
    with torch.set_grad_enabled(network.training):
        # The first call also makes the state of dropout.
        network(x, states)
        before = requested("current")
        torch.cuda.reset_peak_memory_stats()
        output, _states = network(x, states)
    results = output.nbytes + state.nbytes * (2 if shape["gates"] == 4 else 1)
    kept = requested("current")
    return shape | {"workspace": requested("peak") - kept, "reserve": kept - before - results}


def communicators(rank: int) -> Iterator[Row]:
    """What each call adds to one rank, outside PyTorch's allocator. All the ranks share the GPU."""
    ranks = int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), ranks, rank == 0)
    x = torch.zeros(1 << 24, device="cuda")
    y, groups, barriers = torch.zeros_like(x), [], itertools.count()

    def used() -> int:
        torch.cuda.synchronize()
        for is_read in False, True:
            name = str(next(barriers))
            store.set(f"{name}-{rank}", "")
            store.wait([f"{name}-{other}" for other in range(ranks)])
            if not is_read:
                free, total = torch.cuda.mem_get_info()
        return (total - free) // ranks - torch.cuda.memory_reserved()

    calls = {
        "first_communicator": lambda: dist.init_process_group(
            "nccl", store=store, rank=rank, world_size=ranks, device_id=x.device
        ),
        "small_all_reduce": lambda: dist.all_reduce(x[:1]),
        "all_reduce": lambda: dist.all_reduce(x),
        "all_gather": lambda: dist.all_gather_into_tensor(y, x.chunk(ranks)[0]),
        "all_to_all": lambda: dist.all_to_all_single(y, x),
        "second_communicator": lambda: (groups.append(dist.new_group()), dist.all_reduce(x, group=groups[0])),
    }
    for name, call in calls.items():
        before = used()
        call()
        added = used() - before
        if rank == 0:
            yield {
                "ranks": ranks,
                "most_channels": os.environ["NCCL_MAX_NCHANNELS"],
                "call": name,
                "bytes": added,
            }
    dist.destroy_process_group()


def start(measure: Callable[[int], Iterator[Row]], worker: int, folder: Path, **variables: object) -> Any:
    """Each has a process, since PyTorch remembers the engine that it chose for a convolution."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    limit = ["timeout", "20" if measure is communicators else "60"]
    return subprocess.Popen(
        [*limit, sys.executable, __file__, folder, measure.__name__, str(worker)], env=environment
    )


def measure_all(folder: Path) -> None:
    print(
        torch.cuda.get_device_name(),
        torch.__version__,
        torch.backends.cudnn.version(),
        torch.cuda.nccl.version(),
    )
    for port, (ranks, channels) in enumerate([(1, 64), (1, 8), (2, 64)], 29500):
        settings = {"WORLD_SIZE": ranks, "NCCL_MAX_NCHANNELS": channels, "MASTER_PORT": port}
        # NCCL lets ranks share a GPU if it takes them for different hosts. They then talk through sockets.
        workers = [
            start(communicators, rank, folder, NCCL_HOSTID=rank, NCCL_SOCKET_IFNAME="lo", **settings)
            for rank in range(ranks)
        ]
        for worker in workers:
            worker.wait()
    counts = {convolutions: 12, recurrent_networks: 4}
    for worker in [start(measure, at, folder) for measure, count in counts.items() for at in range(count)]:
        worker.wait()


def append(rows: Iterator[Row], path: Path) -> None:
    for row in rows:
        with path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                [row.values()] if file.tell() else [row, row.values()]
            )


if __name__ == "__main__":
    folder, *task = sys.argv[1:]
    if task:
        append(globals()[task[0]](int(task[1])), Path(folder, f"{task[0]}.csv"))
    else:
        measure_all(Path(folder))
