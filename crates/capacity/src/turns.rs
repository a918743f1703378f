//! The turns that a job's models take in a step, and how often each of their modules runs.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::job::Job;
use crate::model::ModuleId;
use crate::step::{self, Step, Tensor};
use crate::time::Time;
use crate::work::Work;

/// One model's calls, with no other model's between them.
pub struct Turn {
    pub root: ModuleId,
    /// Indices into the step's tensors.
    pub tensors: Range<usize>,
    pub time: Range<Time>,
}

/// The model that made this tensor in a forward pass. A module with no weights, such as a loss, is no model.
pub fn root_of(job: &Job, tensor: &Tensor) -> Option<ModuleId> {
    let root = job.model.root(tensor.module.filter(|_| tensor.is_forward())?);
    (job.model.modules[root].size > 0).then_some(root)
}

pub fn all(job: &Job, step: &Step) -> Vec<Turn> {
    let mut turns = Vec::<Turn>::new();
    for (index, tensor) in step.tensors.iter().enumerate() {
        let Some(root) = root_of(job, tensor) else { continue };
        let end = tensor.born.just_after();
        match turns.last_mut() {
            Some(turn) if turn.root == root => (turn.tensors.end, turn.time.end) = (index + 1, end),
            _ => turns.push(Turn { root, tensors: index..index + 1, time: tensor.born.just_before()..end }),
        }
    }
    turns
}

/// How often the job takes the turn of this index. A loop around one model alone repeats its calls, and not its turn.
pub fn repeats(step: &Step, turns: &[Turn], index: usize) -> f64 {
    let runs = |turn: &Turn| step.tensors[turn.tensors.start].work.runs;
    let neighbours = [index.checked_sub(1), Some(index + 1)].into_iter().filter_map(|at| turns.get(at?));
    neighbours.map(runs).reduce(f64::max).unwrap_or(1.0).min(runs(&turns[index]))
}

/// Lists a loop's like iterations once, with their number. A denoiser runs dozens of times, and replaying each would
/// show nothing new.
///
/// An iteration is folded into the next only if that one makes the same tensors, each at least as large but for the
/// allocator's rounding. What it leaves
/// for later stays. The first iteration stays too, so the peak is kept whether memory rises or falls.
pub fn fold_iterations(job: &Job, step: &mut Step) {
    let mut is_dropped = vec![false; step.tensors.len()];
    for turn in all(job, step) {
        if step.tensors[turn.tensors.clone()].iter().any(Tensor::is_saved) {
            continue;
        }
        let iterations = iterations(step, &turn);
        let Some((mut kept, earlier)) = iterations.split_last() else { continue };
        for iteration in earlier.iter().skip(1).rev() {
            let pairs = || iteration.clone().zip(kept.clone());
            let is_covered = |(one, other): (usize, usize)| {
                let (one, other) = (&step.tensors[one], &step.tensors[other]);
                one.call == other.call && one.bytes <= other.bytes + step::slack(other.bytes)
            };
            if iteration.len() != kept.len() || !pairs().all(is_covered) {
                kept = iteration;
                continue;
            }
            for (folded, into) in pairs() {
                let work = std::mem::replace(&mut step.tensors[folded].work, Work::NONE);
                step.tensors[into].work.runs += work.runs;
                step.tensors[into].work.flops += work.flops;
                is_dropped[folded] = step.tensors[folded].died < step.tensors[kept.start].born;
            }
        }
    }
    let mut is_dropped = is_dropped.into_iter();
    step.tensors.retain(|_| is_dropped.next() == Some(false));
}

/// Each iteration ends with the call that ends the whole turn.
fn iterations(step: &Step, turn: &Turn) -> Vec<Range<usize>> {
    let last_call = step.tensors[turn.tensors.end - 1].call;
    let is_last = |index: usize| step.tensors.get(index).is_some_and(|tensor| tensor.call == last_call);
    let ends = turn.tensors.clone().filter(|&index| is_last(index) && !is_last(index + 1));
    let bounds: Vec<usize> = [turn.tensors.start].into_iter().chain(ends.map(|last| last + 1)).collect();
    bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// One forward call of a module, up to the next tensor that another module makes.
pub struct Call {
    pub module: ModuleId,
    pub time: Range<Time>,
    pub runs: f64,
}

pub fn calls(job: &Job, step: &Step, root: ModuleId) -> Vec<Call> {
    let call = |tensors: &[Tensor]| {
        let first = tensors.first().filter(|first| root_of(job, first) == Some(root))?;
        let time = first.born.just_before()..tensors.last()?.born.just_after();
        Some(Call { module: first.module?, time, runs: first.work.runs })
    };
    step.tensors.chunk_by(|one, next| one.module == next.module).filter_map(call).collect()
}

/// How often a model runs. One token's results are too small to be listed, but for its logits. So a language model has
/// run as often as its output layer, and any other as often as the middle one of its layers.
pub fn passes(job: &Job, calls: &[Call]) -> f64 {
    let mut runs = FxHashMap::<ModuleId, f64>::default();
    for call in calls.iter().filter(|call| job.model.modules[call.module].matrix().is_some()) {
        *runs.entry(call.module).or_default() += call.runs;
    }
    let mut counts: Vec<f64> = runs.values().copied().collect();
    counts.sort_by(f64::total_cmp);
    let of_heads = job.model.heads().into_iter().filter_map(|(head, _)| runs.get(&head).copied());
    of_heads.chain(counts.get(counts.len() / 2).copied()).fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cost;
    use crate::testing::Pipeline;

    #[test]
    fn folding_keeps_the_peak_the_turns_and_the_work() {
        let (job, mut steps) = Pipeline::default().build();
        let facts = |step: &Step| {
            let roots: Vec<ModuleId> = all(&job, step).iter().map(|turn| turn.root).collect();
            let microseconds = (cost::seconds(&job, step, cost::Host::Fast) * 1e6).round();
            (step.peak().bytes, roots, passes(&job, &calls(&job, step, Pipeline::DENOISER)), microseconds)
        };
        let (before, listed) = (facts(&steps[0]), steps[0].tensors.len());
        fold_iterations(&job, &mut steps[0]);
        assert_eq!(facts(&steps[0]), before);
        assert_eq!(before.2, 2.0 * Pipeline::ITERATIONS as f64);
        assert!(steps[0].tensors.len() < listed / 2);
    }
}
