//! The rest of a failed step, as an earlier step ran.

use rustc_hash::FxHashMap;
use vramscope_report::{Percent, Role};

use crate::step::{Phase, Step, Tensor};
use crate::time::Time;

/// A block may be a little larger or smaller than its tensor from one step to the next. It is the same tensor as
/// before if its line then held this much of its size.
const LEAST_MATCHED: Percent = Percent(50.0);
/// The last step's gradients count as kept if they are this much of what the backward pass makes.
const LEAST_OF_GRADIENTS: Percent = Percent(50.0);

/// The earlier step, if it made the very tensor that was now refused, with what has been kept or let go since.
pub fn of<'a>(earlier: &Step<'a>, failed: &Step<'a>, refused: &Tensor) -> Option<Step<'a>> {
    let backward = earlier.backward?;
    let is_same = |t: &&Tensor| {
        let is_as_large = if t.dims.is_empty() { t.bytes == refused.bytes } else { t.dims == refused.dims };
        t.is_new()
            && (t.call, t.stack, t.phase) == (refused.call, refused.stack, refused.phase)
            && is_as_large
    };
    // Without modules, as in a snapshot, each layer makes one such tensor.
    let layer = failed.tensors.iter().filter(is_same).count().checked_sub(1)?;
    let then = earlier.tensors.iter().filter(is_same).nth(layer)?.born;

    // What each line held then, less what it holds now.
    let mut unmatched = FxHashMap::<_, u64>::default();
    earlier.live_at(then).for_each(|t| *unmatched.entry((t.stack, t.phase)).or_default() += t.bytes);
    let mut kept_since = Vec::new();
    for tensor in failed.tensors.iter().rev().filter(|tensor| tensor.outlives_step()) {
        let unmatched = unmatched.entry((tensor.stack, tensor.phase)).or_default();
        if *unmatched < LEAST_MATCHED.of(tensor.bytes) {
            kept_since.push(tensor.living(Time::BEFORE..Time::NEVER));
        }
        *unmatched = unmatched.saturating_sub(tensor.bytes);
    }

    // What is left over from before the forward pass has gone since, as DDP's first buckets have by step 2.
    let forward = earlier.forward_start().unwrap_or(Time::START);
    let mut step = earlier.clone();
    step.tensors.retain(|tensor| match unmatched.get_mut(&(tensor.stack, tensor.phase)) {
        Some(unmatched) if tensor.born < forward && tensor.died > then && *unmatched >= tensor.bytes => {
            *unmatched -= tensor.bytes;
            false
        }
        _ => true,
    });
    step.tensors.iter_mut().for_each(|tensor| tensor.is_projected = tensor.born >= then);

    let gradients: Vec<&mut Tensor> = kept_since.iter_mut().filter(|t| t.role == Role::Gradient).collect();
    let kept: u64 = gradients.iter().map(|gradient| gradient.bytes).sum();
    if refused.phase == Phase::Forward && failed.has_optimized_by(refused.born) {
        // The optimizer has used them, so the job was going to drop them before its backward pass.
        gradients.into_iter().for_each(|gradient| gradient.died = backward.just_before());
    } else if kept > LEAST_OF_GRADIENTS.of(step.bytes(Tensor::is_new_gradient)) {
        step.add_gradients_in_place();
    }
    step.add(kept_since);
    Some(step)
}
