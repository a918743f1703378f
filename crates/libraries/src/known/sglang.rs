use crate::{Layer, Library, Setting};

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
    ],
    ..Library::EMPTY
};
