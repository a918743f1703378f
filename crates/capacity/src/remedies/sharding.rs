//! Changes that need DDP, or several ranks.

use rustc_hash::FxHashMap;
use vramscope_report::Role;

use crate::job::Job;
use crate::model::ModuleId;
use crate::step::{Label, NEVER, Phase, Step, Tensor};

/// FSDP gathers the next block while it runs this one.
const BLOCKS_GATHERED: u64 = 2;

/// Each gradient is copied into its bucket and dropped.
pub fn view_buckets(step: &mut Step) {
    step.add_gradients_in_place();
    step.tensors.retain(|tensor| tensor.role != Role::Gradient);
}

pub fn shard_optimizer(job: &Job, step: &mut Step) {
    step.scale((1, job.ranks), |t| t.role == Role::OptimizerState || t.is_optimizers_temporary());
}

/// The numbers of parameters in the largest block, outside all blocks, and in all.
fn division(job: &Job, step: &Step) -> Option<(u64, u64, u64)> {
    let weights = job.model.modules.iter().flat_map(|module| {
        module.weights().map(|weight| (module.block, weight.dims.iter().product::<u64>()))
    });
    // Where FSDP has flattened the weights, their gradients still show them.
    let gradients = (step.tensors.iter())
        .filter(|t| t.phase == Phase::Backward && !t.per_sample && t.dims.len() > 1)
        .filter_map(|t| Some((job.model.block(t.module), t.elements()?)));
    divide(weights).or_else(|| divide(gradients))
}

fn divide(sizes: impl Iterator<Item = (Option<ModuleId>, u64)>) -> Option<(u64, u64, u64)> {
    let mut by_block = FxHashMap::<_, u64>::default();
    sizes.for_each(|(block, size)| *by_block.entry(block).or_default() += size);
    let (all, outside) = (by_block.values().sum(), by_block.remove(&None).unwrap_or(0));
    Some((by_block.into_values().max().filter(|&largest| largest > 0)?, outside, all))
}

/// No block's call gathers anything, so the whole model is gathered at once.
pub fn wraps_only_root(job: &Job, steps: &[Step]) -> bool {
    let gathered =
        || steps.iter().flat_map(|step| &step.tensors).filter(|t| t.label == Some(Label::GatheredShards));
    job.model.modules.iter().any(|module| module.block.is_some() && module.call.is_some())
        && gathered().any(|shards| shards.module.is_some())
        && gathered().all(|shards| job.model.block(shards.module).is_none())
        && !job.model.modules.iter().any(|module| module.block.is_some() && is_fsdp(module.class))
}

fn is_fsdp(class: &str) -> bool {
    class.starts_with("FSDP") || class == "FullyShardedDataParallel"
}

pub fn shard_model(job: &Job, step: &mut Step) {
    let (block, outside, all) = division(job, step).unwrap_or((0, 1, 1));
    let at_once = ((outside + BLOCKS_GATHERED * block).min(all) * 1024 / all, 1024);
    if job.uses(|route| route.fsdp) {
        // The whole gradients no longer wait for the end of the backward pass, either.
        let is_whole = |t: &Tensor| match t.phase {
            _ if t.label == Some(Label::GatheredShards) => true,
            Phase::Backward => !t.per_sample,
            // FSDP brings what it wraps onto the GPU, and flattens it, before it keeps its own shard.
            Phase::Outside => t.died < NEVER && job.route(t.stack).fsdp,
            _ => false,
        };
        return step.scale(at_once, |tensor| {
            is_whole(tensor) && !matches!(tensor.role, Role::Gradient | Role::Workspace)
        });
    }
    let weights = step.bytes(|tensor| tensor.role == Role::Parameter && tensor.died == NEVER);
    let gathered = |life| Tensor {
        bytes: weights / at_once.1 * at_once.0,
        role: Role::Communication,
        ..Tensor::default().living(life)
    };
    // The whole parameters are there while the model runs, and their whole gradients in the backward pass.
    let start = step.tensors.iter().find(|tensor| tensor.is_forward()).map(|first| first.born);
    let whole = [
        start.map(|start| gathered(start..NEVER)),
        step.backward.map(|start| Tensor { bytes: weights / all * block, ..gathered(start..NEVER) }),
    ];
    step.tensors.retain(|tensor| tensor.label != Some(Label::Buckets));
    step.scale((1, job.ranks), |t| {
        matches!(t.role, Role::Parameter | Role::Gradient | Role::OptimizerState)
            || t.is_optimizers_temporary()
    });
    step.add(whole.into_iter().flatten());
}
