use crate::{InLogs, Layer, Library, Purpose};

pub static LIBRARY: Library = Library {
    name: "ComfyUI",
    layer: Layer::Application,
    packages: &["comfy", "comfy_extras"],
    frames: &[
        ("comfy/", "", Purpose::ImageGeneration),
        ("comfy_extras/", "", Purpose::ImageGeneration),
        ("custom_nodes/", "", Purpose::ImageGeneration),
        ("comfy/sd.py", "decode", Purpose::ImageDecoding),
    ],
    logs: InLogs {
        source_folders: &["comfy/", "comfy_extras/", "custom_nodes/"],
        lines: &[
            ("Got an OOM, unloading all loaded models", Purpose::ImageGeneration),
            ("Prompt executed in ", Purpose::ImageGeneration),
            ("!!! Exception during processing", Purpose::ImageGeneration),
        ],
        remedies: &[
            (
                &[Purpose::ImageDecoding],
                "use the node VAE Decode (Tiled) with a smaller tile_size, or a smaller image or fewer \
                 frames",
            ),
            (
                &[Purpose::ImageGeneration],
                "use a smaller image, a smaller batch or fewer frames; load quantised weights; unload or \
                 offload the other models, as --lowvram does; and decode in tiles",
            ),
        ],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};
