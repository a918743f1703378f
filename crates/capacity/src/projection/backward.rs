//! A backward pass for a forward pass that never had a whole one.
//!
//! It visits the forward pass's results in reverse. Each gets a gradient of its own size, which lasts until
//! the next one has been computed from it, and so does the result if it was saved.

use rustc_hash::FxHashMap;
use vramscope_report::Role;

use crate::blocks;
use crate::job::Job;
use crate::step::{Label, Phase, Step, Tensor};
use crate::time::Time;

pub fn add<'a>(job: &Job<'a>, step: &mut Step<'a>) {
    let began = rewind(step);
    // Gradients that exist already are added to.
    let accumulates = step.live_at(began).any(|tensor| tensor.role == Role::Gradient);
    let mut weights = FxHashMap::<_, Vec<Tensor>>::default();
    for weight in job.trained(step).into_iter().filter(|_| !accumulates) {
        weights.entry(weight.module).or_default().push(weight.clone());
    }
    let gradient_of = |weight: Tensor<'a>, now: Time| Tensor {
        role: Role::Gradient,
        phase: Phase::Backward,
        saves: Default::default(),
        ..weight.living(now..Time::NEVER)
    };
    let block_ends: FxHashMap<usize, usize> = blocks::calls(job, step)
        .iter()
        .flat_map(|call| call.tensors.clone().map(|index| (index, call.tensors.end)))
        .collect();
    let (mut added, mut now) = (Vec::new(), began);
    let mut visited_at = FxHashMap::default();
    for index in (0..step.tensors.len()).rev() {
        let result = &mut step.tensors[index];
        let is_in_graph = result.with_grad || result.is_checkpointed;
        // What ended before the backward pass, though saved, was part of some other graph.
        if !result.is_forward() || !is_in_graph || (result.is_saved() && result.died < began) {
            continue;
        }
        let has_gradient = result.is_float() && result.per_sample;
        if has_gradient {
            now = now.next_event();
        }
        visited_at.insert(index, now);
        if result.is_saved() {
            result.died = now.after_next_event();
        }
        let gradient = Tensor {
            role: Role::Other,
            phase: Phase::Backward,
            saves: Default::default(),
            ..result.living(now..now.after_next_event())
        };
        if result.operator.is_softmax {
            // On CUDA its gradient goes through a product of the same size.
            added.push(gradient.living(now.next_event().just_before()..now.after_next_event()));
        }
        if result.is_checkpointed && result.operator.name != "add" {
            let entered = block_ends
                .get(&index)
                .and_then(|end| (index..*end).rev().find_map(|last| visited_at.get(&last)));
            let life = entered.copied().unwrap_or(now).just_before()..now.after_next_event();
            added.push(Tensor { role: Role::Activation, phase: Phase::Recompute, ..gradient.living(life) });
        }
        added.extend(
            weights
                .remove(&result.module)
                .into_iter()
                .flatten()
                .filter(|_| result.module.is_some())
                .map(|weight| gradient_of(weight, now.next_event())),
        );
        added.extend(has_gradient.then_some(gradient));
    }
    let mut rest: Vec<Tensor> = weights.into_values().flatten().collect();
    rest.sort_by_key(|weight| (weight.module, weight.bytes));
    added.extend(rest.into_iter().map(|weight| gradient_of(weight, now.next_event().next_event())));
    step.backward = Some(began);
    step.add(added.into_iter().map(|tensor| Tensor { is_projected: true, ..tensor }));
}

/// Takes the step back to the end of its forward pass, and returns that time.
fn rewind(step: &mut Step) -> Time {
    if let Some(began) = step.backward {
        step.tensors.retain(|tensor| tensor.born < began);
        step.tensors.iter_mut().filter(|t| t.is_saved() && t.died > began).for_each(|t| t.died = Time::NEVER);
        return began;
    }
    // Functions' variables go as they return. Logits that a loss outside the model was given stay bound.
    let end = step.end().next_event();
    let is_loss_outside = step.tensors.iter().any(|t| t.operator.is_log_softmax && t.module.is_none());
    for tensor in
        step.tensors.iter_mut().filter(|t| t.is_forward() && t.role == Role::Other && t.outlives_step())
    {
        let is_bound = is_loss_outside && tensor.is(Label::Logits) && tensor.module.is_some();
        // Checkpointing keeps each block's input by a hook of its own.
        let is_blocks_input = tensor.is_checkpointed && tensor.operator.name == "add";
        if !is_bound && !is_blocks_input {
            tensor.died = end;
        }
    }
    end.next_event()
}
