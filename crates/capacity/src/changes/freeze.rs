//! Training only low-rank adapters, one on each linear layer.

use std::collections::BTreeSet;

use vramscope_report::Role;

use super::{Difference, Effort, Replay, Results};
use crate::job::Job;
use crate::model::{Model, Module, ModuleId};
use crate::step::{Fraction, Label, Phase, Step};

/// The size of an adapter, beside the weight that it adapts.
const ADAPTER: Fraction = Fraction::one_in(100);
/// peft's adapter adds this many operators to each pass through its layer: two casts, two products, a scaling and a sum.
const ADAPTER_OPERATORS: f64 = 6.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Freeze {
    /// The modules that must still be trained and saved whole, because they may be new, as a classifier is.
    pub heads: Vec<String>,
}

impl Replay for Freeze {
    fn find(job: &Job, _: &[Step]) -> Vec<Self> {
        let applies = job.trains && job.model.modules.iter().any(is_adaptable) && !job.is_mostly_frozen();
        applies.then(|| Freeze { heads: heads(&job.model) }).into_iter().collect()
    }

    fn name(&self) -> &'static str {
        "freeze"
    }

    /// With an adapter on every linear layer, the same activations are saved as before.
    fn replay<'a>(&self, job: &Job<'a>, step: &mut Step<'a>) {
        step.scale(ADAPTER, |tensor| {
            matches!(tensor.role, Role::Gradient | Role::OptimizerState)
                || tensor.is(Label::Buckets)
                || tensor.is_optimizers_temporary()
        });
        for product in step.tensors.iter_mut().filter(|tensor| tensor.work.weights > 0) {
            // Half of a layer's backward pass was for its weight's gradient.
            if product.phase == Phase::Backward {
                product.work.flops /= 2.0;
            }
            if product.module.is_some_and(|id| is_adaptable(&job.model.modules[id])) {
                product.work.launches += ADAPTER_OPERATORS;
                product.work.temporaries += ADAPTER_OPERATORS;
            }
        }
    }

    fn results(&self) -> Results {
        Results::Changed(Difference::OnlyAdaptersTrain)
    }

    fn effort(&self) -> Effort {
        Effort::DRASTIC
    }
}

fn is_adaptable(module: &Module) -> bool {
    module.block.is_some() && module.is_linear()
}

/// The outermost modules that hold a linear layer and no block. A language model's output layer is pretrained.
fn heads(model: &Model) -> Vec<String> {
    let ids = 0..model.modules.len();
    let in_blocks = ids.clone().filter(|&id| model.modules[id].block.is_some());
    let around_blocks: BTreeSet<ModuleId> = in_blocks.flat_map(|id| model.lineage(id)).collect();
    let pretrained = model.heads();
    let layers =
        ids.filter(|&id| model.modules[id].is_linear() && pretrained.iter().all(|&(head, _)| head != id));
    let outermost =
        layers.filter_map(|id| model.lineage(id).take_while(|id| !around_blocks.contains(id)).last());
    let names: BTreeSet<&str> = outermost.filter_map(|id| model.modules[id].name()).collect();
    names.into_iter().map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use vramscope_ledger::FoundModule;

    use super::*;
    use crate::testing::{Network, ROOT, leak, only, peak_with, slowdown_with};

    #[test]
    fn the_state_goes_and_the_activations_stay() {
        let (job, steps) = Network::default().build();
        assert_eq!(peak_with(&only::<Freeze>(&job, &steps), &job, &steps).round(), 44.0);
    }

    #[test]
    fn adapters_slow_a_job_whose_pace_python_sets() {
        let (job, mut steps) = Network::default().build();
        steps[0].split(64, |tensor| tensor.per_sample);
        assert!(slowdown_with(&only::<Freeze>(&job, &steps), &job, &steps) > 1.5);
    }

    #[test]
    fn a_classifier_outside_the_blocks_is_still_trained() {
        let network = Network::default();
        let (mut job, steps) = network.build();
        let mut found: FoundModule = job.model.modules[network.layer(0)].found.unwrap().clone();
        found.module.name = "classifier".into();
        let classifier = Module::new("Layer", Some(leak(found)), Some(ROOT), None);
        let again = job.model.modules.iter().map(|it| Module::new(it.class, it.found, it.parent, it.call));
        job.model = Model::of(again.chain([classifier]).collect());
        assert_eq!(only::<Freeze>(&job, &steps).heads, ["classifier"]);
    }

    #[test]
    fn it_needs_blocks() {
        let (job, steps) = Network { has_blocks: false, ..Network::default() }.build();
        assert_eq!(Freeze::find(&job, &steps), []);
    }
}
