use crate::{InLogs, Layer, Library, Purpose, Setting};

pub static LIBRARY: Library = Library {
    name: "Diffusers",
    layer: Layer::Extension,
    packages: &["diffusers"],
    frames: &[
        ("diffusers/pipelines/", "__call__", Purpose::ImageGeneration),
        ("diffusers/models/autoencoder", "decode", Purpose::ImageDecoding),
        ("diffusers/models/", "get_attention_scores", Purpose::EagerAttention),
    ],
    settings: &[(Setting::ModelCheckpointing, "call `model.enable_gradient_checkpointing()`")],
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
