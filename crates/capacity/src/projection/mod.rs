//! Completes a step that failed, with what was still to come.

mod backward;
mod forward;

use rustc_hash::FxHashMap;
use vramscope_report::Role;

use crate::job::{Job, setting, state_per_parameter};
use crate::step::{BEFORE, Label, NEVER, Phase, Step, Tensor};

/// No single call leaves this many tensors, so one that has is being made in a loop.
const LOOP_TURNS: usize = 12;

/// What a projection added, and what it could not.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Projected {
    /// Such as "6 more blocks" and "the backward pass".
    pub added: Vec<String>,
    /// Such as "the tokens still to be generated". With any of these the need is a lower bound.
    pub missing: Vec<String>,
    /// The optimizer had finished a step.
    pub has_stepped: bool,
    /// How many of the steps, from the first, were still to come.
    pub(crate) steps: usize,
}

/// The steps that the job would have run, given room. The first is the failed one as far as it got.
pub fn complete<'a>(job: &Job<'a>, failed: Step<'a>, earlier: Vec<Step<'a>>) -> (Vec<Step<'a>>, Projected) {
    let mut projected = Projected::default();
    let Some(last) = failed.tensors.last().cloned() else { return (vec![failed], projected) };
    let is_running = matches!(last.phase, Phase::Forward | Phase::Recompute | Phase::Backward);
    let trains = failed.backward.is_some()
        || (last.phase == Phase::Forward
            && (last.with_grad || last.is_checkpointed)
            && (failed.tensors.iter()).any(|t| t.is_saved() || t.is_checkpointed || !t.saves.is_empty()));
    let mut steps = vec![failed.clone()];
    if let Some(repeat) =
        earlier.iter().filter(|_| is_running).find_map(|step| repeated(step, &failed, &last))
    {
        projected.added.push("the rest of the step, as an earlier one ran".into());
        steps.push(repeat);
    } else if is_running {
        let mut whole = failed.clone();
        if failed.backward.is_none() {
            forward::complete(job, &mut whole, trains, &mut projected);
            let is_alike = |t: &&Tensor| {
                t.is_forward() && t.died == NEVER && (t.call, t.stack) == (last.call, last.stack)
            };
            if failed.tensors.iter().filter(is_alike).count() >= LOOP_TURNS {
                projected.missing.push("the turns still to come of the loop around this line".into());
            }
        }
        if trains {
            backward::add(job, &mut whole);
            let rest = if failed.backward.is_some() { "the rest of the" } else { "the" };
            projected.added.push(format!("{rest} backward pass"));
        }
        steps.push(whole);
    }
    if last.role == Role::Parameter {
        projected.missing.push("the rest of the model".into());
    } else if last.phase == Phase::Outside
        || (last.phase == Phase::Forward && !trains && last.module.is_none())
    {
        projected.missing.push("what comes after this line".into());
    }
    if failed.tensors.iter().any(|t| t.label == Some(Label::KvCache) && job.route(t.stack).generate) {
        projected.missing.push("the KV cache of the tokens still to be generated".into());
    }
    projected.steps = steps.len();
    projected.has_stepped =
        last.phase != Phase::Optimizer && failed.tensors.iter().any(|t| t.role == Role::OptimizerState);
    steps.extend(earlier);
    if trains || last.phase == Phase::Optimizer {
        add_optimizer(job, &mut steps, last.phase == Phase::Optimizer, &mut projected);
    }
    (steps, projected)
}

/// An earlier step that made the very tensor that was now refused, with what has been kept or let go since.
fn repeated<'a>(earlier: &Step<'a>, failed: &Step<'a>, refused: &Tensor) -> Option<Step<'a>> {
    earlier.backward?;
    let is_same = |t: &&Tensor| {
        let is_as_large = if t.dims.is_empty() { t.bytes == refused.bytes } else { t.dims == refused.dims };
        t.born >= 0.0
            && (t.call, t.stack, t.phase) == (refused.call, refused.stack, refused.phase)
            && is_as_large
    };
    // Without modules, as in a snapshot, each layer makes one such tensor.
    let turn = failed.tensors.iter().filter(is_same).count().checked_sub(1)?;
    let then = earlier.tensors.iter().filter(is_same).nth(turn)?.born;
    let mut spare = FxHashMap::<_, u64>::default();
    earlier.live_at(then).for_each(|t| *spare.entry((t.stack, t.phase as u8)).or_default() += t.bytes);
    let mut kept_since = Vec::new();
    for tensor in failed.tensors.iter().rev().filter(|tensor| tensor.died == NEVER) {
        let spare = spare.entry((tensor.stack, tensor.phase as u8)).or_default();
        // A block may be a little larger or smaller than its tensor from one step to the next.
        if *spare < tensor.bytes / 2 {
            kept_since.push(tensor.living(BEFORE..NEVER));
        }
        *spare = spare.saturating_sub(tensor.bytes);
    }
    // What is left over has gone since, as DDP's first buckets have by step 2.
    let mut step = earlier.clone();
    step.tensors.retain(|tensor| match spare.get_mut(&(tensor.stack, tensor.phase as u8)) {
        Some(spare) if tensor.born < 0.0 && tensor.died > then && *spare >= tensor.bytes => {
            *spare -= tensor.bytes;
            false
        }
        _ => true,
    });
    let kept_gradients: u64 = kept_since.iter().filter(|t| t.role == Role::Gradient).map(|t| t.bytes).sum();
    if kept_gradients * 2 > step.bytes(Tensor::is_new_gradient) {
        step.add_gradients_in_place();
    }
    step.add(kept_since);
    Some(step)
}

/// An optimizer makes its state in its first step, so every later step is fuller than the first.
fn add_optimizer<'a>(job: &Job<'a>, steps: &mut Vec<Step<'a>>, has_begun: bool, projected: &mut Projected) {
    let failed = steps[0].clone();
    let is_state = |tensor: &Tensor| tensor.role == Role::OptimizerState;
    if failed.bytes(is_state) > 0 && !has_begun {
        return;
    }
    let Some((optimizer, copies)) =
        job.optimizer().and_then(|found| Some((found, state_per_parameter(found)?)))
    else {
        let unknown = job.optimizer().map(|optimizer| format!("{}'s state", optimizer.class));
        return projected.missing.extend(unknown);
    };
    // A backward pass that failed has made only some of them.
    let is_gradient = |tensor: &Tensor| tensor.role == Role::Gradient && tensor.died == NEVER;
    let with_gradients = steps.iter().rev().max_by_key(|step| step.bytes(is_gradient)).unwrap_or(&failed);
    let gradients: Vec<Tensor> = (with_gradients.tensors.iter())
        .filter(|tensor| is_gradient(tensor))
        .map(|gradient| Tensor {
            phase: Phase::Optimizer,
            stack: Default::default(),
            ..gradient.living(BEFORE..NEVER)
        })
        .collect();
    let shares = if job.uses(|route| route.zero) { job.ranks } else { 1 };
    let in_role = |role, copies: u64| {
        let one =
            move |gradient: &Tensor<'a>| Tensor { role, bytes: gradient.bytes / shares, ..gradient.clone() };
        gradients.iter().flat_map(move |gradient| std::iter::repeat_n(one(gradient), copies as usize))
    };
    let lasts = |t: &&Tensor| {
        t.died == NEVER
            && matches!(t.role, Role::Parameter | Role::Buffer | Role::Communication | Role::Workspace)
    };
    let mut update = Step { small: failed.small, ..Step::default() };
    update.add(failed.tensors.iter().filter(lasts).map(|tensor| tensor.living(BEFORE..NEVER)));
    update.add(gradients.iter().map(|gradient| Tensor { phase: Phase::Backward, ..gradient.clone() }));
    // The default on a GPU updates all the parameters at once, through one more copy of them.
    let is_lean =
        setting(optimizer, "fused") == Some("True") || setting(optimizer, "foreach") == Some("False");
    update.add(
        in_role(Role::Other, u64::from(!is_lean && optimizer.class != "SGD")).map(|t| t.living(1.0..2.0)),
    );
    steps.push(update);
    projected.steps = steps.len();
    for step in &mut steps[1..] {
        step.tensors.retain(|tensor| !is_state(tensor));
        step.add(in_role(Role::OptimizerState, copies));
    }
    if has_begun {
        projected.added.push(format!("the rest of {}'s step", optimizer.class));
    } else if copies > 0 && !gradients.is_empty() {
        projected.added.push(format!("{}'s state", optimizer.class));
    }
}
