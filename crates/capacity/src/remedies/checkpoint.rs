//! Activation checkpointing: each block keeps only its input, and runs again before its own backward pass.

use std::ops::Range;

use crate::job::Job;
use crate::model::ModuleId;
use crate::step::{Label, NEVER, Phase, Step, Tensor, Time};

/// One forward call of a repeated block.
pub struct Run {
    pub block: ModuleId,
    /// Indices into the step's tensors.
    pub tensors: Range<usize>,
    /// When the next tensor was made.
    pub end: Time,
}

pub fn runs(job: &Job, step: &Step) -> Vec<Run> {
    let block_of = |tensor: &Tensor| job.model.block(tensor.module).filter(|_| tensor.is_forward());
    let (mut runs, mut start) = (Vec::<Run>::new(), 0);
    for tensors in step.tensors.chunk_by(|one, next| block_of(one) == block_of(next)) {
        let after = start + tensors.len();
        if let Some(block) = block_of(&tensors[0]) {
            let end = step.tensors.get(after).map_or(NEVER, |next| next.born);
            match runs.last_mut() {
                // A workspace, or a tensor of a module that all the blocks share, came in between.
                Some(run) if run.block == block && start - run.tensors.end <= 2 => {
                    (run.tensors.end, run.end) = (after, end)
                }
                _ => runs.push(Run { block, tensors: start..after, end }),
            }
        }
        start = after;
    }
    runs
}

pub fn is_on(steps: &[Step]) -> bool {
    steps
        .iter()
        .any(|step| step.tensors.iter().any(|tensor| tensor.is_checkpointed && tensor.module.is_some()))
}

pub fn blocks<'a>(job: &Job<'a>, step: &mut Step<'a>) {
    let backward = step.backward.unwrap_or(NEVER);
    let is_kept = |tensor: &Tensor| tensor.is_saved() && tensor.died >= backward;
    let mut recomputed = Vec::new();
    // From when the block after this one begins, to when it is done with its input.
    let mut next: Option<Range<Time>> = None;
    for run in runs(job, step).into_iter().rev() {
        let tensors = &step.tensors[run.tensors.clone()];
        let deaths = || tensors.iter().filter(|t| is_kept(t)).map(|t| t.died);
        let (Some(first_use), Some(last_use)) = (deaths().reduce(Time::min), deaths().reduce(Time::max))
        else {
            next = None;
            continue;
        };
        if first_use < NEVER {
            recomputed.extend(again(tensors, &run, backward_start(job, step, &run, first_use), backward));
        }
        let tensors = &mut step.tensors[run.tensors.clone()];
        let result = result_of(tensors, run.end);
        for (index, tensor) in tensors.iter_mut().enumerate() {
            if Some(index) == result {
                // Between two stages some other layer takes the result, and may be done with it at once.
                let as_input = next.as_ref().filter(|next| tensor.died > next.start);
                tensor.died = tensor.died.max(as_input.map_or(0.0, |next| next.end));
            } else if is_kept(tensor) {
                // Autocast keeps its copies of the weights until the forward pass ends.
                tensor.died = if tensor.label == Some(Label::WeightCast) { backward } else { run.end };
            }
        }
        next = Some(tensors[0].born..last_use);
    }
    step.add(recomputed);
}

/// The largest tensor that the block's last call leaves. A norm leaves its statistics too, after its result.
fn result_of(tensors: &[Tensor], end: Time) -> Option<usize> {
    let left = || tensors.iter().enumerate().filter(|(_, t)| t.died >= end && t.per_sample);
    let (_, last) = left().next_back()?;
    let is_alongside = |t: &Tensor| t.call == last.call && t.operator.name == last.operator.name;
    left().filter(|(_, t)| is_alongside(t)).max_by_key(|(_, t)| t.bytes).map(|(index, _)| index)
}

/// A block's backward pass makes a few gradients before it drops the first thing that was saved.
fn backward_start(job: &Job, step: &Step, run: &Run, first_use: Time) -> Time {
    let before = &step.tensors[..step.tensors.partition_point(|tensor| tensor.born < first_use)];
    let is_its_own = |t: &&Tensor| t.phase == Phase::Backward && job.model.block(t.module) == Some(run.block);
    before.iter().rev().take_while(is_its_own).last().map_or(first_use, |first| first.born)
}

/// The run's tensors, made again in the instant before `start`.
fn again<'a>(tensors: &[Tensor<'a>], run: &Run, start: Time, backward: Time) -> Vec<Tensor<'a>> {
    const INSTANT: Time = 0.125;
    let (first, end) = (tensors[0].born, run.end.min(backward));
    let squeezed = |time: Time| start - 2.0 * INSTANT + INSTANT * (time.min(end) - first) / (end - first);
    let copy = |tensor: &Tensor<'a>| {
        let died =
            if tensor.is_saved() && tensor.died >= backward { tensor.died } else { squeezed(tensor.died) };
        Tensor { phase: Phase::Recompute, ..tensor.living(squeezed(tensor.born)..died) }
    };
    tensors
        .iter()
        .filter(|tensor| tensor.phase == Phase::Forward && (tensor.per_sample || tensor.died < NEVER))
        .map(copy)
        .collect()
}
