//! Dropping the last step's gradients before the forward pass, and not after it.

use vramscope_libraries::Library;

use super::{Change, Effort, Replay, Results};
use crate::job::Job;
use crate::step::{Step, Tensor};
use crate::time::{Events, Time};

#[derive(Clone, Debug, PartialEq)]
pub struct ClearGradients {
    pub trainer: Option<&'static Library>,
    /// The job zeroes them and keeps their memory. Otherwise it drops them, but too late.
    pub zeroes_in_place: bool,
}

impl Replay for ClearGradients {
    fn find(job: &Job, steps: &[Step]) -> Vec<Self> {
        let stale = |step: &Step| {
            let is_stale = step.stale_gradient_test();
            let gradient = step.tensors.iter().find(|tensor| is_stale(tensor))?;
            Some(step.backward.is_some() && gradient.outlives_step())
        };
        let in_place = steps.iter().filter_map(stale).max().filter(|_| !job.accumulates);
        let trainer = job.trainer_that_steps();
        in_place.map(|zeroes_in_place| ClearGradients { trainer, zeroes_in_place }).into_iter().collect()
    }

    fn name(&self) -> &'static str {
        "clear-gradients"
    }

    fn replay<'a>(&self, _: &Job<'a>, step: &mut Step<'a>) {
        let Some(start) = step.forward_start() else { return };
        let is_kept = |tensor: &Tensor| tensor.is_old_gradient() && tensor.died > start;
        // Gradients that were zeroed in place now come back one by one, in the course of the backward pass.
        let zeroed: Vec<&Tensor> = step.tensors.iter().filter(|t| is_kept(t) && t.outlives_step()).collect();
        let mut made_again = Vec::new();
        if let Some(began) = step.backward {
            let (length, count) = (step.end().since(began), zeroed.len() as Events);
            let born = (1..).map(|turn| began.later_by(length * turn / count));
            made_again.extend(zeroed.iter().zip(born).map(|(old, born)| old.living(born..Time::NEVER)));
        }
        step.tensors.iter_mut().filter(|tensor| is_kept(tensor)).for_each(|gradient| gradient.died = start);
        step.add(made_again);
    }

    fn results(&self) -> Results {
        Results::Kept
    }

    fn effort(&self) -> Effort {
        Effort::MOVE_A_LINE
    }

    /// Accumulated gradients have to stay through the forward pass.
    fn excludes(&self, other: &Change) -> bool {
        matches!(other, Change::SmallerBatch(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::changes::smaller_batch::SmallerBatch;
    use crate::testing::{Network, only, peak_with, tensor};

    #[test]
    fn the_gradients_are_gone_in_the_forward_pass() {
        let (job, mut steps) = Network { clears_late: true, ..Network::default() }.build();
        // A large temporary puts the peak in the forward pass: 12 of weights and state, 4 of gradients, 32 and 16.
        steps[0].add([tensor("mul", &[16, 512, 512], 150, 151)]);
        let change = only::<ClearGradients>(&job, &steps);
        assert_eq!((steps[0].peak().bytes >> 20, peak_with(&change, &job, &steps)), (64, 60.0));
        assert!(!change.zeroes_in_place);
        assert!(change.excludes(&Change::SmallerBatch(SmallerBatch::find(&job, &steps).remove(0))));
    }

    #[test]
    fn gradients_that_are_cleared_early_or_accumulated_are_left_alone() {
        let (job, steps) = Network::default().build();
        assert_eq!(ClearGradients::find(&job, &steps), []);
        let (job, steps) = Network { clears_late: true, ..Network::default() }.build();
        assert_eq!(ClearGradients::find(&Job { accumulates: true, ..job }, &steps), []);
    }
}
