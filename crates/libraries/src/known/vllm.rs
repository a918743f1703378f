use crate::{InLogs, Layer, Library, Purpose, Setting};

pub static LIBRARY: Library = Library {
    name: "vLLM",
    layer: Layer::Application,
    packages: &["vllm"],
    settings: &[
        (Setting::MemoryShare, "gpu_memory_utilization"),
        (Setting::CacheSize, "kv_cache_memory_bytes"),
        (Setting::ConcurrentRequests, "max_num_seqs"),
        (Setting::BatchedTokens, "max_num_batched_tokens"),
        (Setting::FewerGraphs, "do without them: enforce_eager"),
        (Setting::TensorParallelism, "tensor_parallel_size"),
        (Setting::ContextLength, "max_model_len"),
        (Setting::QuantisedCache, "kv_cache_dtype=fp8"),
    ],
    frames: &[
        ("vllm/", "", Purpose::Serving),
        ("vllm/", "load_model", Purpose::LoadsServedWeights),
        ("vllm/", "load_weights", Purpose::LoadsServedWeights),
        ("vllm/", "create_weights", Purpose::LoadsServedWeights),
        ("vllm/", "profile_run", Purpose::Profiles),
        ("vllm/", "initialize_kv_cache", Purpose::MakesKvCache),
        ("vllm/v1/worker/extensible_kv_cache.py", "", Purpose::MakesKvCache),
        ("vllm/", "capture_model", Purpose::CapturesGraphs),
        ("vllm/", "wake_up", Purpose::Waking),
        ("vllm/", "_get_prompt_logprobs_dict", Purpose::PromptLogprobs),
    ],
    logs: InLogs {
        names: &["vllm"],
        source_folders: &[
            "vllm/v1/",
            "vllm/engine/",
            "vllm/worker/",
            "vllm/executor/",
            "vllm/model_executor/",
            "vllm/entrypoints/",
            "vllm/device_allocator/",
        ],
        lines: &[
            ("Failed to load model - not enough GPU memory", Purpose::Serving),
            ("Failed to load model - not enough GPU memory", Purpose::LoadsServedWeights),
        ],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
