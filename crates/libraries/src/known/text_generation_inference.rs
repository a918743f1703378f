use crate::{InLogs, Layer, Library, Purpose};

pub static LIBRARY: Library = Library {
    name: "Text Generation Inference",
    layer: Layer::Application,
    packages: &["text_generation_server"],
    frames: &[("text_generation_server/", "", Purpose::Serving)],
    logs: InLogs {
        source_folders: &["text_generation_server/"],
        remedies: &[(
            &[Purpose::Serving],
            "lower --max-batch-prefill-tokens or --max-total-tokens, or use --quantize or more GPUs",
        )],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
