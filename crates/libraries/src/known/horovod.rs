use crate::{Launcher, Library};

pub static LIBRARY: Library =
    Library { name: "Horovod", launchers: &[Launcher::Program("horovodrun")], ..Library::EMPTY };
