//! An optimizer's step that makes no copy of the weights.

use vramscope_libraries::{Library, Purpose, optimizers};

use super::{Change, Effort, Replay, Results};
use crate::job::Job;
use crate::step::{Step, Tensor, tensors};

#[derive(Clone, Debug, PartialEq)]
pub struct FusedOptimizer {
    pub trainer: Option<&'static Library>,
    pub class: Option<String>,
    /// Otherwise the optimizer has to update one parameter at a time.
    pub has_fused_kernel: bool,
    /// It was asked to update all parameters at once, and refuses to be fused as well.
    pub was_given_foreach: bool,
}

impl Replay for FusedOptimizer {
    fn find(job: &Job, steps: &[Step]) -> Vec<Self> {
        // Only PyTorch's own optimizers are known to have the choice.
        let is_pytorchs = |t: &Tensor| {
            t.operator.name.starts_with("_foreach") || t.is_projected || t.route.passes(Purpose::ForeachStep)
        };
        let applies = !job.optimizer.is_some_and(optimizers::makes_no_copy)
            && tensors(steps).any(|tensor| tensor.is_optimizers_temporary() && is_pytorchs(tensor));
        let is_fusable = |found| optimizers::of(found).is_some_and(|known| known.has_fused_kernel);
        let has_complex_weights =
            tensors(steps).any(|t| t.is_weight() && t.dtype.is_some_and(|it| it.is_complex()));
        let change = || FusedOptimizer {
            trainer: job.trainer,
            class: job.optimizer_class(),
            has_fused_kernel: job.optimizer.is_none_or(is_fusable) && !has_complex_weights,
            was_given_foreach: job.optimizer.is_some_and(optimizers::was_given_foreach),
        };
        applies.then(change).into_iter().collect()
    }

    fn name(&self) -> &'static str {
        "fused-optimizer"
    }

    fn replay<'a>(&self, _: &Job<'a>, step: &mut Step<'a>) {
        step.tensors.retain(|tensor| !tensor.is_optimizers_temporary());
    }

    fn results(&self) -> Results {
        Results::Kept
    }

    fn effort(&self) -> Effort {
        Effort::FLIP_A_SWITCH
    }

    fn excludes(&self, other: &Change) -> bool {
        matches!(other, Change::SmallerOptimizer(_))
    }
}

#[cfg(test)]
mod tests {
    use vramscope_wire::operation::Dtype;

    use super::*;
    use crate::step::Fraction;
    use crate::testing::{Network, only, peak_with};

    #[test]
    fn the_temporaries_go() {
        let (job, mut steps) = Network::default().build();
        steps[0].scale(Fraction::one_in(64), |tensor| tensor.per_sample);
        let change = only::<FusedOptimizer>(&job, &steps);
        assert_eq!((steps[0].peak().bytes >> 20, peak_with(&change, &job, &steps).floor()), (20, 16.0));
        assert!(change.has_fused_kernel && !change.was_given_foreach);
    }

    #[test]
    fn the_optimizers_own_settings_decide() {
        let found = |optimizer| {
            let (job, steps) = Network { optimizer, ..Network::default() }.build();
            FusedOptimizer::find(&job, &steps).pop().map(|it| (it.has_fused_kernel, it.was_given_foreach))
        };
        assert_eq!(found(("AdamW", &[("fused", "True")])), None);
        assert_eq!(found(("AdamW", &[("foreach", "True")])), Some((true, true)));
        assert_eq!(found(("RMSprop", &[])), Some((false, false)));
    }

    #[test]
    fn complex_weights_have_no_fused_kernel() {
        let (job, mut steps) = Network::default().build();
        steps[0].tensors.iter_mut().find(|tensor| tensor.is_weight()).unwrap().dtype = Some(Dtype(9));
        assert!(!only::<FusedOptimizer>(&job, &steps).has_fused_kernel);
    }
}
