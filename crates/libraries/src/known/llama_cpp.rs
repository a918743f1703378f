use crate::{InLogs, Layer, Library, Purpose};

pub static LIBRARY: Library = Library {
    name: "llama.cpp",
    layer: Layer::Application,
    packages: &["llama_cpp"],
    logs: InLogs {
        names: &["llama.cpp", "llama_", "llama-server", "llama-cli", "graph_reserve"],
        lines: &[
            ("failed to allocate compute", Purpose::ComputeBuffer),
            ("ggml_gallocr_reserve", Purpose::ComputeBuffer),
            ("buffer for kv cache", Purpose::MakesKvCache),
            ("error loading model", Purpose::Load),
        ],
        remedies: &[
            (
                &[Purpose::ComputeBuffer],
                "lower the micro-batch (-ub) or the context (-c), or turn on flash attention (-fa)",
            ),
            (&[Purpose::MakesKvCache], "lower the context (-c), or quantise the KV cache (-ctk q8_0)"),
            (
                &[Purpose::Load],
                "put fewer layers on the GPU (-ngl), use a more quantised model, or share it otherwise \
                 between GPUs (-ts)",
            ),
            (
                &[Purpose::OwnPool],
                "lower the context (-c) or the layers on the GPU (-ngl), or use a more quantised model",
            ),
        ],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
