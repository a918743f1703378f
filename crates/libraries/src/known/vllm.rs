use crate::{Layer, Library, Setting};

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
    ],
    ..Library::EMPTY
};
