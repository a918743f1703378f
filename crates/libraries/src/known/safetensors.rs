use crate::{Library, Purpose};

pub static LIBRARY: Library = Library {
    name: "safetensors",
    packages: &["safetensors"],
    frames: &[("safetensors/torch.py", "", Purpose::Load)],
    ..Library::EMPTY
};
