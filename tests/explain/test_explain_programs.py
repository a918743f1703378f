"""Logs of serving engines, other allocators and other systems, and advice that fits each."""

import textwrap

import pytest
from explaining import GIB, MIB, TRACEBACK, alarm, oom, place, prefixed, report, run, smi

TRAINING = ["accumulation", "checkpointing", "DataLoader"]
LINUX = ["vramscope top", "vramscope run", "dmesg", "/dev/shm", "expandable_segments"]


def raised(message, *frames):
    lines = [f'  File "{file}", line 12, in {function}\n    call()\n' for file, function in frames]
    return f"Traceback (most recent call last):\n{''.join(lines)}{message}\n"


def in_vllm(message, function="run"):
    text = raised(message, ("/env/site-packages/vllm/v1/worker/gpu_worker.py", function))
    return prefixed("(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ", text)


def in_sglang(message, function="run"):
    return "[2031-01-02 03:04:05 TP1] " + raised(
        message, ("/env/site-packages/sglang/srt/runner.py", function)
    )


def in_script(message):
    return raised(message, ("/home/ada/run.py", "main"))


def words(finding):
    return " ".join([finding["summary"], finding["fix"], *finding["details"]])


OCCUPIED = (
    "ValueError: Free memory on device{} ({}/40.0 GiB) on startup is less than desired GPU memory"
    " utilization ({}, 36.0 GiB). Decrease GPU memory utilization."
)
CUPY = "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 2,147,483,648 bytes ({})."
CASES = {
    "vllm-shares-the-card": (
        in_vllm(OCCUPIED.format(" cuda:1", 16.5, 0.9)),
        {"kind": "oom-other-processes", "device": "gpu:1", "bytes": int(23.5 * GIB)},
        "gpu_memory_utilization to 0.41",
    ),
    "vllm-wants-all": (in_vllm(OCCUPIED.format("", 39.4, 1.0)), {"kind": "oom-capacity"}, "to 0.98"),
    "vllm-cache-in-bytes": (
        "INFO 01-02 03:04:00 [runner.py:1] Model loading took 14.25 GiB and 3.1 seconds\n"
        + in_vllm(
            "ValueError: To serve at least one request with the model's max seq len (65536), (8.00 GiB KV"
            " cache is needed, which is larger than the available KV cache memory (3.00 GiB). Based on the"
            " available memory, the estimated maximum model length is 24576."
        ),
        {"kind": "oom-capacity", "bytes": 5 * GIB},
        "max_model_len to 24576|weights take 14.25 GiB",
    ),
    "vllm-cache-in-tokens": (
        in_vllm(
            "ValueError: The model's max seq len (32768) is larger than the maximum number of tokens that"
            " can be stored in KV cache (9120)."
        ),
        {"kind": "oom-capacity"},
        "max_model_len to 9120",
    ),
    "vllm-no-cache": (
        in_vllm("ValueError: No available memory for the cache blocks."),
        {"kind": "oom-capacity"},
        "raise gpu_memory_utilization",
    ),
    "vllm-disturbed": (
        in_vllm("AssertionError: Error in memory profiling. Initial free memory 9.1 GiB, current 20 GiB."),
        {"kind": "oom-other-processes"},
        "start it again",
    ),
    "vllm-warm-up": (
        in_vllm(oom())
        + in_vllm(
            "RuntimeError: CUDA out of memory occurred when warming up sampler with 256 dummy requests."
        ),
        {"kind": "oom-capacity", "device": "gpu:1"},
        "max_num_seqs|256 requests",
    ),
    "vllm-weights": (in_vllm(oom(), "load_model"), {"kind": "oom-capacity"}, "tensor_parallel_size"),
    "vllm-weights-quoted": (
        f"ERROR 01-02 03:04:05 [runner.py:9] Failed to load model - not enough GPU memory. ({oom()})",
        {"kind": "oom-capacity"},
        "the weights do not fit|tensor_parallel_size",
    ),
    "vllm-states": (
        in_vllm("ValueError: max_num_seqs (512) exceeds available Mamba cache blocks (90)."),
        {"kind": "oom-capacity"},
        "max_num_seqs to 90",
    ),
    "vllm-graphs": (in_vllm(oom(), "capture_model"), {"kind": "oom-capacity"}, "enforce_eager"),
    "vllm-wakes": (
        in_vllm("RuntimeError: CUDA Error: out of memory at /src/csrc/cumem_allocator.cpp:62", "wake_up"),
        {"kind": "undetermined"},
        "waking from sleep|lower gpu_memory_utilization",
    ),
    "vllm-cache-of-a-given-size": (
        "INFO 01-02 03:04:00 [worker.py:1] KV Cache of 1 GiB as specified by kv_cache_memory_bytes\n"
        + in_vllm("ValueError: No available memory for the cache blocks."),
        {"kind": "oom-capacity"},
        "raise kv_cache_memory_bytes",
    ),
    **{
        f"sglang-wakes-{index}": (
            f"[torch_memory_saver.cpp] {error} file=csrc/core.cpp func=resume line=1\n",
            {"kind": "undetermined"},
            "the server|lower --mem-fraction-static",
        )
        for index, error in enumerate(["CUresult error result=2", "cudaError error: 2 (out of memory)"])
    },
    "sglang-no-cache": (
        in_sglang("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."),
        {"kind": "oom-capacity"},
        "raise --mem-fraction-static",
    ),
    "sglang-least-share": (
        in_sglang(
            "ValueError: Loaded weights leave no GPU memory for the KV cache under"
            " --mem-fraction-static=0.5. Raise --mem-fraction-static above 0.612"
        ),
        {"kind": "oom-capacity"},
        "above 0.612",
    ),
    "sglang-unbalanced": (
        in_sglang(
            "RuntimeError: The memory capacity is unbalanced. Some GPUs may be occupied by other processes."
            " pre_model_load_memory=10.0, local_gpu_memory=22.0, local_gpu_memory * 0.9=19.8"
        ),
        {"kind": "oom-other-processes", "bytes": 12 * GIB},
        "10.00 GiB free",
    ),
    "sglang-cache-full": (
        in_sglang(
            "RuntimeError: Prefill out of memory. Try to lower your batch size.\nTry to allocate 8192 tokens."
        ),
        {"kind": "oom-capacity"},
        "8,192 more tokens|--chunked-prefill-size",
    ),
    "sglang-states": (
        in_sglang(
            "Hybrid (mamba/linear-attention) state cache is too small. Try: increase --mem-fraction-static"
        ),
        {"kind": "oom-capacity"},
        "lower --max-running-requests",
    ),
    "sglang-host": (
        in_sglang("ValueError: Not enough host memory available. Requesting 90.00 GB but only have 8.00 GB."),
        {"kind": "oom-host", "device": "cpu"},
        "--hicache-ratio",
    ),
    "sglang-graphs-quoted": (
        f"Exception: Capture cuda graph failed: {oom()}",
        {"kind": "oom-capacity"},
        "--cuda-graph-max-bs",
    ),
    "another-server": (
        raised(oom(), ("/env/site-packages/text_generation_server/server.py", "warmup")),
        {"kind": "oom-capacity"},
        "--max-batch-prefill-tokens",
    ),
    "offloaded-weights": (
        in_script("ValueError: Some modules are dispatched on the CPU or the disk."),
        {"kind": "oom-capacity"},
        "weights do not fit",
    ),
    "jax-async": (
        "E0102 03:04:05.1 7 allocator.cc:3] gpu_async_1 cuMemAllocAsync failed to allocate 2147483648 bytes:"
        " RESOURCE_EXHAUSTED: : CUDA_ERROR_OUT_OF_MEMORY: out of memory\n",
        {"kind": "oom-capacity", "device": "gpu:1", "requested_bytes": 2 * GIB},
        "smaller batch",
    ),
    "jax-code": (
        in_script("JaxRuntimeError: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
        {"kind": "undetermined"},
        "lower XLA_PYTHON_CLIENT_MEM_FRACTION",
    ),
    "jax-tpu": (
        in_script(
            "XlaRuntimeError: RESOURCE_EXHAUSTED: Attempting to allocate 2.00G. That was not possible."
        ),
        {"kind": "oom-capacity", "requested_bytes": 2 * GIB},
        "on a TPU",
    ),
    "rapids": (
        in_script(
            "MemoryError: std::bad_alloc: out_of_memory: CUDA error (failed to allocate 1048576 bytes)"
            " at: /include/rmm/mr/device/cuda_memory_resource.hpp"
        ),
        {"kind": "oom-capacity", "requested_bytes": MIB},
        "RAPIDS",
    ),
    "faiss": (
        in_script(
            "RuntimeError: StandardGpuResources: alloc fail type FlatData dev 1 space Device stream 0x5f"
            " size 2147483648 bytes (cudaMalloc error out of memory [2])"
        ),
        {"kind": "oom-capacity", "device": "gpu:1", "requested_bytes": 2 * GIB},
        "setTempMemory",
    ),
    "sglang-serving": (in_sglang(oom()), {"kind": "oom-capacity"}, "lower --mem-fraction-static"),
    "jax": (
        in_script(
            "jaxlib._jax.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.00GiB."
        ),
        {"kind": "oom-capacity", "requested_bytes": 2 * GIB},
        "XLA_PYTHON_CLIENT_MEM_FRACTION",
    ),
    "jax-buffer": (
        in_script(
            "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate request for 1.00GiB"
            " (1073741000B) on device ordinal 2"
        ),
        {"kind": "oom-capacity", "device": "gpu:2", "requested_bytes": 1073741000},
        "JAX",
    ),
    "tensorflow": (
        "2031-01-02 03:04:05.1: W tensorflow/bfc_allocator.cc:4] Allocator (GPU_0_bfc) ran out of memory"
        " trying to allocate 512.00MiB (rounded to 536870912)\n"
        + in_script(
            "tensorflow.python.framework.errors_impl.ResourceExhaustedError: OOM when allocating tensor with"
            " shape[128,1024,1024] and type float on /job:localhost/replica:0/task:0/device:GPU:0 by"
            " allocator GPU_0_bfc"
        ),
        {"kind": "oom-capacity", "device": "gpu:0", "requested_bytes": 512 * MIB},
        "TensorFlow|float[128, 1024, 1024]",
    ),
    "cupy": (
        in_script(CUPY.format("allocated so far: 4,294,967,296 bytes")),
        {"kind": "oom-capacity", "requested_bytes": 2 * GIB},
        "held 4.00 GiB",
    ),
    "cupy-6": (
        in_script("OutOfMemoryError: out of memory to allocate 2147483648 bytes (total 6442450944 bytes)"),
        {"kind": "oom-capacity", "requested_bytes": 2 * GIB},
        "held 4.00 GiB",
    ),
    "cupy-without-a-total": (
        in_script("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 2,147,483,648 bytes"),
        {"kind": "oom-capacity", "requested_bytes": 2 * GIB},
        "CuPy",
    ),
    "onnx-runtime": (
        in_script(
            "RuntimeException: [ONNXRuntimeError] Failed to allocate memory for requested buffer of size"
            " 2147483648"
        ),
        {"kind": "oom-capacity", "requested_bytes": 2 * GIB},
        "arena_extend_strategy",
    ),
    "tensorrt": ("Error Code 1: Cuda Runtime (out of memory)\n", {"kind": "undetermined"}, "no figures"),
    "llama.cpp": ("ggml: cudaMalloc failed: out of memory\n", {"kind": "undetermined"}, "no figures"),
    "cupy-limit": (
        in_script(CUPY.format("allocated so far: 0 bytes, limit set to: 1,073,741,824 bytes")),
        {"kind": "oom-memory-cap", "bytes": GIB},
        "CUPY_GPU_MEMORY_LIMIT",
    ),
    "deepspeed": (
        "[2031-01-02 03:04:05,1] [INFO] [utils.py:7:see_memory_usage] CPU Virtual Memory:  used = 60.1 GB,"
        " percent = 97.5%\n[2031-01-02 03:04:09,1] [ERROR] [launch.py:3:sigkill_handler] ['python', 'a.py']"
        " exits with return code = -9\n",
        {"kind": "undetermined"},
        "97.5%|offload less",
    ),
    "generate": (
        raised(oom(), ("/env/site-packages/transformers/generation/utils.py", "generate")),
        {"kind": "oom-capacity"},
        "max_new_tokens",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_program_gets_its_own_figures_and_flags(name):
    text, fields, expected = CASES[name]
    wrapped = "\n".join(textwrap.fill(line, 100) for line in text.splitlines())
    for form in text, wrapped, text.replace("\n", "\r\n").encode("utf-16"):
        finding = alarm(form)
        assert {key: ((finding["figures"] or {}) | finding)[key] for key in fields} == fields
    finding = alarm(text)
    assert [part for part in expected.split("|") if part not in words(finding)] == []
    assert [word for word in TRAINING if word in finding["fix"]] == []


@pytest.mark.parametrize(
    "line",
    [
        "[torch_memory_saver.cpp] cuMemCreate CUDA_ERROR_OUT_OF_MEMORY (may not be an issue)",
        "Failed to determine best cudnn convolution algorithm: RESOURCE_EXHAUSTED: Out of memory while"
        " trying to allocate 1000 bytes.",
        "failed to allocate 2.00G (2147483648 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "cc1plus: out of memory allocating 65536 bytes after a total of 1000 bytes",
    ],
)
def test_what_is_no_failure_on_a_gpu_raises_no_alarm(line):
    assert {finding["severity"] for finding in report(line + "\nstep 1\n")["findings"]} <= {"note"}


def test_each_is_found_in_the_middle_of_a_long_log():
    filler = "step 17, loss 0.25, all is well\n" * 70_000
    for name, (text, fields, _) in CASES.items():
        message = text.replace("Traceback (most recent call last):", "")
        assert alarm(filler + message + filler)["kind"] == fields["kind"], name


@pytest.mark.parametrize(
    "message",
    [
        oom(),
        oom(live=10, idle=5),
        oom(live=6, own=6.75, others=[9]),
        "RuntimeError: CUDA error: out of memory",
        "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly",
        "OSError: [WinError 1455] The paging file is too small for this operation to complete.",
    ],
)
def test_windows_is_not_sent_to_linux_tools(message):
    finding = alarm(raised(message, (r"C:\Users\ada\run.py", "main")))
    assert [tool for tool in LINUX if tool in words(finding)] == []
    assert ("paging file" in finding["fix"]) == ("1455" in message)


def test_asking_for_free_memory_is_not_called_opening_a_context():
    finding = alarm(
        raised("RuntimeError: CUDA error: out of memory", ("/env/torch/cuda/memory.py", "mem_get_info"))
    )
    assert "only asks for figures" in words(finding)
    assert "context" not in words(finding)


def test_more_free_than_the_card_is_not_believed():
    finding = alarm(oom(free=64))
    assert (finding["kind"], "not believed" in words(finding)) == ("oom-capacity", True)


def test_an_unknown_error_straight_after_a_refusal_is_a_likely_failure():
    warning = (
        "[W102 03:04:05.6 CUDACachingAllocator.cpp:39] memory allocation failed with OOM on device 3 while"
        " trying to allocate 1048576 bytes (free: 4096, total: 17179869184).\n"
    )
    crash = TRACEBACK + "RuntimeError: API call failed\n"
    finding = alarm(warning + crash)
    assert (finding["device"], finding["figures"]["total_bytes"]) == ("gpu:3", 16 * GIB)
    assert place(finding) == ("/home/ada/net.py", 41)
    assert [found["severity"] for found in report(warning + "step\n" * 500 + crash)["findings"]] == ["note"]


@pytest.mark.parametrize(
    "message",
    [
        "triton.OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.",
        "OutOfMemoryError: out of resource: triton_mm Required: 131072 Hardware limit:101376",
        "RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 131072, available: 101376",
    ],
)
def test_a_kernels_shared_memory_is_a_note(message):
    [note] = report(in_script(message))["findings"]
    assert note["severity"] == "note"
    assert "shared memory than this GPU has for one block (it needs 131072, and" in note["summary"]
    assert "freeing GPU memory will not help" in note["summary"]


@pytest.mark.parametrize(
    "text",
    [
        "Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.25GiB with freed_by_count=0.",
        "out of resource: triton_mm Required: 131072 Hardware limit:101376. Ignoring this choice.",
        "[2031-01-02 03:04:05 TP1] The memory capacity is unbalanced. Some GPUs may be occupied.",
    ],
)
def test_a_refusal_that_the_program_goes_on_from_is_no_failure(text):
    assert report(text)["findings"] == []


@pytest.mark.parametrize(
    "crash",
    [
        TRACEBACK + "KeyError: 'x'\n",
        "Segmentation fault (core dumped)\n",
        "Error: device-side assert triggered\n",
    ],
)
def test_a_log_that_ends_in_a_crash_is_not_free_of_problems(crash):
    table = smi([900], [(0, 7, "C", "python", 890)])
    assert b"no problems found" in run("-", text=table).stdout
    assert b"no problems found" not in run("-", text=table + crash).stdout


@pytest.mark.parametrize(
    "heading",
    [
        "[<ipython-input-3-abc>](https://localhost:8080/#) in squeeze(net)",
        "Cell In[3], [line 7](vscode-notebook-cell:?execution_count=3&line=7)",
    ],
)
def test_a_frame_that_was_pasted_as_a_link(heading):
    text = f"OutOfMemoryError  Traceback (most recent call last)\n{heading}\n----> 7     total = x.sum()\n"
    assert place(alarm(text + oom())) in [("<ipython-input-3-abc>", 7), ("In[3]", 7)]
