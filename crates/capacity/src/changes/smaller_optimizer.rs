//! Keeping the optimizer's state in 8 bits.

use vramscope_libraries::{Library, optimizers};
use vramscope_report::Role;
use vramscope_wire::operation::Dtype;

use super::{Difference, Effort, Replay, Results};
use crate::job::Job;
use crate::step::{Step, Tensor, tensors};

/// So many values share one float32 scale.
const VALUES_PER_SCALE: u64 = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct SmallerOptimizer {
    pub trainer: Option<&'static Library>,
    pub class: Option<String>,
}

fn is_wide_state(tensor: &Tensor) -> bool {
    tensor.role == Role::OptimizerState && tensor.is_float()
}

impl Replay for SmallerOptimizer {
    fn find(job: &Job, steps: &[Step]) -> Vec<Self> {
        let has_counterpart = |found| optimizers::of(found).is_some_and(|known| known.exists_in_8_bits);
        let applies = job.optimizer.is_none_or(has_counterpart) && tensors(steps).any(is_wide_state);
        applies
            .then(|| SmallerOptimizer { trainer: job.trainer, class: job.optimizer_class() })
            .into_iter()
            .collect()
    }

    fn name(&self) -> &'static str {
        "smaller-optimizer"
    }

    /// Such an optimizer also works in place.
    fn replay<'a>(&self, _: &Job<'a>, step: &mut Step<'a>) {
        step.tensors.retain(|tensor| !tensor.is_optimizers_temporary());
        for state in step.tensors.iter_mut().filter(|tensor| is_wide_state(tensor)) {
            let values = state.bytes / state.dtype.unwrap_or(Dtype::FLOAT32).size();
            state.bytes = values + values / VALUES_PER_SCALE * Dtype::FLOAT32.size();
        }
    }

    fn results(&self) -> Results {
        Results::Changed(Difference::Precision)
    }

    fn effort(&self) -> Effort {
        Effort::LARGE
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Network, only, peak_with};

    #[test]
    fn the_state_takes_a_byte_for_each_value_and_its_scales() {
        let (job, steps) = Network::default().build();
        assert_eq!(peak_with(&only::<SmallerOptimizer>(&job, &steps), &job, &steps), 44.0 + 2.0 + 2.0 / 64.0);
    }

    #[test]
    fn the_optimizer_must_have_a_counterpart() {
        let (job, steps) = Network { optimizer: ("NAdam", &[]), ..Network::default() }.build();
        assert_eq!(SmallerOptimizer::find(&job, &steps), []);
    }
}
