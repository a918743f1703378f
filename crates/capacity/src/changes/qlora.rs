//! QLoRA: the model is loaded in 4 bits, and only adapters on it are trained.

use vramscope_libraries::{Library, Purpose};

use super::freeze::Freeze;
use super::quantised_weights::{quantise, quantiser};
use super::{Change, Difference, Effort, Replay, Results};
use crate::job::Job;
use crate::model::ModuleId;
use crate::step::Step;
use crate::weights;

#[derive(Clone, Debug, PartialEq)]
pub struct Qlora {
    pub root: ModuleId,
    /// The job trains only adapters already.
    pub has_adapters: bool,
    /// The adapters to add, where it has none.
    pub adapters: Option<Freeze>,
    pub library: &'static Library,
}

impl Replay for Qlora {
    fn find(job: &Job, steps: &[Step]) -> Vec<Self> {
        let (has_adapters, adapters) = (job.is_mostly_frozen(), Freeze::find(job, steps).pop());
        // Sharding 4-bit weights takes more than this change.
        let is_sharded = job.uses(Purpose::Fsdp) || job.uses(Purpose::Zero);
        if !job.trains || is_sharded || !(has_adapters || adapters.is_some()) {
            return Vec::new();
        }
        let largest = weights::by_root(job, steps).into_iter().max_by_key(|&(_, bytes)| bytes);
        let change =
            |(root, _)| Some(Qlora { root, has_adapters, adapters, library: quantiser(job, steps, root)? });
        largest.and_then(change).into_iter().collect()
    }

    fn name(&self) -> &'static str {
        "qlora"
    }

    fn replay<'a>(&self, job: &Job<'a>, step: &mut Step<'a>) {
        if let Some(adapters) = &self.adapters {
            adapters.replay(job, step);
        }
        quantise(job, step, self.root, 4);
    }

    fn may_be_slower_than_replayed(&self) -> bool {
        true
    }

    fn results(&self) -> Results {
        Results::Changed(if self.has_adapters {
            Difference::Precision
        } else {
            Difference::OnlyAdaptersTrain
        })
    }

    fn effort(&self) -> Effort {
        Effort(if self.has_adapters { Effort::RISKY } else { Effort::DRASTIC }.0 + 2)
    }

    fn excludes(&self, other: &Change) -> bool {
        matches!(other, Change::Freeze(_) | Change::ShardModel(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Network, only, peak_with};

    #[test]
    fn the_state_goes_and_the_weights_shrink() {
        let (job, steps) = Network { defined_in: "transformers.models.some", ..Network::default() }.build();
        let change = only::<Qlora>(&job, &steps);
        // One layer's weight is expanded at a time.
        assert_eq!(peak_with(&change, &job, &steps).round(), (40.0_f64 + 0.5625 + 1.0).round());
        assert_eq!(change.results(), Results::Changed(Difference::OnlyAdaptersTrain));
        let (job, steps) = Network::default().build();
        assert_eq!(Qlora::find(&job, &steps), []);
    }
}
