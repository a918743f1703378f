use crate::{InLogs, Layer, Library, Purpose, Setting};

pub static LIBRARY: Library = Library {
    name: "SGLang",
    layer: Layer::Application,
    packages: &["sglang"],
    settings: &[
        (Setting::MemoryShare, "--mem-fraction-static"),
        (Setting::ConcurrentRequests, "--max-running-requests"),
        (Setting::BatchedTokens, "--chunked-prefill-size"),
        (Setting::FewerGraphs, "lower --cuda-graph-max-bs (--cuda-graph-max-bs-decode in newer releases)"),
        (Setting::TensorParallelism, "--tp-size"),
        (Setting::HostCacheSize, "--hicache-ratio or --hicache-size"),
    ],
    frames: &[
        ("sglang/", "", Purpose::Serving),
        ("sglang/", "load_model", Purpose::LoadsServedWeights),
        ("sglang/", "load_weights", Purpose::LoadsServedWeights),
        ("sglang/", "create_weights", Purpose::LoadsServedWeights),
        ("sglang/", "capture_one_batch_size", Purpose::CapturesGraphs),
        ("sglang/", "capture_one_shape", Purpose::CapturesGraphs),
        ("sglang/", "capture_cuda_graphs", Purpose::CapturesGraphs),
        ("sglang/", "init_cuda_graphs", Purpose::CapturesGraphs),
        ("sglang/", "init_device_graphs", Purpose::CapturesGraphs),
        ("sglang/", "resume_memory_occupation", Purpose::Waking),
    ],
    logs: InLogs {
        names: &["sglang"],
        source_folders: &["sglang/srt/"],
        lines: &[("cuda graph failed", Purpose::Serving), ("cuda graph failed", Purpose::CapturesGraphs)],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
