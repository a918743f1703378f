use crate::{Flag, InLogs, Layer, Library, Purpose, Setting};

pub static LIBRARY: Library = Library {
    name: "Diffusers",
    layer: Layer::Extension,
    packages: &["diffusers"],
    frames: &[
        ("diffusers/pipelines/", "__call__", Purpose::ImageGeneration),
        ("diffusers/models/autoencoder", "decode", Purpose::ImageDecoding),
        ("diffusers/models/", "get_attention_scores", Purpose::EagerAttention),
    ],
    flags: &[(Flag::DecodesInSlices, "use_slicing"), (Flag::DecodesInTiles, "use_tiling")],
    settings: &[
        (Setting::ModelCheckpointing, "call `model.enable_gradient_checkpointing()`"),
        (
            Setting::OffloadBlocks,
            "keep {model} on the host, and fetch each block as it runs: call its \
             `.enable_group_offload(torch.device(\"cuda\"), num_blocks_per_group=1, use_stream=True)` before anything \
             moves it to the GPU",
        ),
        (
            Setting::Quantise,
            "install bitsandbytes, and load {model} with `quantization_config=diffusers.BitsAndBytesConfig({arguments})`",
        ),
        (Setting::SlicedDecoding, "`vae.enable_slicing()`"),
        (Setting::TiledDecoding, "`vae.enable_tiling()`"),
        (Setting::OffloadModels, "call `pipe.enable_model_cpu_offload()` in place of pipe.to(\"cuda\")"),
    ],
    logs: InLogs {
        source_folders: &["diffusers/pipelines/", "diffusers/models/"],
        remedies: &[
            (
                &[Purpose::ImageDecoding],
                "decode in tiles with vae.enable_tiling(), or offload the other models with \
                 enable_model_cpu_offload()",
            ),
            (
                &[Purpose::ImageGeneration],
                "call the pipeline's enable_model_cpu_offload() in place of .to(\"cuda\"), load it in \
                 half precision or quantised, or use a smaller image, a smaller batch or fewer frames",
            ),
        ],
        ..InLogs::NONE
    },
    ..Library::EMPTY
};

/// An autoencoder's attributes for the side of a tile, in pixels. Each class has one of them.
pub const TILE_SIDES: [&str; 2] = ["tile_sample_min_size", "tile_sample_min_height"];

/// The methods that edits call.
pub mod names {
    pub const ENABLE_SLICING: &str = "enable_slicing";
    pub const ENABLE_TILING: &str = "enable_tiling";
}
