//! How to let go of what a job held at its failure and had no need of.

use vramscope_diagnose::in_the_way::{Needless, SkipsSync};
use vramscope_libraries::accelerate::SYNC_EACH_BATCH;
use vramscope_report::Bytes;

use crate::phrases::listed;

pub fn release(needless: &Needless) -> String {
    match needless {
        Needless::Checkpoint { edited, .. } => format!(
            "the checkpoint is a second copy of the weights, beside the model. Read it onto the CPU, and \
             load_state_dict copies it over: {}",
            edited
                .as_ref()
                .map_or("pass `map_location=\"cpu\"` to torch.load".into(), |call| format!("`{call}`"))
        ),
        Needless::LoadedState { name, bytes } => format!(
            "{name} holds at least {} on the GPU, and this line makes a second copy of it there. Keep {name} on the CPU: \
             load_state_dict copies each tensor over",
            Bytes(*bytes)
        ),
        Needless::SpentGradients { bytes, clearings } => format!(
            "the last step's gradients ({}) stay until the next step begins. Drop them once the optimizer has used them: put {}",
            Bytes(*bytes),
            listed(clearings.iter().map(|(statement, line)| format!("`{statement}` after line {line}")))
        ),
        Needless::UnshardedGradients { bytes, how } => {
            let (cause, cure) = match how {
                SkipsSync::NoSync => ("under no_sync()", "Leave no_sync() out"),
                SkipsSync::Flag => (
                    "while gradient sync is off",
                    "Call `set_requires_gradient_sync(True)` for every micro-batch",
                ),
                SkipsSync::Accumulate => ("under accumulate(), which calls no_sync()", SYNC_EACH_BATCH),
            };
            format!(
                "{cause}, FSDP keeps the whole model's gradients on every rank, which is at least {} more than its \
                 share. {cure}: the gradients still add up over the micro-batches, in shards",
                Bytes(*bytes)
            )
        }
        Needless::Buckets { name, bytes } => format!(
            "DDP's buckets ({}) stay on the GPU after its model has left, until the wrapper is freed. Keep only \
             {name}.module, let go of {name} itself, and wrap the model again if it is to train again",
            Bytes(*bytes)
        ),
        Needless::IdleModel { expression, bytes, line, runs_again } => {
            let (state, back) = match runs_again {
                true => ("does not run during", ", and move it back to the GPU after that statement"),
                false => ("has done its work before", ""),
            };
            format!(
                "{expression} {state} line {line}, but its weights ({}) stay on the GPU: put `{expression}.cpu()` \
                 before that line{back}",
                Bytes(*bytes)
            )
        }
        Needless::GraphBreak { line } => format!(
            "after the graph break at line {line}, torch.compile can keep the variables from before it alive, \
             whatever `del` says. Delete them before the break, remove the break (fullgraph=True shows its \
             reason), or run this function uncompiled"
        ),
        Needless::OldValues { names, bytes, line, release } => {
            let holds = if names.len() == 1 { "holds its old value" } else { "hold their old values" };
            let (names, bytes) = (listed(names.iter().map(|&name| name.into())), Bytes(*bytes));
            format!(
                "{names} still {holds} ({bytes}) while line {line} runs: put `{release}` before that line"
            )
        }
    }
}
