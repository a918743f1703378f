//! An optimizer makes its state in its first step, so every later step is fuller than the first.

use vramscope_libraries::{Purpose, optimizers};
use vramscope_report::Role;

use super::{Added, Missing, Projection};
use crate::job::Job;
use crate::step::{Phase, Step, Tensor};
use crate::time::Time;

/// Gives each step but the failed one its state, and adds the optimizer's own step. `has_begun` says that the job
/// failed inside that.
pub fn add<'a>(job: &Job<'a>, steps: &mut Vec<Step<'a>>, has_begun: bool, projection: &mut Projection) {
    let Some(optimizer) = job.optimizer else { return };
    let Some(known) = optimizers::of(optimizer) else {
        return projection.missing.push(Missing::OptimizerState(optimizer.class.clone()));
    };
    let gradients = all_gradients(steps);
    let shares = if job.uses(Purpose::ShardedOptimizer) { job.ranks } else { 1 };
    let copies_of_gradients = |role, copies: u64| {
        let copy = move |gradient: &Tensor<'a>| Tensor {
            role,
            phase: Phase::Optimizer,
            bytes: gradient.bytes / shares,
            // It has its weight's module and shape, but no line has made it yet.
            stack: Default::default(),
            operator: Default::default(),
            is_projected: true,
            ..gradient.clone()
        };
        gradients.iter().flat_map(move |gradient| std::iter::repeat_n(copy(gradient), copies as usize))
    };
    let lasts = |t: &&Tensor| {
        t.outlives_step()
            && matches!(t.role, Role::Parameter | Role::Buffer | Role::Communication | Role::Workspace)
    };
    let mut update = Step { small: steps[0].small, ..Step::default() };
    update.add(steps[0].tensors.iter().filter(lasts).map(|tensor| tensor.living(Time::BEFORE..Time::NEVER)));
    update.add(gradients.iter().cloned());
    // The default on a GPU updates all the parameters at once, through one more copy of them.
    let temporaries = u64::from(known.copies_weights && !optimizers::makes_no_copy(optimizer));
    let during = Time::START..Time::START.next_event();
    update.add(copies_of_gradients(Role::Other, temporaries).map(|tensor| tensor.living(during.clone())));
    steps.push(update);
    projection.steps = steps.len();

    let copies = known.state_per_parameter(optimizer);
    for step in &mut steps[1..] {
        step.tensors.retain(|tensor| tensor.role != Role::OptimizerState);
        step.add(copies_of_gradients(Role::OptimizerState, copies));
    }
    if has_begun {
        let made = steps[0].bytes(|t| t.phase == Phase::Optimizer && t.outlives_step());
        steps[1..].iter_mut().for_each(|step| mark_as_made(step, made));
        projection.added.push(Added::RestOfOptimizerStep(optimizer.class.clone()));
    } else if copies > 0 && !gradients.is_empty() {
        projection.added.push(Added::OptimizerState(optimizer.class.clone()));
    }
}

/// An optimizer that failed in its step had already made so many bytes: its state first, and then its temporaries.
fn mark_as_made(step: &mut Step, mut bytes: u64) {
    for tensor in step.tensors.iter_mut().filter(|t| t.phase == Phase::Optimizer && t.is_projected) {
        // The last of those bytes are the request that was refused.
        tensor.is_projected = bytes <= tensor.bytes;
        bytes = bytes.saturating_sub(tensor.bytes);
    }
}

/// From the step that has most of them, since a backward pass that failed has made only some.
fn all_gradients<'a>(steps: &[Step<'a>]) -> Vec<Tensor<'a>> {
    let is_gradient = |tensor: &Tensor| tensor.role == Role::Gradient && tensor.outlives_step();
    let fullest = steps.iter().rev().max_by_key(|step| step.bytes(is_gradient));
    let gradients = fullest.into_iter().flat_map(|step| &step.tensors).filter(|tensor| is_gradient(tensor));
    gradients.map(|gradient| gradient.living(Time::BEFORE..Time::NEVER)).collect()
}
