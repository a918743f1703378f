use crate::{InLogs, Layer, Library, Purpose};

pub static LIBRARY: Library = Library {
    name: "LMDeploy",
    layer: Layer::Application,
    packages: &["lmdeploy"],
    frames: &[("lmdeploy/", "", Purpose::Serving)],
    logs: InLogs {
        source_folders: &["lmdeploy/"],
        remedies: &[(
            &[Purpose::Serving],
            "lower cache_max_entry_count, which leaves more room outside the KV cache, or \
                 session_len, or use a quantised model",
        )],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
