use crate::Library;

pub static LIBRARY: Library = Library {
    name: "vramscope",
    packages: &["vramscope"],
    landmark: Some("vramscope/_native.abi3.so"),
    ..Library::EMPTY
};
