use crate::{Behaviour, Layer, Library};

pub static LIBRARY: Library = Library {
    name: "NumPy",
    layer: Layer::Framework,
    packages: &["numpy"],
    calls: &[
        (
            &["numpy"],
            "array concatenate hstack max mean median min stack std sum vstack",
            Behaviour::ComputesAnything,
        ),
        (&["numpy"], "save savez savez_compressed", Behaviour::Saves),
    ],
    plain_classes: "numpy.ndarray numpy.generic numpy.bool numpy.bool_ numpy.float32 numpy.float64 numpy.int32 numpy.int64",
    ..Library::EMPTY
};
