"""`explain` says only what a log shows, and what the program was doing chooses the advice."""

import pytest
from explaining import alarm, oom, report, run

PACKAGES = "/env/lib/python3.12/site-packages"
DRIVER = "RuntimeError: CUDA error: out of memory"
CALL = ("torch/nn/modules/module.py", "_call_impl")
TRAINER = ("transformers/trainer.py", "train")
STEP = ("torch/optim/optimizer.py", "wrapper")


def raised(message, *frames):
    """Each frame is a path, a function and perhaps its source. A relative path is an installed one."""
    text = "Traceback (most recent call last):\n"
    for path, function, *source in frames:
        file = path if path.startswith("/") else f"{PACKAGES}/{path}"
        text += f'  File "{file}", line 12, in {function}\n    {source[0] if source else "call()"}\n'
    return f"{text}{message}\n"


def on_line(source, message):
    return raised(message, ("/home/ada/run.py", "main", source))


GGML = "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 700.00 MiB on device 1: cudaMalloc failed:"
GGML += " out of memory\n"
MMAP = "RuntimeError: unable to mmap {} bytes from file </data/a>: Cannot allocate memory (12)"
GIANT, ABSURD = oom(request=40, free=14, live=1), oom(request=50_000, free=14, live=1)

# The text, its kind, what must be said, and what must not.
CASES = {
    "training": (raised(oom(), TRAINER, CALL), "oom-capacity", "per_device_train_batch_size", ""),
    "training by hand": (on_line("loss.backward()", oom()), "oom-capacity", "accumulation", "per_device"),
    "another trainer of a transformers model": (
        raised(
            oom(), ("lightning/pytorch/trainer/call.py", "fit"), ("transformers/models/a/b.py", "forward")
        ),
        "oom-capacity",
        "during training",
        "per_device",
    ),
    "inference": (
        raised(oom(), ("torch/utils/_contextlib.py", "decorate_context"), CALL),
        "oom-capacity",
        "offloaded",
        "accumulation|no_grad",
    ),
    "nothing shows which": (oom(free=0, live=22), "oom-capacity", "quantised|offloaded", "accumulation"),
    "a name is no evidence": (
        raised(oom(), ("/home/ada/vllm/train.py", "load_model")),
        "oom-capacity",
        "smaller batch",
        "while|gpu_memory_utilization",
    ),
    "a folder with a library's name": (
        raised(oom(), ("/home/ada/transformers/trainer.py", "train"), CALL),
        "oom-capacity",
        "smaller batch",
        "per_device",
    ),
    "a library's checkout": (
        raised(oom(), ("/home/ada/transformers/src/transformers/trainer.py", "train"), CALL),
        "oom-capacity",
        "per_device_train_batch_size",
        "",
    ),
    "evaluation": (
        raised(oom(), TRAINER, ("transformers/trainer.py", "evaluation_loop"), CALL),
        "oom-capacity",
        "per_device_eval_batch_size",
        "train_batch",
    ),
    "gathering predictions": (
        raised(oom(), TRAINER, ("transformers/trainer_pt_utils.py", "nested_concat")),
        "oom-capacity",
        "preprocess_logits_for_metrics",
        "train_batch",
    ),
    "the optimizer": (raised(oom(), TRAINER, STEP), "oom-capacity", "8-bit optimizer", "accumulation"),
    "a forward pass inside the optimizer's step": (
        raised(oom(), TRAINER, STEP, CALL),
        "oom-capacity",
        "accumulation",
        "8-bit",
    ),
    "loading": (
        raised(oom(), ("transformers/modeling_utils.py", "from_pretrained")),
        "oom-capacity",
        "while loading|device_map",
        "accumulation|leak",
    ),
    "a traceback pasted after its message": (
        oom() + raised("", ("torch/nn/modules/module.py", "_apply")),
        "oom-capacity",
        "smaller batch will not help",
        "",
    ),
    "reading a checkpoint": (on_line("torch.load(path)", DRIVER), "undetermined", "map_location", ""),
    "saving": (
        f"hooks.py:9: UserWarning: Failed to clone() tensor with name out.bias. Error: {oom()}",
        "oom-capacity",
        "offload_to_cpu|may be broken",
        "accumulation",
    ),
    "decoding an image": (
        raised(
            "torch.OutOfMemoryError: Allocation on device ",
            ("/home/ada/ui/comfy/sd.py", "decode"),
            ("/home/ada/ui/comfy/ldm/models/autoencoder.py", "decode"),
            CALL,
        ),
        "undetermined",
        "Tiled",
        "whole message",
    ),
    "a pipeline": (
        raised(oom(), ("diffusers/pipelines/flux/pipeline.py", "__call__"), CALL),
        "oom-capacity",
        "enable_model_cpu_offload",
        "lowvram",
    ),
    "eager attention": (
        raised(GIANT, CALL, ("transformers/models/a/b.py", "eager_attention_forward")),
        "oom-giant-request",
        "sdpa",
        "broadcast",
    ),
    "a large loss": (
        on_line("F.cross_entropy(logits, labels)", oom(request=4)),
        "oom-capacity",
        "in chunks",
        "broadcast",
    ),
    "a small loss": (on_line("F.cross_entropy(logits, labels)", oom()), "oom-capacity", "batch", "logits"),
    "an extension's garbage": (
        raised(ABSURD, ("voxels/__init__.py", "forward")),
        "oom-giant-request",
        "rebuild",
        "",
    ),
    "an operator's wrong size": (
        raised(ABSURD, ("torch/nn/functional.py", "pad")),
        "oom-giant-request",
        "shapes",
        "rebuild",
    ),
    "an extension's own allocation": (
        on_line("knn(points)", "MemoryError: std::bad_alloc: cudaErrorMemoryAllocation: out of memory"),
        "undetermined",
        "rebuild",
        "RAPIDS|rmm",
    ),
    "a wording without its library": (
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.00GiB.",
        "oom-capacity",
        "2.00 GiB",
        "JAX|TensorFlow|XLA",
    ),
    "a second allocator": (oom(live=2, own=15.7), "outside-allocator", "second", "JAX|TensorFlow|CuPy"),
    "shortened by hand": ("torch.OutOfMemoryError: Tried to allocate 3.50 GiB.", "undetermined", "3.50", ""),
    "a compute buffer": (
        GGML + "llama_init_from_model: failed to allocate compute buffers",
        "oom-capacity",
        "700 MiB on GPU 1|-ub",
        "no figures",
    ),
    "ggml in another program": (GGML, "oom-capacity", "700 MiB", "llama"),
    "a small mapping": (MMAP.format(8192), "oom-host", "max_map_count", "DataLoader"),
    "a large mapping": (MMAP.format(9 << 30), "oom-host", "swap", "max_map_count"),
    "Metal's largest buffer": (
        "RuntimeError: Invalid buffer size: 14.50 GB",
        "oom-giant-request",
        "Metal|14.50 GiB",
        "",
    ),
    "a check of the host's memory": (
        "Error: model requires more system memory (21.5 GiB) than is available (12.0 GiB)",
        "oom-host",
        "RAM|page cache",
        "Ollama",
    ),
    "pinning": (on_line("torch.empty(n, pin_memory=True)", DRIVER), "oom-host", "pin less", "nvidia-smi"),
    "pinning, by the driver's words": (
        "failed to alloc 1073741824 bytes on host: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "oom-host",
        "pinned",
        "card",
    ),
    "the host's, on Windows": (
        r"[enforce fail at ..\c10\core\a.cpp:7] not enough memory: you tried to allocate 9000 bytes.",
        "oom-host",
        "paging file",
        "DataLoader",
    ),
    "a lost worker": (
        "Worker exit type: SYSTEM_ERROR Worker unexpectedly exits with a connection error code 2.",
        "undetermined",
        "dmesg",
        "",
    ),
    "idle cache that covers the request": (
        "ERROR 01-02 03:04:05 [engine.py:9] " + oom(request=0.5, free=0.4, live=14.2, idle=0.7),
        "oom-capacity",
        "may get this request through|gpu_memory_utilization",
        "does not apply|accumulation",
    ),
    "fragments on a full card": (oom(live=14, idle=1), "fragmentation", "nearly full|smaller batch", ""),
    "a server's helpers": (
        raised(
            oom(live=13.5, own=14.25, others=[0.5] * 3), ("vllm/v1/runner.py", "_get_prompt_logprobs_dict")
        ),
        "oom-capacity",
        "logprobs|max_num_batched_tokens",
        "set_device|map_location",
    ),
    "virtual addresses": (
        "RuntimeError: [ExpandableSegmentVA] Failed to reserve 96636764160 bytes (90 GiB) of virtual address",
        "oom-memory-cap",
        "expandable_segments_reserve",
        "",
    ),
    "a MemPool": (
        oom(free=7, live=7.5).strip() + " The custom allocator backing this MemPool returned nullptr.",
        "undetermined",
        "MemPool's",
        "WSL|after it",
    ),
    "expandable segments that are on": (
        oom(live=10, idle=5).partition(" If reserved")[0] + " expandable_segments is enabled.",
        "fragmentation",
        "on already",
        "PYTORCH_ALLOC_CONF",
    ),
    "another framework's figures": (
        "Out of memory error on GPU 1. Cannot allocate 64.000000MB memory on GPU 1",
        "oom-capacity",
        "64 MiB on GPU 1",
        "",
    ),
    "an unknown wording": (
        on_line("device.run()", "WidgetError: insufficient device memory for 3 tiles"),
        "undetermined",
        "not recognised|insufficient device memory for 3 tiles",
        "",
    ),
    "an owner that gpustat cannot name": (
        "[2] NVIDIA L4 | 60'C, 90 % | 9000 / 23034 MB | (null)",
        "undetermined",
        "on GPU 2 has no owner",
        "",
    ),
}


@pytest.mark.parametrize(("text", "kind", "said", "unsaid"), CASES.values(), ids=CASES)
def test_the_advice_fits_what_the_log_shows(text, kind, said, unsaid):
    finding = alarm(text)
    words = " ".join([finding["summary"], finding["fix"], *finding["details"]])
    assert finding["kind"] == kind
    assert [part for part in said.split("|") if part not in words] == [], words
    assert [part for part in unsaid.split("|") if part and part in words] == [], words


def test_a_failure_that_is_not_known_is_not_ruled_out():
    shown = run("-", text=on_line("device.run()", "WidgetError: status 7")).stdout.decode()
    assert "not recognised" in shown
    assert "no sign" not in shown


@pytest.mark.parametrize(
    "text",
    [
        "I get an out of memory error after ten steps",
        '    raise RuntimeError("Error: not enough memory")',
        "ERROR: not enough memory for the cache, falling back to the disk",
    ],
)
def test_talk_of_memory_is_no_failure(text):
    assert report(text)["findings"] == []


def test_a_buffer_that_is_tried_again_with_less_is_a_warning():
    assert alarm(GGML + "compute buffer allocation failed, retrying without it")["severity"] == "warning"
