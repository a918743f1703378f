//! The savings that a job makes already.

use vramscope_libraries::{Purpose, optimizers};
use vramscope_report::Role;
use vramscope_wire::operation::Dtype;

use crate::changes::checkpointing;
use crate::job::Job;
use crate::precision;
use crate::step::{Step, tensors};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saving {
    Checkpointing,
    FusedAttention,
    HalfWeights(Dtype),
    MixedPrecision,
    FusedOptimizer,
    FrozenWeights,
    ShardedOptimizer,
    ShardedModel,
}

pub fn already_on(job: &Job, steps: &[Step]) -> Vec<Saving> {
    let half_weights = precision::weights_dtype(steps).filter(|dtype| dtype.is_half());
    let has_weights = tensors(steps).any(|tensor| tensor.role == Role::Parameter);
    let savings = [
        checkpointing::is_on(steps).then_some(Saving::Checkpointing),
        tensors(steps).any(|tensor| tensor.operator.is_fused_attention()).then_some(Saving::FusedAttention),
        half_weights.map(Saving::HalfWeights),
        (half_weights.is_none() && precision::computes_in_half(steps)).then_some(Saving::MixedPrecision),
        job.optimizer.is_some_and(optimizers::is_fused).then_some(Saving::FusedOptimizer),
        (job.trains && has_weights && job.is_mostly_frozen()).then_some(Saving::FrozenWeights),
        job.uses(Purpose::ShardedOptimizer).then_some(Saving::ShardedOptimizer),
        job.uses(Purpose::Fsdp).then_some(Saving::ShardedModel),
    ];
    savings.into_iter().flatten().collect()
}
