use crate::{Binary, InLogs, Library, Purpose, Setting};

pub static LIBRARY: Library = Library {
    name: "CuPy",
    packages: &["cupy"],
    binaries: &[Binary {
        names: &["cupy", "runtime.cpython"],
        comes_with_pytorch: false,
        cure: Some(
            "drop the arrays that are no longer needed, and call cupy.get_default_memory_pool().free_all_blocks()",
        ),
    }],
    settings: &[(Setting::PoolLimit, "CUPY_GPU_MEMORY_LIMIT, or the pool's set_limit()")],
    logs: InLogs {
        names: &["cupy"],
        remedies: &[(&[Purpose::OwnPool], "delete arrays that are done with, or work in chunks")],
        pool_habit: Some(
            "CuPy gives back its idle blocks before it fails, but cannot use another library's cache",
        ),
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
