use crate::{InLogs, Library, Purpose};

pub static LIBRARY: Library = Library {
    name: "ONNX Runtime",
    packages: &["onnxruntime"],
    logs: InLogs {
        names: &["onnxruntime"],
        remedies: &[(
            &[Purpose::OwnPool],
            "use a smaller batch or input. Give the CUDA provider \
                 arena_extend_strategy=kSameAsRequested, and check its gpu_mem_limit",
        )],
        pool_habit: Some(
            "its arena doubles as it grows, and keeps what it has taken. With the CPU provider this \
                 is the host's memory",
        ),
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
