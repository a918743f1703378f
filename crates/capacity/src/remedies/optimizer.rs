//! The optimizer's temporaries and state, and training fewer parameters.

use vramscope_report::Role;

use crate::job::{Job, setting};
use crate::model::Module;
use crate::step::{Label, Step, Tensor};

/// Adapters are about a hundredth of the weights that they adapt.
const ADAPTERS: (u64, u64) = (1, 100);
/// Those of PyTorch's optimizers that bitsandbytes has in 8 bits.
const IN_8_BITS: [&str; 5] = ["Adam", "AdamW", "Adagrad", "RMSprop", "SGD"];

pub fn has_temporaries(job: &Job, steps: &[Step]) -> bool {
    let is_lean =
        |found| setting(found, "fused") == Some("True") || setting(found, "foreach") == Some("False");
    // Only PyTorch's own optimizers are known to have the choice.
    let is_torchs = |t: &Tensor| {
        t.operator.name.starts_with("_foreach")
            || t.stack == Default::default()
            || job.code.places(t.stack).any(|place| place.function.starts_with("_multi_tensor"))
    };
    !job.optimizer().is_some_and(is_lean)
        && steps.iter().any(|step| step.tensors.iter().any(|t| t.is_optimizers_temporary() && is_torchs(t)))
}

pub fn fuse(step: &mut Step) {
    step.tensors.retain(|tensor| !tensor.is_optimizers_temporary());
}

pub fn has_large_state(job: &Job, steps: &[Step]) -> bool {
    let is_wide = |t: &Tensor| t.role == Role::OptimizerState && t.is_float();
    job.optimizer().is_none_or(|optimizer| IN_8_BITS.contains(&optimizer.class.as_str()))
        && steps.iter().any(|step| step.tensors.iter().any(is_wide))
}

/// An 8-bit optimizer keeps a float32 scale for each 256 values, and works in place.
pub fn quantise(step: &mut Step) {
    fuse(step);
    for state in step.tensors.iter_mut().filter(|t| t.role == Role::OptimizerState && t.is_float()) {
        let values = state.bytes / state.dtype.map_or(4, |dtype| dtype.size());
        state.bytes = values + values / 64;
    }
}

pub fn is_mostly_frozen(job: &Job) -> bool {
    let weights = || job.model.modules.iter().flat_map(|module| module.weights());
    let count = |trained: bool| {
        weights().filter(|w| w.is_trained == trained).map(|w| w.dims.iter().product::<u64>()).sum::<u64>()
    };
    count(false) > count(true) * 4
}

/// Adapters go on the linear layers of repeated blocks.
pub fn can_freeze(job: &Job) -> bool {
    let is_linear =
        |module: &Module| module.class == "Linear" || module.matrix().is_some_and(|dims| dims.len() == 2);
    let is_adaptable = |module: &Module| module.block.is_some() && is_linear(module);
    job.trains && job.model.modules.iter().any(is_adaptable) && !is_mostly_frozen(job)
}

/// With an adapter on every linear layer, the same activations are saved as before.
pub fn freeze(step: &mut Step) {
    step.scale(ADAPTERS, |tensor| {
        matches!(tensor.role, Role::Gradient | Role::OptimizerState)
            || tensor.label == Some(Label::Buckets)
            || tensor.is_optimizers_temporary()
    });
}
