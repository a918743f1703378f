use crate::{InLogs, Layer, Library, Purpose};

pub static LIBRARY: Library = Library {
    name: "TensorRT-LLM",
    layer: Layer::Application,
    packages: &["tensorrt_llm"],
    frames: &[("tensorrt_llm/", "", Purpose::Serving)],
    logs: InLogs {
        source_folders: &["tensorrt_llm/"],
        remedies: &[(
            &[Purpose::Serving],
            "lower the KV cache's free_gpu_memory_fraction, max_batch_size or max_num_tokens, or use \
                 a quantised model",
        )],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
