//! Keeping the gradients in DDP's buckets, and not beside them.

use vramscope_libraries::{Flag, Library};
use vramscope_report::Role;

use super::{Change, Effort, Replay, Results};
use crate::job::Job;
use crate::step::{Label, Step, tensors};

#[derive(Clone, Debug, PartialEq)]
pub struct BucketView {
    pub trainer: Option<&'static Library>,
}

impl Replay for BucketView {
    fn find(job: &Job, steps: &[Step]) -> Vec<Self> {
        let is_on = job.model.modules.iter().any(|module| module.flag(Flag::GradientsAreViews) == Some(true));
        let applies = !is_on && tensors(steps).any(|tensor| tensor.is(Label::Buckets));
        applies.then_some(BucketView { trainer: job.trainer }).into_iter().collect()
    }

    fn name(&self) -> &'static str {
        "bucket-view"
    }

    /// Each gradient is copied into its bucket and dropped.
    fn replay<'a>(&self, _: &Job<'a>, step: &mut Step<'a>) {
        step.add_gradients_in_place();
        step.tensors.retain(|tensor| tensor.role != Role::Gradient);
    }

    fn results(&self) -> Results {
        Results::Kept
    }

    fn effort(&self) -> Effort {
        Effort::FLIP_A_SWITCH
    }

    fn excludes(&self, other: &Change) -> bool {
        matches!(other, Change::ShardModel(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::Fraction;
    use crate::testing::{Network, only, peak_with};

    #[test]
    fn the_gradients_go_and_the_buckets_stay() {
        let (job, mut steps) = Network { ranks: 2, ..Network::default() }.build();
        steps[0].scale(Fraction::one_in(64), |tensor| tensor.per_sample);
        assert_eq!(
            (steps[0].peak().bytes >> 20, peak_with(&only::<BucketView>(&job, &steps), &job, &steps)),
            (24, 20.0)
        );
    }

    #[test]
    fn it_needs_ddp_that_does_not_have_it_on() {
        let is_on =
            Network { ranks: 2, root_flags: &[(Flag::GradientsAreViews, true)], ..Network::default() };
        for (job, steps) in [Network::default().build(), is_on.build()] {
            assert_eq!(BucketView::find(&job, &steps), []);
        }
    }
}
