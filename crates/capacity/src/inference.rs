//! The forward passes that no backward pass follows: which are an evaluation, and which results are gathered.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_libraries::Purpose;

use crate::job::Job;
use crate::model::ModuleId;
use crate::step::{Phase, Step, Tensor, tensors};
use crate::time::Time;
use crate::turns;

/// A variable holds one batch's result while the next is made. More than that at once are being gathered.
const MOST_LIVE_RESULTS: usize = 2;

pub fn label(job: &Job, steps: &mut [Step]) {
    if job.trains {
        mark_evaluation(steps);
    }
    for step in steps {
        exclude_gathered(job, step);
        exclude_after_last_batch(job, step);
    }
}

/// An evaluation is a trainer's own, or trained modules running without gradients between two training steps. A teacher
/// is never trained, and a rollout generates, so those two belong to the training step.
fn mark_evaluation(steps: &mut [Step]) {
    let with_gradients = tensors(steps).filter(|t| t.is_forward() && (t.with_grad || t.is_checkpointed));
    let trained: FxHashSet<ModuleId> = with_gradients.filter_map(|tensor| tensor.module).collect();
    for step in steps {
        let mut is_evaluating = false;
        let start = step.tensors.iter().find(|t| t.is_forward() && (t.is_saved() || t.is_checkpointed));
        let training_start = start.map_or(Time::NEVER, |first| first.born);
        for tensor in step.tensors.iter_mut().filter(|tensor| tensor.is_forward()) {
            // The loss and the metrics are computed outside the model, just after it.
            if let Some(module) = tensor.module {
                is_evaluating = trained.contains(&module) && !tensor.route.passes(Purpose::Generation);
            }
            is_evaluating &=
                !tensor.with_grad && tensor.born < training_start && !tensor.route.passes(Purpose::Trainer);
            tensor.is_evaluation = is_evaluating || tensor.route.passes(Purpose::Evaluation);
        }
        // Its first batch is loaded before the model runs.
        let Some(start) = step.tensors.iter().find(|tensor| tensor.is_evaluation).map(|it| it.born) else {
            continue;
        };
        for input in
            step.tensors.iter_mut().filter(|t| t.phase == Phase::Outside && t.is_new() && t.per_sample)
        {
            input.is_evaluation = input.is_live_at(start) && !input.is_saved();
        }
    }
}

/// What a loop gathers from all its batches takes as much room when the batches are smaller.
fn exclude_gathered(job: &Job, step: &mut Step) {
    let is_result = |t: &Tensor| {
        t.is_forward()
            && (t.is_evaluation || !job.trains)
            && !t.dims.is_empty()
            && !t.is_saved()
            && !t.route.passes(Purpose::Generation)
    };
    let (mut deaths, mut gathering) = (FxHashMap::<_, Vec<Time>>::default(), FxHashSet::default());
    // A model's own loop may gather its layers' results, which are all of one batch.
    let is_outside_blocks = |t: &&Tensor| job.model.block(t.module).is_none();
    for tensor in step.tensors.iter().filter(|tensor| is_result(tensor)).filter(is_outside_blocks) {
        let live = deaths.entry(tensor.call).or_default();
        live.retain(|&died| died > tensor.born);
        if live.len() < MOST_LIVE_RESULTS {
            live.push(tensor.died);
        } else if tensor.module.is_none_or(|id| job.model.modules[id].children.is_empty()) {
            gathering.insert(tensor.call);
        }
    }
    for tensor in step.tensors.iter_mut().filter(|tensor| is_result(tensor)) {
        tensor.per_sample &=
            !gathering.contains(&tensor.call) && !tensor.route.passes(Purpose::GathersPredictions);
    }
}

/// A line that first runs after the model's last batch works on what was gathered from all of them.
fn exclude_after_last_batch(job: &Job, step: &mut Step) {
    let is_models = |tensor: &Tensor| turns::root_of(job, tensor).is_some();
    let Some(last) = step.tensors.iter().rposition(is_models) else { return };
    let (during, after) = step.tensors.split_at_mut(last + 1);
    let last = &during[last];
    let batches =
        during.iter().filter(|it| (it.call, it.module, it.bytes) == (last.call, last.module, last.bytes));
    // `generate` runs the model many times for one batch.
    let is_inference = (last.is_evaluation || !job.trains) && !last.route.passes(Purpose::Generation);
    if !is_inference || batches.count() <= MOST_LIVE_RESULTS {
        return;
    }
    let earlier: FxHashSet<_> = during.iter().map(|tensor| tensor.call).collect();
    let is_late = |it: &&mut Tensor| it.is_forward() && !it.is_saved() && !earlier.contains(&it.call);
    for tensor in after.iter_mut().filter(is_late) {
        (tensor.per_sample, tensor.phase) = (false, Phase::Outside);
    }
}
