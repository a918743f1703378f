//! How to need less GPU memory, by what the program was doing and by the operation that failed.
//!
//! A library that the log shows at work gives the remedy in its own terms. The remedies here name no library's
//! settings but PyTorch's.

use vramscope_diagnose::postmortem::explained::Explained;
use vramscope_libraries::Purpose;

use super::servers;

pub fn need_less(explained: &Explained) -> String {
    let context = &explained.context;
    if let Some(remedy) = servers::need_less(explained) {
        return remedy;
    }
    let own = context.activity.and_then(|activity| context.remedy(activity));
    own.unwrap_or(match context.activity {
        Some(Purpose::Save) => {
            "move each tensor to the CPU before it is gathered or copied, or save a sharded checkpoint"
        }
        Some(Purpose::TorchLoad) => MAP_TO_CPU,
        Some(Purpose::Load | Purpose::Build) => {
            "load the weights in half precision or quantised, offload some to the CPU, or spread them over more \
             GPUs. A smaller batch will not help. If the process has loaded a model before, delete that one first"
        }
        Some(Purpose::MakesOptimizerState | Purpose::OptimizerStep) => {
            "make the optimizer's state smaller: use an 8-bit optimizer, train fewer weights (as with LoRA), or \
             shard the state over more GPUs. A smaller batch frees little at this point"
        }
        Some(Purpose::ImageGeneration | Purpose::ImageDecoding) => {
            "use a smaller image or batch, decode in tiles, or quantise or offload the models"
        }
        Some(Purpose::Generation | Purpose::Serving) => {
            "use fewer or shorter prompts at once, generate fewer tokens, or quantise the weights"
        }
        Some(Purpose::Evaluation | Purpose::GathersPredictions) => {
            "evaluate with a smaller batch, and move each batch's results to the CPU"
        }
        Some(Purpose::Trainer | Purpose::Backward) if !context.shows(Purpose::ActivationCheckpointing) => {
            "use a smaller batch with gradient accumulation, activation checkpointing or mixed precision. If a \
             batch of 1 does not fit, shorten the inputs, train fewer weights or shard the model"
        }
        Some(Purpose::Trainer | Purpose::Backward | Purpose::ActivationCheckpointing) => {
            "use a smaller batch or shorter inputs, train fewer weights, or shard the model"
        }
        Some(Purpose::NoGrad) => {
            "use a smaller batch or input, or weights that are in half precision, quantised or offloaded"
        }
        _ => {
            "use a smaller batch or input, or weights that are in half precision, quantised, offloaded or spread \
             over more GPUs. If no gradients are needed, run under torch.no_grad(); if they are, checkpoint activations"
        }
    })
    .into()
}

pub const MAP_TO_CPU: &str = "pass map_location=\"cpu\" to torch.load. Without it, each tensor goes back to the \
                              GPU that it was saved from, beside whatever is there";

/// The cure for the operation that failed, where it has one of its own.
pub fn for_operation(explained: &Explained) -> Option<&'static str> {
    let context = &explained.context;
    // A serving engine chooses its own kernels.
    let operation = context.operation().filter(|_| context.engine.is_none())?;
    context.remedy(operation).or(match operation {
        Purpose::EagerAttention => Some(
            "this attention makes a whole matrix of scores: use scaled_dot_product_attention or flash attention, or a \
             shorter input",
        ),
        Purpose::FusedAttention => Some(
            "so large a request suggests that scaled_dot_product_attention fell back to its plain kernel, or was given \
             a full mask: use half precision and no mask on a GPU that has a fused kernel, or a shorter input",
        ),
        Purpose::Loss => Some(
            "the logits take batch x length x classes: compute the output layer and the loss in chunks, or use a \
             smaller batch or a shorter input",
        ),
        _ => None,
    })
}

pub const REBUILD: &str = "a compiled extension that was built for another GPU runs none of its kernels, and then \
                           asks for sizes that it reads from uninitialised memory: rebuild it for this GPU, with \
                           TORCH_CUDA_ARCH_LIST set to the GPU's compute capability";
