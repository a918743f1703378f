//! A smaller batch with gradient accumulation, and gradients that are kept though nothing accumulates.

use vramscope_report::Role;

use crate::job::Job;
use crate::step::{NEVER, Phase, Step, Tensor, Time};

pub fn divide(job: &Job, step: &mut Step, parts: u64) {
    // Where the batch does not divide evenly, the larger part sets the peak.
    let share =
        job.batch.filter(|&batch| batch < 1024).map_or((1, parts), |batch| (batch.div_ceil(parts), batch));
    step.scale(share, |tensor| tensor.per_sample);
    // From the second part on, the gradients are there all through the forward pass.
    let Some(start) = forward_start(step) else {
        return;
    };
    let kept: Vec<Tensor> =
        step.tensors.iter().filter(|t| t.is_new_gradient()).map(|t| t.living(start..NEVER)).collect();
    if !kept.is_empty() {
        // Those of the step before, where they are cleared only after the forward pass.
        let stale =
            step.tensors.iter_mut().filter(|t| t.role == Role::Gradient && t.born < 0.0 && t.died < NEVER);
        stale.for_each(|gradient| gradient.died = gradient.died.min(start));
        step.add_gradients_in_place();
        step.add(kept);
    }
}

fn forward_start(step: &Step) -> Option<Time> {
    step.tensors.iter().find(|tensor| tensor.is_forward() && tensor.with_grad).map(|first| first.born)
}

fn is_old_gradient_at(tensor: &Tensor, time: Time) -> bool {
    tensor.role == Role::Gradient && tensor.born < 0.0 && tensor.died > time
}

/// The gradients of the step before are still there in the forward pass, though they are done with: the
/// optimizer has run since, or they are dropped before the backward pass.
pub fn keeps_gradients(step: &Step) -> bool {
    forward_start(step).is_some_and(|start| {
        let has_stepped =
            step.tensors.iter().any(|t| t.phase == Phase::Optimizer && (0.0..start).contains(&t.born));
        let is_done_with = |gradient: &Tensor| has_stepped || gradient.died < step.backward.unwrap_or(NEVER);
        step.tensors.iter().any(|tensor| is_old_gradient_at(tensor, start) && is_done_with(tensor))
    })
}

pub fn clear_gradients(step: &mut Step) {
    let Some(start) = forward_start(step) else { return };
    // Those that were zeroed in place come back in the course of the backward pass.
    let zeroed: Vec<&Tensor> =
        step.tensors.iter().filter(|t| is_old_gradient_at(t, start) && t.died == NEVER).collect();
    let (count, end) = (zeroed.len() as Time, step.end());
    let again = |began: Time| {
        zeroed.iter().zip(1..).map(move |(gradient, turn)| {
            gradient.living(began + (end - began) * Time::from(turn) / count..NEVER)
        })
    };
    let again: Vec<Tensor> = step.backward.into_iter().flat_map(again).collect();
    step.tensors
        .iter_mut()
        .filter(|t| is_old_gradient_at(t, start))
        .for_each(|gradient| gradient.died = start);
    step.add(again);
}
