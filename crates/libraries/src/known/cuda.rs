//! NVIDIA's libraries.

use crate::{Binary, Layer, Library};

pub static LIBRARY: Library = Library {
    name: "CUDA",
    layer: Layer::Support,
    binaries: &[
        Binary {
            names: &["cufft"],
            comes_with_pytorch: false,
            cure: Some(
                "cuFFT keeps a plan for each shape: pad to one length or a few (the n= argument), or lower \
                 torch.backends.cuda.cufft_plan_cache.max_size",
            ),
        },
        Binary {
            names: &["nccl"],
            comes_with_pytorch: true,
            cure: Some(
                "each process group has buffers of its own: make groups once and reuse them, or call \
                 destroy_process_group(group) on each",
            ),
        },
        Binary {
            names: &["cublas"],
            comes_with_pytorch: true,
            cure: Some(
                "each thread gets a handle with memory of its own: reuse a few threads in place of starting new ones",
            ),
        },
        Binary {
            names: &["cudnn"],
            comes_with_pytorch: false,
            cure: Some(
                "each thread gets a handle with memory of its own: reuse a few threads in place of starting new ones",
            ),
        },
    ],
    ..Library::EMPTY
};

/// Parts of the names of cards from before Ampere. A recording has a card's name, and not its capability.
const WITHOUT_BFLOAT16: [&str; 8] =
    ["Tesla", "GTX", "RTX 20", "TITAN", "Quadro", "V100", "NVIDIA T4", "NVIDIA T1"];

pub fn has_bfloat16(card: &str) -> bool {
    card.contains("Ada") || !WITHOUT_BFLOAT16.iter().any(|part| card.contains(part))
}
