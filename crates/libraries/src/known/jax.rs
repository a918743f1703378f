use crate::{Binary, Library};

pub static LIBRARY: Library = Library {
    name: "JAX",
    packages: &["jax"],
    binaries: &[Binary {
        names: &["xla", "jax"],
        comes_with_pytorch: false,
        cure: Some("set XLA_PYTHON_CLIENT_PREALLOCATE=false, or lower XLA_PYTHON_CLIENT_MEM_FRACTION"),
    }],
    ..Library::EMPTY
};
