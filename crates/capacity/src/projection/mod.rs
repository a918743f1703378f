//! Completes a step that failed, with what was still to come.

mod backward;
mod forward;
mod optimizer;
mod repeat;

use vramscope_libraries::Purpose;
use vramscope_report::Role;

use crate::job::Job;
use crate::step::{Label, Phase, Step, Tensor};

/// No single call leaves this many tensors, so one that has is being made in a loop.
const LOOP_ITERATIONS: usize = 12;

/// What a projection added, and what it could not.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Projection {
    pub added: Vec<Added>,
    pub missing: Vec<Missing>,
    /// The optimizer had finished a step.
    pub has_stepped: bool,
    /// How many of the steps, from the first, were still to come.
    pub(crate) steps: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Added {
    /// As an earlier step ran.
    RestOfStep,
    /// As an earlier evaluation or rollout ran.
    RestOfPhase,
    Blocks(usize),
    Convolutions(usize),
    OutputLayer,
    Loss,
    Backward,
    RestOfBackward,
    /// Each has the optimizer's class.
    OptimizerState(String),
    RestOfOptimizerStep(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Missing {
    CompiledForward,
    /// A second list of blocks, such as a decoder's.
    BlocksOf(String),
    /// It failed inside its first block.
    RestOfEachBlock,
    RestOfLoop,
    RestOfModel,
    LaterLines,
    LaterTokens,
    /// The state of an optimizer of this class.
    OptimizerState(String),
}

/// The steps that the job would have run, given room. The first is the failed one as far as it got.
pub fn complete<'a>(job: &Job<'a>, failed: Step<'a>, earlier: Vec<Step<'a>>) -> (Vec<Step<'a>>, Projection) {
    let mut projection = Projection::default();
    let Some(refused) = failed.tensors.last().cloned() else { return (vec![failed], projection) };
    let has_graph = failed.tensors.iter().any(|t| t.is_saved() || t.is_checkpointed || !t.saves.is_empty());
    let trains = failed.backward.is_some()
        || (refused.phase == Phase::Forward && (refused.with_grad || refused.is_checkpointed) && has_graph);
    let mut steps = vec![failed.clone()];
    if matches!(refused.phase, Phase::Forward | Phase::Recompute | Phase::Backward) {
        let repeated = earlier.iter().find_map(|step| repeat::of(step, &failed, &refused));
        projection.added.extend(repeated.is_some().then_some(Added::RestOfStep));
        steps.push(repeated.unwrap_or_else(|| finish_first(job, &failed, &refused, trains, &mut projection)));
    }
    if refused.role == Role::Parameter {
        projection.missing.push(Missing::RestOfModel);
    } else if refused.phase == Phase::Outside
        || (refused.phase == Phase::Forward && !trains && refused.module.is_none())
    {
        projection.missing.push(Missing::LaterLines);
    }
    if failed.tensors.iter().any(|t| t.is(Label::KvCache) && t.route.passes(Purpose::Generation)) {
        projection.missing.push(Missing::LaterTokens);
    }
    let in_optimizer = refused.phase == Phase::Optimizer;
    projection.steps = steps.len();
    projection.has_stepped = !in_optimizer && failed.tensors.iter().any(|t| t.role == Role::OptimizerState);
    steps.extend(earlier);
    if in_optimizer || (trains && !projection.has_stepped) {
        optimizer::add(job, &mut steps, in_optimizer, &mut projection);
    }
    (steps, projection)
}

/// Brings a failed step up to the peak that its phase was heading for. Only the size of what was to come is known, so
/// it is put down to the line that failed.
pub fn add_rest_of_phase(failed: &mut Step, peak: u64, projection: &mut Projection) {
    let Some(refused) = failed.tensors.last() else { return };
    let live = failed.live_at(refused.born).map(|tensor| tensor.bytes).sum::<u64>() + failed.small;
    let bytes = peak.saturating_sub(live);
    let rest = Tensor { bytes, dims: Default::default(), is_projected: true, ..refused.clone() };
    failed.add([rest]);
    projection.added.push(Added::RestOfPhase);
    projection.missing.retain(|it| !matches!(it, Missing::LaterLines | Missing::RestOfLoop));
}

/// Finishes a step that has no earlier one to go by.
fn finish_first<'a>(
    job: &Job<'a>,
    failed: &Step<'a>,
    refused: &Tensor,
    trains: bool,
    projection: &mut Projection,
) -> Step<'a> {
    let mut whole = failed.clone();
    if failed.backward.is_none() {
        forward::complete(job, &mut whole, trains, projection);
        whole.tensors.iter_mut().for_each(|tensor| tensor.is_projected = tensor.born >= refused.born);
        let is_alike = |t: &&Tensor| {
            t.is_forward() && t.outlives_step() && (t.call, t.stack) == (refused.call, refused.stack)
        };
        if failed.tensors.iter().filter(is_alike).count() >= LOOP_ITERATIONS {
            projection.missing.push(Missing::RestOfLoop);
        }
    }
    if trains {
        backward::add(job, &mut whole);
        projection.added.push(if failed.backward.is_some() {
            Added::RestOfBackward
        } else {
            Added::Backward
        });
    }
    whole
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::highest;
    use crate::testing::{Network, UNIT, leak};
    use crate::time::Time;

    /// The step as it stood when the tensor that is born at `event` was refused.
    fn failing_at(step: &Step<'static>, event: i64) -> Step<'static> {
        let mut failed =
            Step { backward: step.backward.filter(|&began| began < Time::at(event)), ..step.clone() };
        failed.tensors.retain(|tensor| tensor.born <= Time::at(event));
        failed.tensors.iter_mut().filter(|t| t.died > Time::at(event)).for_each(|t| t.died = Time::NEVER);
        failed
    }

    /// As the step would be had the optimizer never run.
    fn as_first(mut step: Step<'static>) -> Step<'static> {
        step.tensors.retain(|t| {
            t.role != Role::OptimizerState && t.phase != Phase::Optimizer && !t.is_old_gradient()
        });
        step
    }

    #[test]
    fn a_first_forward_pass_is_finished_and_gets_its_backward_pass_and_state() {
        let (job, mut steps) = Network::default().build();
        let failed = failing_at(&as_first(steps.remove(0)), Network::FORWARD + 20);
        let (steps, projection) = complete(&job, failed, Vec::new());
        assert_eq!(
            projection.added,
            [Added::Blocks(1), Added::Backward, Added::OptimizerState("AdamW".into())]
        );
        // The true peak is 52. A projection holds each gradient until the next one has been made.
        assert_eq!(highest(&steps) / UNIT, 52 + 8);
        assert_eq!(steps[1].bytes(|t| t.is_saved() && t.is_projected) / UNIT, 2 * 8);
    }

    #[test]
    fn a_second_step_has_the_buckets_that_replaced_the_first_ones_and_not_both() {
        let network = Network { ranks: 2, clears_late: true, ..Network::default() };
        let (job, mut steps) = network.build();
        let second = steps.remove(0);
        let mut first = as_first(second.clone());
        // DDP makes its first buckets as it is built, which is in the first step's window.
        for bucket in first.tensors.iter_mut().filter(|tensor| tensor.is(Label::Buckets)) {
            (bucket.born, bucket.phase) = (Time::at(1), Phase::Recompute);
        }
        first.add([]);
        let (steps, projection) = complete(&job, failing_at(&second, Network::FORWARD + 20), vec![first]);
        assert_eq!((highest(&steps) / UNIT, projection.added), (network.peak(), vec![Added::RestOfStep]));
    }

    #[test]
    fn an_unknown_optimizers_state_is_said_to_be_missing() {
        let (job, mut steps) = Network::default().build();
        let optimizer = vramscope_wire::census::Optimizer { class: "Lion".into(), settings: Vec::new() };
        let job = Job { optimizer: Some(leak(optimizer)), ..job };
        let (_, projection) =
            complete(&job, failing_at(&as_first(steps.remove(0)), Network::FORWARD + 20), Vec::new());
        assert_eq!(projection.missing, [Missing::OptimizerState("Lion".into())]);
    }
}
