use crate::{InLogs, Layer, Library, Purpose};

pub static LIBRARY: Library = Library {
    name: "Ollama",
    layer: Layer::Application,
    packages: &["ollama"],
    logs: InLogs {
        names: &["ollama"],
        remedies: &[(
            &[Purpose::OwnPool],
            "lower num_ctx or OLLAMA_NUM_PARALLEL, put fewer layers on the GPU with num_gpu, or use a \
                 smaller model",
        )],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
