"""What the libraries that people run need of the simulator. None of these needs PyTorch."""

import subprocess
import sys

GIB, MIB = 1 << 30, 1 << 20
CONTEXT = 630 * MIB


def test_nccl_connects_each_peer_once_at_the_first_all_to_all(fit):
    script = """
        class Id(ctypes.Structure):
            _fields_ = [("bytes", ctypes.c_char * 128)]

        def free():
            size = ctypes.c_size_t()
            assert cuda.cudaMemGetInfo(ctypes.byref(size), None) == 0
            return size.value >> 20

        communicator, floats = ctypes.c_void_p(), (ctypes.c_size_t(1 << 20), 7)
        for call in [
            lambda: cuda.ncclCommInitRank(ctypes.byref(communicator), 8, Id(), 0),
            lambda: cuda.ncclAllGather(None, None, *floats, communicator, None),
            lambda: cuda.ncclAllReduce(None, None, *floats, 0, communicator, None),
            *[lambda: cuda.ncclAlltoAll(None, None, *floats, communicator, None)] * 2,
            lambda: cuda.ncclCommDestroy(communicator),
        ]:
            before = free()
            assert call() == 0
            print(before - free())
    """
    taken = list(map(int, fit(script, "--gpu", "h100").stdout.split()))
    assert taken == [170 + 228, 186 + 336, 256, 62 + 3136, 0, -(228 + 336 + 256 + 3136)]


def test_an_engine_that_opens_cuda_itself_and_asks_once_shows_its_whole_need(fit, tmp_path):
    script = """
        import struct
        runtime, driver = ctypes.CDLL("./libcudart.so.13"), ctypes.CDLL("libcuda.so.1")
        assert runtime.cudaSetDevice(0) == 0
        handle, on_device = ctypes.c_void_p(), struct.pack("4i", 1, 0, 1, 0)
        assert driver.cuMemCreate(ctypes.byref(handle), ctypes.c_size_t(100 << 30), on_device, 0) == 0
    """
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcudart.so.13"]
    subprocess.run(compiler, input="int cudaSetDevice(int device) { return 35; }", text=True, check=True)
    answer = fit(script, "--gpu", "h100")
    assert (answer.fit["verdict"], answer.fit["needs_bytes"]) == ("does-not-fit", 100 * GIB + CONTEXT)


def test_an_engine_that_refuses_to_start_does_not_fit(fit, tmp_path):
    module = tmp_path / "packages/vllm/v1/core/kv_cache_utils.py"
    module.parent.mkdir(parents=True)
    module.write_text("def check_enough_kv_cache_memory(): raise ValueError('Lower max_model_len')")
    script = "take(1); from vllm.v1.core import kv_cache_utils; kv_cache_utils.check_enough_kv_cache_memory()"
    answer = fit(script, "--gpu", "h100", launcher=["env", "PYTHONPATH=packages", sys.executable])
    assert (answer.status, answer.fit["verdict"]) == (1, "does-not-fit")
    assert "vLLM did not start: Lower max_model_len" in answer.report["notices"]


def test_an_engine_that_makes_its_cache_piece_by_piece_does_not_grow(fit, tmp_path):
    module = tmp_path / "site-packages/vllm/v1/worker/extensible_kv_cache.py"
    module.parent.mkdir(parents=True)
    (tmp_path / "site-packages/vllm-0.dist-info").mkdir()
    module.write_text("def commit(take):\n    for layer in range(32): take(1)")
    script = "from vllm.v1.worker import extensible_kv_cache; extensible_kv_cache.commit(take)"
    answer = fit(script, "--gpu", "h100", launcher=["env", "PYTHONPATH=site-packages", sys.executable])
    assert (answer.status, answer.report["findings"]) == (0, [])


def test_a_server_is_seen_whole_once_it_listens(fit, tmp_path):
    module = tmp_path / "packages/vllm/entrypoints/launcher.py"
    module.parent.mkdir(parents=True)
    module.write_text("import signal\nasync def serve_http(): signal.pause()")
    script = """
        import asyncio, signal
        from vllm.entrypoints import launcher
        from vramscope_fit import notes
        ready, tell = os.pipe()
        if not os.fork():
            take(1)
            notes.write("gpu")
            os.write(tell, b"!")
            signal.pause()
        os.read(ready, 1)
        asyncio.run(launcher.serve_http())
    """
    answer = fit(script, "--gpu", "h100", launcher=["env", "PYTHONPATH=packages", sys.executable])
    assert (answer.status, answer.fit["ending"]) == (0, "settled"), answer.stderr


def test_paged_state_counts_only_where_it_cannot_leave_the_card(fit):
    script = "take(1); cuda.cudaMallocManaged(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(100 << 30), 1)"
    answer = fit(script, "--gpu", "h100")
    assert (answer.status, answer.fit["needs_bytes"]) == (0, GIB + CONTEXT)
    assert "leaves out 100.00 GiB of managed memory" in answer.report["notices"][0]
    assert fit(script, "--gpu", "gb10", "--memory", "64GiB").fit["verdict"] == "does-not-fit"


def test_each_driver_function_without_a_stand_in_is_named_if_it_is_called(fit):
    script = """
        def look_up(name):
            function = ctypes.CFUNCTYPE(ctypes.c_int)()
            assert cuda.cudaGetDriverEntryPointByVersion(name, ctypes.byref(function), 13000, 0, None) == 0
            return function

        take(1)
        create, unused, push = map(look_up, [b"cuGreenCtxCreate", b"cuMulticastCreate", b"cuCtxPushCurrent"])
        assert create() == push() == 801
    """
    answer = fit(script, "--gpu", "h100")
    assert answer.status == 2
    assert "no stand-in for cuCtxPushCurrent, or for cuGreenCtxCreate\n" in answer.stderr


def test_a_job_that_needs_every_rank_starts_again_without_a_traceback(fit):
    script = """
        class Id(ctypes.Structure):
            _fields_ = [("bytes", ctypes.c_char * 128)]

        communicator = ctypes.c_void_p()
        assert cuda.ncclCommInitRank(ctypes.byref(communicator), 4, Id(), 0) == 0
        assert cuda.ncclSend(b"x", ctypes.c_size_t(1), 0, 3, communicator, None) == 0
    """
    folding = 'export WORLD_SIZE=4 ${VRAMSCOPE_FIT_RANKS:+VRAMSCOPE_SIM_RUNNING_RANKS=2}; exec "$0" "$1"'
    launcher = ["sh", "-c", folding, sys.executable]
    answer = fit(script, "--gpu", "h100", "--gpus", "4", launcher=launcher)
    assert (answer.status, "Traceback" in answer.stderr) == (0, False)
    assert "a send from one rank to another" in answer.stderr


def test_a_driver_function_that_an_extension_links_to_is_named(fit, tmp_path):
    source = "int cuCtxAttach(void); int PyInit_kernels(void) { return cuCtxAttach(); }"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "kernels.so"]
    subprocess.run(compiler, input=source, text=True, check=True)
    answer = fit("take(1); import kernels", "--gpu", "h100")
    assert (answer.status, "no stand-in for cuCtxAttach" in answer.stderr) == (2, True)
