//! The size of a step's batch, and whether its samples are independent of each other.

use std::collections::BTreeMap;

use vramscope_libraries::{Flag, Purpose};
use vramscope_report::{Percent, Role};

use crate::job::Job;
use crate::labels;
use crate::model::ModuleId;
use crate::step::{Label, Phase, Step, Tensor, tensors};

/// A mask or a table of positions has a leading 1, but such tensors are less than this share of the activations.
const LEAST_WITH_BATCH: Percent = Percent(10.0);

/// The batch is the first dimension of the activations. Matrix products fold other dimensions into it, so it is
/// the smallest common first dimension that divides the commonest one.
pub fn size(step: &Step, wanted: impl Fn(&Tensor) -> bool) -> Option<u64> {
    let gathered = labels::huge_gather(step).map(|result| result.dims[0]);
    let is_data = |t: &&Tensor| {
        let is_input = t.phase == Phase::Outside && matches!(t.role, Role::Activation | Role::Input);
        (t.is_forward() || is_input)
            && !t.operator.hides_batch()
            && wanted(t)
            && t.dims.first().is_none_or(|&rows| Some(rows) != gathered)
    };
    // A copy is made because the dimensions were permuted, so its first may be any of them.
    let is_copy =
        |t: &Tensor| t.operator.is_autocast || matches!(t.operator.name, "contiguous" | "reshape" | "stack");
    [3, 2].into_iter().find_map(|rank| {
        let mut by_leading = BTreeMap::<u64, u64>::new();
        for tensor in step.tensors.iter().filter(is_data).filter(|t| t.dims.len() >= rank && !is_copy(t)) {
            *by_leading.entry(tensor.dims[0]).or_default() += tensor.bytes;
        }
        let all: u64 = by_leading.values().sum();
        let (&commonest, _) = by_leading.iter().max_by_key(|&(_, bytes)| bytes)?;
        let is_batch = |&(leading, bytes): &(u64, u64)| {
            bytes >= LEAST_WITH_BATCH.of(all) && commonest.is_multiple_of(leading)
        };
        by_leading.into_iter().find(is_batch).map(|(leading, _)| leading)
    })
}

/// The batch that it trains on, or else the one that it infers from. Guidance doubles the batch of a pipeline's
/// denoiser, so there the decoder's counts.
pub fn of_job(job: &Job, steps: &[Step]) -> Option<u64> {
    let step = steps.iter().max_by_key(|step| step.bytes(|t| t.is_forward() && !t.is_evaluation))?;
    let is_decoded = |tensor: &Tensor| !job.trains && tensor.route.passes(Purpose::ImageDecoding);
    let decoded = steps.iter().find_map(|step| size(step, is_decoded));
    decoded.or_else(|| size(step, |tensor| !tensor.is_evaluation))
}

/// The modules that normalise by the batch's own statistics. `None` stands for a call outside any module.
pub fn norms(job: &Job, steps: &[Step]) -> Vec<Option<ModuleId>> {
    let modules = &job.model.modules;
    let seen = tensors(steps).filter(|t| t.is_forward() && t.operator.is_batch_norm()).map(|t| t.module);
    // Operators are not seen in compiled code, nor in the layers that a failed step did not reach.
    let declared = (0..modules.len()).filter(|&id| modules[id].flag(Flag::TracksStatistics) == Some(true));
    let is_training = |id: &Option<ModuleId>| match id.and_then(|id| modules[id].found) {
        Some(found) => found.module.training,
        None => job.trains,
    };
    seen.chain(declared.map(Some)).filter(is_training).collect()
}

/// Whether some result has a row and a column for each sample, as the similarities of a contrastive loss do. The
/// columns may be those of all ranks.
pub fn compares_samples(job: &Job, steps: &[Step]) -> bool {
    let Some(batch) = job.batch else { return false };
    let is_all_pairs = |tensor: &Tensor| match *tensor.dims {
        [rows, columns, ..] if tensor.is(Label::Broadcast) => rows == batch && columns == batch,
        [rows, columns] if tensor.operator.compares_rows() => {
            // A layer's width may equal the batch by chance.
            let is_layer = tensor.module.is_some_and(|id| job.model.modules[id].matrix().is_some());
            let is_of_batch = rows.is_multiple_of(batch) || batch.is_multiple_of(rows);
            !is_layer && is_of_batch && (columns == rows || columns == rows * job.ranks)
        }
        _ => false,
    };
    tensors(steps).any(|tensor| tensor.is_new() && tensor.phase != Phase::Backward && is_all_pairs(tensor))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::tensor;

    #[test]
    fn instance_norm_does_not_make_the_batch_one() {
        let results = [("conv2d", [48, 32, 64, 64]), ("instance_norm", [1, 48 * 32, 64, 64])];
        let tensors = results.map(|(operator, dims)| tensor(operator, &dims, 150, 210)).into();
        assert_eq!(size(&Step { tensors, ..Step::default() }, |_| true), Some(48));
    }
}
