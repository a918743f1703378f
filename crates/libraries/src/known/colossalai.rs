use crate::{Launcher, Library};

pub static LIBRARY: Library = Library {
    name: "Colossal-AI",
    launchers: &[Launcher::Subcommand("colossalai", "run")],
    ..Library::EMPTY
};
