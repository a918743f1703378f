use crate::{Binary, InLogs, Library, Purpose, Setting};

pub static LIBRARY: Library = Library {
    name: "JAX",
    packages: &["jax"],
    binaries: &[Binary {
        names: &["xla", "jax"],
        comes_with_pytorch: false,
        cure: Some("set XLA_PYTHON_CLIENT_PREALLOCATE=false, or lower XLA_PYTHON_CLIENT_MEM_FRACTION"),
    }],
    settings: &[(Setting::SmallerPool, "lower XLA_PYTHON_CLIENT_MEM_FRACTION")],
    logs: InLogs {
        names: &["jax.", "jax/", "jaxlib", "JaxRuntimeError"],
        remedies: &[(
            &[Purpose::OwnPool],
            "use a smaller batch or jax.checkpoint. If the rest of the card is free, raise \
                 XLA_PYTHON_CLIENT_MEM_FRACTION",
        )],
        pool_habit: Some("JAX takes 75% of the card as it starts, and by default no more"),
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
