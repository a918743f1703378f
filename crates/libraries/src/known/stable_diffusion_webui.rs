//! AUTOMATIC1111's web UI, and its forks. Their flags for offloading differ.

use crate::{InLogs, Layer, Library, Purpose};

pub static LIBRARY: Library = Library {
    name: "Stable Diffusion web UI",
    layer: Layer::Application,
    frames: &[
        ("modules/processing.py", "", Purpose::ImageGeneration),
        ("modules/call_queue.py", "", Purpose::ImageGeneration),
        ("modules/sd_", "", Purpose::ImageGeneration),
        ("modules_forge/", "", Purpose::ImageGeneration),
    ],
    logs: InLogs {
        source_folders: &["modules/processing.py", "modules/call_queue.py", "modules/sd_", "modules_forge/"],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
