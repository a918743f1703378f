use crate::{Binary, Library};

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
    ..Library::EMPTY
};
