"""Every byte is accounted for. These run on a real GPU where there is one, and else on a simulated one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
MIB = 1 << 20
HAS_GPU = shutil.which("nvidia-smi") is not None
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])}


def rows(moment, category):
    return [row for row in moment["rows"] if row["category"] == category]


def total(rows):
    return sum(row["bytes"] for row in rows)


def peak(run, device="gpu:0"):
    (found,) = [entry["peak"] for entry in run.report["devices"] if entry["device"] == device]
    assert total(found["rows"]) == found["used_bytes"]
    return found


@pytest.mark.parametrize("settings", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_counts_are_pytorchs_and_rows_are_nvmls(record, tmp_path, settings):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    job = [*torchrun, HERE / "two_ranks.py", "nccl" if HAS_GPU else "gloo", "recording-0"]
    run = record(job, gpus=0 if HAS_GPU else 1, env={**ENVIRONMENT, "PYTORCH_CUDA_ALLOC_CONF": settings})
    print(run.stderr)
    assert run.status == 0
    assert (run.report["dropped_events"], run.alarms) == (0, [])
    assert {process["role"] for process in run.report["processes"]} == {"launcher", "rank 0", "rank 1"}
    for rank in range(2):
        truth = json.loads((tmp_path / f"rank{rank}.json").read_text())
        stats, use = truth["stats"], run.use("gpu:0", f"rank {rank}")
        print(rank, {key: value for key, value in use.items() if key != "peak_lines"}, truth["nvml"])
        if "Async" in settings:
            assert use["peak_allocated_bytes"] == pytest.approx(stats["allocated_bytes.all.peak"], rel=0.01)
        else:
            assert use["allocations"] == stats["allocation.all.allocated"]
            assert use["frees"] == stats["allocation.all.freed"]
            assert use["peak_allocated_bytes"] == stats["allocated_bytes.all.peak"]
        assert use["reserved_bytes"] == stats["reserved_bytes.all.current"]
        assert total(truth["now"]["rows"]) == truth["nvml"] <= peak(run)["used_bytes"]
        assert total(rows(truth["now"], "unexplained")) <= 0.02 * truth["nvml"]
    assert total(rows(peak(run), "unexplained")) <= 0.02 * peak(run)["used_bytes"]


def test_recording_takes_no_gpu_memory_and_no_context(record, tmp_path):
    job = """
        import os, torch
        from nvml import used_bytes
        for device in ["cpu", "cuda"]:
            model, kept = torch.nn.Linear(1024, 1024, device=device), []
            for _ in range(40):
                kept.append(model(torch.ones(512, 1024, device=device)))
                kept[-1].sum().backward()
            print(used_bytes(), flush=True)
        os._exit(0)
    """
    run = record(job, gpus=0 if HAS_GPU else 1, env=ENVIRONMENT)
    machine = [] if HAS_GPU else ["vramscope-sim", "--gpus", "1", "--"]
    plain = subprocess.check_output(
        [*machine, sys.executable, "train.py"], cwd=tmp_path, env=ENVIRONMENT, text=True
    )
    idle, training = map(int, plain.split())
    assert idle < training
    assert run.stdout == plain
    assert run.report["processes"][0]["censuses"] > 0


def test_memory_taken_by_an_unseen_route_is_unexplained(record):
    job = """
        import ctypes, torch
        from nvml import await_agreement
        weights = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        await_agreement("recording-0")
        assert ctypes.CDLL("libcuda.so.1").vramscope_sim_take_unseen(0, ctypes.c_size_t(256 << 20)) == 0
        await_agreement("recording-0")
    """
    moment = peak(record(job, gpus=1, simulator=["--context", "500"], env=ENVIRONMENT))
    sizes = {row["category"]: row["bytes"] // MIB for row in moment["rows"]}
    assert sizes == {"context": 500, "tensors": 64, "unexplained": 256}


DRIVER_CALLS = """
    from ctypes import CDLL, byref, c_size_t, c_uint64, c_void_p
    from nvml import await_agreement
    cuda, context = CDLL("libcuda.so.1"), c_void_p()
    def take(function, mib, *more):
        address = c_uint64()
        assert function(byref(address), c_size_t(mib << 20), *more) == 0
        return address
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemFree_v2(take(cuda.cuMemAlloc_v2, 4)) == 0
    take(cuda.cuMemAlloc_v2, 10)
    take(cuda.cuMemHostAlloc, 6, 0)
    take(cuda.cuMemAllocManaged, 8, 1)
    device_memory = (c_uint64 * 4)(1, 1)
    handle = take(cuda.cuMemCreate, 20, device_memory, c_uint64(0))
    address = take(cuda.cuMemAddressReserve, 20, c_size_t(0), c_uint64(0), c_uint64(0))
    assert cuda.cuMemMap(address, c_size_t(20 << 20), c_size_t(0), handle, c_uint64(0)) == 0
    assert cuda.cuMemRelease(handle) == 0
    await_agreement("recording-0")
"""


@pytest.mark.parametrize("simulator", [[], ["--pid-offset", "100000"]], ids=["own pids", "the host's pids"])
def test_a_librarys_own_memory_is_named(record, simulator):
    run = record(DRIVER_CALLS, gpus=1, simulator=["--context", "300", *simulator], env=ENVIRONMENT)
    assert run.status == 0, run.stderr
    context, library = peak(run)["rows"]
    assert (context["category"], context["bytes"]) == ("context", 300 * MIB)
    assert (library["category"], library["bytes"]) == ("library", 30 * MIB)
    assert library["name"].startswith("libffi")
    assert context["pid"] == library["pid"] == run.report["processes"][0]["pid"]
    assert run.use("cpu")["peak_pinned_bytes"] == 6 * MIB
    assert run.use("gpu:0")["peak_managed_bytes"] == 8 * MIB


ON_A_GPU = {"gpus": 0 if HAS_GPU else 1, "env": ENVIRONMENT}


def mib(moment):
    assert total(rows(moment, "context")) > 100 * MIB
    sizes = {row["category"]: row["bytes"] // MIB for row in moment["rows"] if row["category"] != "context"}
    return {category: size for category, size in sizes.items() if size > 32}


def test_a_pool_shrinks_at_a_synchronisation(record):
    job = """
    block = take(cuda.cuMemAllocAsync, 800, None)
    assert cuda.cuMemFreeAsync(block, None) == cuda.cuStreamSynchronize(None) == 0
    take(cuda.cuMemAlloc_v2, 1200)
    await_agreement("recording-0")
    """
    assert mib(peak(record(DRIVER_CALLS + job, **ON_A_GPU))) == {"library": 1230}


@pytest.mark.skipif(not HAS_GPU, reason="the simulator has only primary contexts, which never end")
@pytest.mark.parametrize(
    "life",
    [
        "cuda.cuCtxCreate_v2(byref(context), 0, 0); take(cuda.cuMemAlloc_v2, 800); "
        "cuda.cuCtxDestroy_v2(context)",
        "take(cuda.cuMemAlloc_v2, 800); cuda.cuDevicePrimaryCtxReset_v2(0)",
    ],
    ids=["destroyed", "reset"],
)
def test_a_contexts_end_frees_its_memory(record, life):
    job = f"""
    {life}
    assert cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
    take(cuda.cuMemAlloc_v2, 4000)
    print(await_agreement("recording-0")["nvml"])
    """
    run = record(DRIVER_CALLS + job, **ON_A_GPU)
    assert (peak(run)["used_bytes"], peak(run)["off_card"]) == (int(run.stdout), [])
    assert mib(peak(run)) == {"library": pytest.approx(4025, abs=5)}


def test_a_pool_that_sleeps_is_shown_as_asleep(record, tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "sleeper.c", "-o", tmp_path / "sleeper.so"], check=True)
    job = """
        import ctypes, os, torch
        from nvml import await_agreement
        torch.empty(1, device="cuda")
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        allocator = torch.cuda.memory.CUDAPluggableAllocator("./sleeper.so", "take", "give_back")
        pool, engine = torch.cuda.MemPool(allocator.allocator()), ctypes.CDLL("./sleeper.so")
        with torch.cuda.use_mem_pool(pool):
            cache = torch.empty(800 << 20, dtype=torch.uint8, device="cuda")
        assert engine.doze() == engine.wake() == engine.doze() == 0
        work = torch.empty(1000 << 20, dtype=torch.uint8, device="cuda")
        await_agreement("recording-0")
        assert any("[800 MiB asleep]" in os.popen("vramscope top --once").read() for _ in range(100))
        os._exit(0)
    """
    run = record(job, **ON_A_GPU)
    assert (run.status, mib(peak(run))) == (0, {"tensors": 1000}), run.stderr
    assert [(part["reason"], part["bytes"] // MIB) for part in peak(run)["off_card"]] == [("asleep", 800)]
    assert "800 MiB    more is not on the card (asleep" in run.stderr


def test_the_verdict_leads_with_the_jobs_own_peak(record):
    job = """
    import os, subprocess, sys
    tenant = open(__file__).read().split("take(cuda.cuMemAlloc_v2, 10)")[0]
    tenant += "take(cuda.cuMemAlloc_v2, 3000); print(flush=True); input()"
    block = take(cuda.cuMemAlloc_v2, 2000)
    await_agreement("recording-0")
    cuda.cuMemFree_v2(block)
    unrecorded = {**os.environ, "VRAMSCOPE_SUPERVISOR": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    tenants = [subprocess.Popen([sys.executable, "-c", tenant], env=unrecorded, **pipes) for _ in range(2)]
    [tenant.stdout.readline() for tenant in tenants]
    await_agreement("recording-0")
    if sys.argv[1:]:
        take(cuda.cuMemAlloc_v2, 2500)
    [tenant.communicate(b"\\n") for tenant in tenants]
    """
    run = record(DRIVER_CALLS + job, gpus=1, env=ENVIRONMENT)
    assert mib(run.report["devices"][0]["own_peak"]) == {"library": 2030}
    assert len(rows(peak(run), "other-processes")) == 2
    assert "at the job's peak: 2550 MiB" in run.stderr
    assert "with 7590 MiB, of which the job held 550 MiB" in run.stderr
    shutil.rmtree(run.recording)
    again = ["vramscope", "run", "--output", run.recording, "--", sys.executable, "train.py", "more"]
    command = ["vramscope-sim", "--gpus", "1", "--", *again]
    text = subprocess.run(
        command, cwd=run.recording.parent, env=ENVIRONMENT, capture_output=True, text=True
    ).stderr
    assert "7040 MiB  other processes; the largest is" in text


def test_under_mig_the_gpu_is_the_jobs_instance(record):
    run = record(DRIVER_CALLS, gpus=1, simulator=["--like", "mig"], env=ENVIRONMENT)
    assert run.status == 0, run.stderr
    (device,) = [device for device in run.report["devices"] if device["device"] == "gpu:0"]
    assert (device["name"].endswith("MIG instances"), device["total_bytes"]) == (True, 16384 * MIB)


def test_gpus_are_named_as_nvidia_smi_does_and_backward_goes_to_its_caller(record):
    job = """
        import os, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = "2"
        weight = torch.ones(4 << 20, device="cuda", requires_grad=True)
        loss = weight.sum()
        loss.backward()
        os._exit(0)
    """
    lines = record(job, gpus=3).use("gpu:2")["peak_lines"]
    assert [line["location"]["source"] for line in lines if line["role"] == "gradient"] == ["loss.backward()"]


NEIGHBOURS = """
    import warnings, cupy, jax.numpy, torch
    x = torch.randn(1024, 1024, device="cuda")
    with torch.profiler.profile(profile_memory=True) as profile:
        (x @ x).sum().item()
    assert any(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        x @ x
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(20):
            y = (x @ x).relu().repeat(16, 1)
    graph.replay()
    assert torch.allclose(y[:1024], (x @ x).relu(), atol=1e-2)
    kept = cupy.ones(64 << 20, dtype="uint8")
    assert int(kept.sum()) == 64 << 20 and float(jax.numpy.ones(1000).sum()) == 1000
    from nvml import await_agreement
    await_agreement("recording-0")
"""


@pytest.mark.skipif(not HAS_GPU, reason="CUDA graphs, CuPy and JAX need a real GPU")
@pytest.mark.parametrize("settings", ["", "backend:cudaMallocAsync"])
def test_the_profiler_graphs_cupy_and_jax_work_beside_it(record, settings):
    pytest.importorskip("cupy")
    pytest.importorskip("jax")
    environment = {"PYTORCH_CUDA_ALLOC_CONF": settings, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    run = record(NEIGHBOURS, env={**ENVIRONMENT, **environment})
    print(run.stderr)
    assert (run.status, run.alarms) == (0, [])
    assert any(row["bytes"] >= 64 * MIB and "cublas" not in row["name"] for row in rows(peak(run), "library"))
    assert total(rows(peak(run), "unexplained")) <= 0.05 * peak(run)["used_bytes"]
