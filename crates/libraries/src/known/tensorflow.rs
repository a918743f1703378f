use crate::{InLogs, Library, Purpose, Setting};

pub static LIBRARY: Library = Library {
    name: "TensorFlow",
    packages: &["tensorflow"],
    settings: &[(Setting::SmallerPool, "set TF_FORCE_GPU_ALLOW_GROWTH=true")],
    logs: InLogs {
        names: &["tensorflow.", "tensorflow/core/", "tensorflow/python/", "tensorflow\\"],
        remedies: &[(&[Purpose::OwnPool], "use a smaller batch or mixed precision")],
        pool_habit: Some("TensorFlow takes nearly all that is free as it starts"),
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
