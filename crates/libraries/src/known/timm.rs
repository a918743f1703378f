use crate::{Library, Setting};

pub static LIBRARY: Library = Library {
    name: "timm",
    packages: &["timm"],
    settings: &[(Setting::ModelCheckpointing, "call `model.set_grad_checkpointing()`")],
    ..Library::EMPTY
};
