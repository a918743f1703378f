use crate::{InLogs, Library, Purpose};

pub static LIBRARY: Library = Library {
    name: "RAPIDS",
    packages: &["rmm", "cudf", "cuml", "cugraph"],
    logs: InLogs {
        names: &["rmm", "cudf", "cuml", "cugraph", "rapids"],
        remedies: &[(
            &[Purpose::OwnPool],
            "work on smaller partitions, or spill to the host with \
                 rmm.reinitialize(managed_memory=True)",
        )],
        pool_habit: Some(
            "its allocator cannot use another library's cache, nor pass its own maximum_pool_size",
        ),
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
