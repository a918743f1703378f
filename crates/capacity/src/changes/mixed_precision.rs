//! Autocast.
//!
//! It does not simply halve the activations. Products give half-precision results, but norms, softmax and losses
//! stay in float32, and each crossing between the two makes a copy that may be saved as well.

use rustc_hash::FxHashMap;
use vramscope_libraries::{Library, Purpose};
use vramscope_report::Role;
use vramscope_wire::operation::Dtype;

use super::{Change, Difference, Effort, Replay, Results};
use crate::job::Job;
use crate::precision::{self, is_float32};
use crate::step::{Label, Phase, Save, Step, Tensor};
use crate::time::{Events, Time};

/// A variable that autograd no longer saves is taken to go this soon after its last use.
const EVENTS_AFTER_LAST_USE: Events = 2;
/// A batch of images has this many dimensions, and a batch of sequences has fewer.
const IMAGE_RANK: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct MixedPrecision {
    pub trainer: Option<&'static Library>,
    pub dtype: Dtype,
}

impl Replay for MixedPrecision {
    fn find(job: &Job, steps: &[Step]) -> Vec<Self> {
        let applies =
            job.trains && precision::has_float32_weights(steps) && !precision::computes_in_half(steps);
        let dtype = if job.has_bfloat16 { Dtype::BFLOAT16 } else { Dtype::FLOAT16 };
        applies.then_some(MixedPrecision { trainer: job.trainer, dtype }).into_iter().collect()
    }

    fn name(&self) -> &'static str {
        "mixed-precision"
    }

    fn replay<'a>(&self, _: &Job<'a>, step: &mut Step<'a>) {
        let mut copies = self.weight_casts(step);
        let (narrowed, mut latest) = (narrowed(step), FxHashMap::default());
        for (tensor, is_narrow) in step.tensors.iter_mut().zip(narrowed) {
            let follows_narrow = latest.insert(tensor.elements(), is_narrow) == Some(true);
            if !is_float32(tensor) || !tensor.per_sample {
                continue;
            }
            if is_narrow {
                *tensor = tensor.cast(self.dtype);
            } else if follows_narrow {
                copies.extend(self.softmax_copy(tensor));
            }
            copies.extend(self.saved_copies(tensor, is_narrow));
        }
        // The gradient of that softmax is narrow, and comes after both of the wide tensors have gone.
        let is_loss_gradient = |t: &&mut Tensor| {
            t.phase == Phase::Backward
                && t.is(Label::Logits)
                && t.operator.is_log_softmax
                && is_narrow_loss(t)
        };
        step.tensors.iter_mut().filter(is_loss_gradient).for_each(|gradient| gradient.bytes = 0);
        step.add(copies);
    }

    fn results(&self) -> Results {
        Results::Changed(Difference::Precision)
    }

    fn effort(&self) -> Effort {
        Effort::SMALL
    }

    fn excludes(&self, other: &Change) -> bool {
        matches!(other, Change::HalfPrecision(_))
    }
}

impl MixedPrecision {
    /// A softmax of a narrow tensor has one more tensor of that shape beside it.
    fn softmax_copy<'a>(&self, result: &Tensor<'a>) -> Option<Tensor<'a>> {
        let is_softmax = result.operator.is_softmax || result.operator.is_log_softmax;
        (result.phase == Phase::Forward && is_softmax).then(|| match is_narrow_loss(result) {
            true => result.cast(self.dtype),
            false => result.living(result.born.just_before()..result.born.just_after()),
        })
    }

    /// An operator of the other precision saves a copy in place of the tensor itself, which may then go sooner.
    fn saved_copies<'a>(&self, tensor: &mut Tensor<'a>, is_narrow: bool) -> Vec<Tensor<'a>> {
        let wants_copy = |save: &&Save| {
            !save.is_own && if is_narrow { save.by.is_precise() } else { save.by.is_product() }
        };
        let other = tensor.cast(if is_narrow { Dtype::FLOAT32 } else { self.dtype });
        let copy = |save: &Save| Tensor {
            module: save.module,
            stack: save.stack,
            phase: Phase::Forward,
            role: Role::Activation,
            ..other.living(save.at..tensor.died)
        };
        let copies: Vec<Tensor> = tensor.saves.iter().filter(wants_copy).map(copy).collect();
        let is_replaced = copies.len() == tensor.saves.len() && tensor.phase == Phase::Forward;
        if let Some(last) = tensor.saves.last().filter(|_| is_replaced) {
            (tensor.role, tensor.died) =
                (Role::Other, tensor.died.min(last.at.later_by(EVENTS_AFTER_LAST_USE)));
        }
        copies
    }

    /// A product saves its copy of a weight until its own backward pass. Autocast keeps it through the forward one.
    fn weight_casts<'a>(&self, step: &Step<'a>) -> Vec<Tensor<'a>> {
        let backward = step.backward.unwrap_or(Time::NEVER);
        let (mut first_use, mut last_use) = (FxHashMap::default(), FxHashMap::default());
        for tensor in step.tensors.iter().filter(|t| t.operator.is_product() && t.is_new()) {
            if tensor.phase == Phase::Forward {
                first_use.entry(tensor.module).or_insert(tensor.born.just_before());
            } else if tensor.phase == Phase::Backward {
                last_use.insert(tensor.module, tensor.born.just_after());
            }
        }
        let cast = |weight: &Tensor<'a>| {
            let (module, life) = match weight.saves.iter().find(|save| save.by.is_product()) {
                Some(save) => (save.module, save.at..last_use.get(&save.module).copied().unwrap_or(backward)),
                None => (weight.module, *first_use.get(&Some(weight.module?))?..backward),
            };
            let (role, label, phase) = (Role::Activation, Some(Label::WeightCast), Phase::Forward);
            Some(Tensor { module, role, label, phase, ..weight.cast(self.dtype).living(life) })
        };
        let is_matrix = |t: &&Tensor| t.role == Role::Parameter && t.dims.len() > 1 && is_float32(t);
        step.tensors.iter().filter(is_matrix).filter_map(cast).collect()
    }
}

/// `cross_entropy` takes its softmax in half precision and casts the result. A library's loss gives it float32.
fn is_narrow_loss(tensor: &Tensor) -> bool {
    tensor.operator.is_cross_entropy() && !tensor.route.passes(Purpose::Loss)
}

/// Which of the step's tensors autocast would make in half precision.
///
/// An operator's inputs are not recorded. An elementwise operator is taken to follow the latest tensor of its
/// size, and a sum also the sum before it, which is how a residual stream stays in float32.
fn narrowed(step: &Step) -> Vec<bool> {
    let (mut latest, mut latest_sum, mut previous) = (FxHashMap::default(), FxHashMap::default(), false);
    let mut by_call = FxHashMap::default();
    let narrow = |tensor: &Tensor| {
        if !is_float32(tensor) || !tensor.per_sample || tensor.phase == Phase::Outside {
            return false;
        }
        if tensor.phase == Phase::Backward {
            return by_call.get(&tensor.call).copied().unwrap_or(false);
        }
        let size = tensor.elements().unwrap_or(tensor.bytes / Dtype::FLOAT32.size());
        let follows = latest.get(&size).copied().unwrap_or(previous);
        let is_narrow = match tensor.operator.name {
            _ if tensor.operator.is_product() => true,
            _ if tensor.operator.is_precise() => false,
            "embedding" | "" => false,
            // Only a network of convolutions has no table of positions to add.
            "add" => follows && latest_sum.get(&size).copied().unwrap_or(tensor.dims.len() >= IMAGE_RANK),
            _ => follows,
        };
        if matches!(tensor.operator.name, "add" | "embedding") {
            latest_sum.insert(size, is_narrow);
        }
        latest.insert(size, is_narrow);
        by_call.insert(tensor.call, is_narrow);
        previous = is_narrow;
        is_narrow
    };
    step.tensors.iter().map(narrow).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Network, only, peak_with, tensor};

    #[test]
    fn the_results_of_products_are_halved_and_the_weights_are_not() {
        let (job, steps) = Network::default().build();
        assert_eq!(peak_with(&only::<MixedPrecision>(&job, &steps), &job, &steps), 12.0 + 40.0 / 2.0);
    }

    #[test]
    fn a_norm_stays_in_float32_and_the_product_after_it_saves_a_copy() {
        let (job, mut steps) = Network::default().build();
        let norm = tensor("layer_norm", &[8, 512, 512], 150, 300);
        let save =
            |by| Save { at: Time::at(151), by: crate::operators::Operator::named(by), ..Save::default() };
        steps[0].add([Tensor {
            role: Role::Activation,
            saves: [save("linear"), save("mul")].into(),
            ..norm
        }]);
        assert_eq!(peak_with(&only::<MixedPrecision>(&job, &steps), &job, &steps), 32.0 + 8.0 + 4.0);
    }

    #[test]
    fn an_old_card_gets_float16() {
        let (job, steps) = Network::default().build();
        assert_eq!(only::<MixedPrecision>(&Job { has_bfloat16: false, ..job }, &steps).dtype, Dtype::FLOAT16);
    }
}
