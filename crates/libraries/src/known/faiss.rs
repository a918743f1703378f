use crate::{InLogs, Library, Purpose};

pub static LIBRARY: Library = Library {
    name: "Faiss",
    packages: &["faiss"],
    logs: InLogs {
        names: &["faiss", "StandardGpuResources"],
        remedies: &[(
            &[Purpose::OwnPool],
            "make one StandardGpuResources and reuse it, lower its setTempMemory(), or use a \
                 compressed index",
        )],
        pool_habit: Some(
            "each StandardGpuResources takes up to 1.5 GiB of scratch memory, and cannot use another \
                 library's cache",
        ),
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
