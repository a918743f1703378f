//! Activation checkpointing: each block keeps only its input, and runs again before its own backward pass.

use std::collections::BTreeMap;
use std::ops::Range;

use vramscope_libraries::{Flag, Library, Purpose, Setting};
use vramscope_report::Percent;

use super::{Effort, Replay, Results};
use crate::batch;
use crate::blocks::{self, BlockCall};
use crate::job::Job;
use crate::model::{Module, ModuleId};
use crate::step::{Label, Phase, Step, Tensor, highest, tensors};
use crate::time::Time;

/// Where the blocks cannot be seen, it is offered if activations are this much of the peak, in this many tensors.
const LEAST_SAVED_FOR_BACKWARD: Percent = Percent(25.0);
const FEWEST_ACTIVATIONS: usize = 20;
/// A compiled model shows only its wrapper and its root.
const MOST_MODULES_WHEN_HIDDEN: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct Checkpointing {
    pub switch: Switch,
    /// The reentrant kind gives no gradients behind frozen embeddings.
    pub must_not_be_reentrant: bool,
    /// A block has batch norm, whose running statistics must be restored after the block has run again.
    pub repeats_batch_norm: bool,
    /// Those to checkpoint: the first `count` of each list. Empty where the recording does not show them.
    pub blocks: Vec<ModuleId>,
    pub count: usize,
    pub is_all: bool,
    pub classes: Vec<String>,
    blocks_are_seen: bool,
}

/// How it is turned on.
#[derive(Clone, Debug, PartialEq)]
pub enum Switch {
    /// It is on already, but the library skips it because this module is in eval mode.
    LeaveEvalMode(&'static Library, String),
    /// By an argument of this trainer.
    Trainer(&'static Library),
    /// By a method of this library's model.
    Model(&'static Library),
    /// By wrapping the blocks of these classes.
    ByHand(Vec<String>),
}

pub fn is_on(steps: &[Step]) -> bool {
    tensors(steps).any(|tensor| tensor.is_checkpointed && tensor.module.is_some())
}

impl Replay for Checkpointing {
    fn find(job: &Job, steps: &[Step]) -> Vec<Self> {
        let classes = blocks::classes(job, steps);
        let blocks_are_seen = !classes.is_empty();
        if !job.trains || is_on(steps) || !(blocks_are_seen || may_have_hidden_blocks(job, steps)) {
            return Vec::new();
        }
        let is_repeated = |norm: Option<ModuleId>| {
            let has_statistics =
                norm.is_none_or(|id| job.model.modules[id].flag(Flag::TracksStatistics) != Some(false));
            has_statistics && (!blocks_are_seen || job.model.block(norm).is_some())
        };
        let lists = lists(job, steps, &classes);
        let longest = lists.iter().map(Vec::len).max().unwrap_or(0);
        let all = Checkpointing {
            switch: switch(job).unwrap_or(Switch::ByHand(classes.clone())),
            must_not_be_reentrant: job.is_mostly_frozen(),
            repeats_batch_norm: batch::norms(job, steps).into_iter().any(is_repeated),
            blocks: lists.concat(),
            count: longest,
            is_all: true,
            classes,
            blocks_are_seen,
        };
        let can_be_partial = match all.switch {
            Switch::LeaveEvalMode(..) => false,
            Switch::Trainer(it) | Switch::Model(it) => it.setting(Setting::PartialCheckpointing).is_some(),
            Switch::ByHand(_) => true,
        };
        let first = |count: usize| {
            let blocks = lists.iter().flat_map(|list| list.iter().copied().take(count)).collect();
            Checkpointing { blocks, count, is_all: false, ..all.clone() }
        };
        (1..longest).filter(|_| can_be_partial).map(first).chain([all.clone()]).collect()
    }

    fn name(&self) -> &'static str {
        "activation-checkpointing"
    }

    fn replay<'a>(&self, job: &Job<'a>, step: &mut Step<'a>) {
        let backward = step.backward.unwrap_or(Time::NEVER);
        let is_kept = |tensor: &Tensor| tensor.is_saved() && tensor.died >= backward;
        let mut recomputed = Vec::new();
        // From when the block after this one begins, to when that block is done with its input.
        let mut next: Option<Range<Time>> = None;
        for call in blocks::calls(job, step).into_iter().rev() {
            let tensors = &step.tensors[call.tensors.clone()];
            let deaths = || tensors.iter().filter(|t| is_kept(t)).map(|t| t.died);
            let Some((first_use, last_use)) = deaths().min().zip(deaths().max()) else {
                next = None;
                continue;
            };
            if !self.is_all && !self.blocks.contains(&call.block) {
                next = None;
                continue;
            }
            if first_use < Time::NEVER {
                recomputed.extend(again(
                    tensors,
                    &call,
                    backward_start(job, step, &call, first_use),
                    backward,
                ));
            }
            let tensors = &mut step.tensors[call.tensors.clone()];
            let result = result_of(tensors, call.end);
            for (index, tensor) in tensors.iter_mut().enumerate() {
                if Some(index) == result {
                    // Between two stages some other layer takes the result, and may be done with it at once.
                    let as_input = next.as_ref().filter(|next| tensor.died > next.start);
                    tensor.died = tensor.died.max(as_input.map_or(Time::START, |next| next.end));
                } else if is_kept(tensor) {
                    // Autocast keeps its copies of the weights until the forward pass ends.
                    tensor.died =
                        if tensor.is(Label::WeightCast) { backward } else { call.end.min(backward) };
                }
            }
            next = Some(tensors[0].born..last_use);
        }
        step.add(recomputed);
    }

    fn results(&self) -> Results {
        Results::Kept
    }

    fn effort(&self) -> Effort {
        if self.repeats_batch_norm { Effort::MODERATE } else { Effort::SMALL }
    }

    fn is_usual(&self) -> bool {
        self.is_all
    }

    fn mends_mistake(&self) -> bool {
        matches!(self.switch, Switch::LeaveEvalMode(..))
    }

    fn can_be_replayed(&self) -> bool {
        self.blocks_are_seen
    }
}

/// The blocks that build a graph, by list, each list in the order in which it runs.
fn lists(job: &Job, steps: &[Step], classes: &[String]) -> Vec<Vec<ModuleId>> {
    let mut lists = BTreeMap::<_, Vec<ModuleId>>::new();
    for step in steps {
        for call in blocks::calls(job, step) {
            let is_named = classes.iter().any(|class| class == job.model.own_class(call.block));
            if is_named && step.tensors[call.tensors].iter().any(|tensor| tensor.with_grad) {
                let list = lists.entry(job.model.modules[call.block].parent).or_default();
                if !list.contains(&call.block) {
                    list.push(call.block);
                }
            }
        }
    }
    lists.into_values().collect()
}

/// A snapshot, or a compiled model, shows activations but not which block each belongs to.
fn may_have_hidden_blocks(job: &Job, steps: &[Step]) -> bool {
    let ran = job.model.modules.iter().filter(|module| module.call.is_some()).count();
    let is_worthwhile = |step: &Step| {
        let saved = step.live_at(step.peak().at).filter(|tensor| tensor.is_saved() && tensor.label.is_none());
        saved.map(|tensor| tensor.bytes).sum::<u64>() > LEAST_SAVED_FOR_BACKWARD.of(highest(steps))
            && step.tensors.iter().filter(|tensor| tensor.is_saved()).count() > FEWEST_ACTIVATIONS
    };
    (job.uses(Purpose::CompiledTraining) || ran <= MOST_MODULES_WHEN_HIDDEN)
        && steps.iter().any(is_worthwhile)
}

/// A library's own switch, if a model that ran has one.
fn switch(job: &Job) -> Option<Switch> {
    let (model, modules) = (&job.model, &job.model.modules);
    let ran = || (0..modules.len()).filter(|&id| modules[id].call.is_some());
    let skips = |id: &ModuleId| {
        let is_on_in_eval = |module: &Module| {
            module
                .found
                .is_some_and(|found| found.module.checkpointing == Some(true) && !found.module.training)
        };
        let library = modules[*id].library();
        is_on_in_eval(&modules[*id]) && library.is_some_and(|it| it.setting(Setting::LeaveEvalMode).is_some())
    };
    if let Some(outermost) = ran().find(skips).and_then(|inner| model.lineage(inner).filter(skips).last()) {
        return Some(Switch::LeaveEvalMode(modules[outermost].library()?, model.folded_name(outermost)));
    }
    let has_attribute =
        |id: ModuleId| modules[id].found.is_some_and(|found| found.module.checkpointing.is_some());
    let is_refused =
        |id| model.lineage(id).any(|outer| modules[outer].flag(Flag::SupportsCheckpointing) == Some(false));
    let library = ran().find_map(|id| {
        let by_attribute = || modules[id].library().filter(|_| has_attribute(id) && !is_refused(id));
        let library = model.supporter(id, Flag::SupportsCheckpointing).or_else(by_attribute)?;
        library.setting(Setting::ModelCheckpointing).map(|_| library)
    })?;
    let has_argument =
        job.trainer == Some(library) && library.setting(Setting::TrainerCheckpointing).is_some();
    Some(if has_argument { Switch::Trainer(library) } else { Switch::Model(library) })
}

/// The largest tensor that the block's last call leaves. A norm leaves its statistics too, after its result.
fn result_of(tensors: &[Tensor], end: Time) -> Option<usize> {
    let left = || tensors.iter().enumerate().filter(|(_, t)| t.died >= end && t.per_sample);
    let (_, last) = left().next_back()?;
    let is_alongside = |t: &Tensor| t.call == last.call && t.operator.name == last.operator.name;
    left().filter(|(_, t)| is_alongside(t)).max_by_key(|(_, t)| t.bytes).map(|(index, _)| index)
}

/// A block's backward pass makes a few gradients before it drops the first thing that was saved.
fn backward_start(job: &Job, step: &Step, call: &BlockCall, first_use: Time) -> Time {
    let before = &step.tensors[..step.tensors.partition_point(|tensor| tensor.born < first_use)];
    let is_its_own =
        |t: &&Tensor| t.phase == Phase::Backward && job.model.block(t.module) == Some(call.block);
    before.iter().rev().take_while(is_its_own).last().map_or(first_use, |first| first.born)
}

/// The call's tensors, made again in their order between `start` and the event before it.
fn again<'a>(tensors: &[Tensor<'a>], call: &BlockCall, start: Time, backward: Time) -> Vec<Tensor<'a>> {
    let end = call.end.min(backward);
    let mut moments: Vec<Time> = tensors.iter().flat_map(|t| [t.born, t.died.min(end)]).collect();
    moments.sort_unstable();
    let moved =
        |time: Time| start.slots_before(moments.len() - moments.partition_point(|&it| it < time.min(end)));
    let copy = |tensor: &Tensor<'a>| {
        let died =
            if tensor.is_saved() && tensor.died >= backward { tensor.died } else { moved(tensor.died) };
        Tensor { phase: Phase::Recompute, work: tensor.work, ..tensor.living(moved(tensor.born)..died) }
    };
    let is_made_again = |t: &&Tensor| t.phase == Phase::Forward && (t.per_sample || !t.outlives_step());
    tensors.iter().filter(is_made_again).map(copy).collect()
}

#[cfg(test)]
mod tests {
    use vramscope_libraries::transformers;
    use vramscope_report::Role;

    use super::*;
    use crate::testing::{LAYERS, Network, peak_with, slowdown_with, tensor};

    fn all(job: &Job, steps: &[Step]) -> Checkpointing {
        Checkpointing::find(job, steps).pop().unwrap()
    }

    #[test]
    fn only_one_blocks_inner_activations_are_live_at_a_time() {
        let network = Network::default();
        let (job, mut steps) = network.build();
        let inner = |index: usize| {
            let (born, died) =
                (Network::FORWARD + 10 * index as i64 - 1, Network::BACKWARD + 33 - 10 * index as i64);
            let module = Some(network.layer(index));
            Tensor { role: Role::Activation, module, ..tensor("gelu", &[32, 512, 512], born, died) }
        };
        steps[0].add((0..LAYERS).map(inner));
        let change = all(&job, &steps);
        assert_eq!(steps[0].peak().bytes >> 20, 52 + 4 * 32);
        // The last block is run again, and makes its result a second time.
        assert_eq!(peak_with(&change, &job, &steps), 52.0 + 32.0 + 8.0);
        assert_eq!((change.results(), change.switch), (Results::Kept, Switch::ByHand(vec!["Block".into()])));

        // Each block that is checkpointed saves its 32, and takes time. With three, the peak has a gradient in it.
        let degrees = Checkpointing::find(&job, &steps);
        let peaks: Vec<f64> = degrees.iter().map(|it| peak_with(it, &job, &steps)).collect();
        assert_eq!(peaks[..3], [148.0, 116.0, 85.0]);
        assert!(degrees.iter().map(|it| slowdown_with(it, &job, &steps)).is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn batch_norm_in_training_has_statistics_to_restore() {
        let repeats = |is_training| {
            let layer_flags = &[(Flag::TracksStatistics, true)];
            let (job, steps) = Network { layer_flags, is_training, ..Network::default() }.build();
            all(&job, &steps).repeats_batch_norm
        };
        assert_eq!([repeats(true), repeats(false)], [true, false]);
    }

    #[test]
    fn a_trainers_argument_is_offered_only_for_a_model_that_supports_it() {
        let switch = |root_flags| {
            let (job, steps) =
                Network { defined_in: "transformers.models.some", root_flags, ..Network::default() }.build();
            all(&Job { trainer: Some(&transformers::LIBRARY), ..job }, &steps).switch
        };
        assert_eq!(switch(&[(Flag::SupportsCheckpointing, true)]), Switch::Trainer(&transformers::LIBRARY));
        assert_eq!(switch(&[(Flag::SupportsCheckpointing, false)]), Switch::ByHand(vec!["Block".into()]));
    }
}
