//! Loading a model's linear layers in 8 or 4 bits, with bitsandbytes.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_libraries::{Library, Setting};
use vramscope_report::Role;

use super::{Difference, Effort, Replay, Results};
use crate::job::Job;
use crate::model::ModuleId;
use crate::step::{Label, Phase, Step, Tensor, tensors};
use crate::weights;
use crate::work;

/// So many 4-bit weights share one float32 scale.
const WEIGHTS_PER_SCALE: u64 = 64;
/// The operators that a layer launches beside its product, to convert its input or its weight.
const LAUNCHES_IN_4_BITS: f64 = 3.0;
const LAUNCHES_IN_8_BITS: f64 = 12.0;

#[derive(Clone, Debug, PartialEq)]
pub struct QuantisedWeights {
    pub root: ModuleId,
    pub bits: u8,
    pub library: &'static Library,
    /// The model's variable, or else its class.
    pub name: String,
}

impl Replay for QuantisedWeights {
    fn find(job: &Job, steps: &[Step]) -> Vec<Self> {
        let degrees = |root| {
            let library = quantiser(job, steps, root)?;
            Some([8, 4].map(|bits| QuantisedWeights { root, bits, library, name: job.model.variable(root) }))
        };
        weights::large_for_inference(job, steps).into_iter().filter_map(degrees).flatten().collect()
    }

    fn name(&self) -> &'static str {
        if self.bits == 8 { "8-bit-weights" } else { "4-bit-weights" }
    }

    fn replay<'a>(&self, job: &Job<'a>, step: &mut Step<'a>) {
        quantise(job, step, self.root, self.bits);
    }

    fn may_be_slower_than_replayed(&self) -> bool {
        true
    }

    fn results(&self) -> Results {
        Results::Changed(Difference::Precision)
    }

    /// Fewer bits are tried only if more do not fit, though 4 are faster than 8.
    fn effort(&self) -> Effort {
        Effort(Effort::RISKY.0 + if self.bits == 8 { 1 } else { 2 })
    }

    fn subject(&self) -> usize {
        self.root
    }
}

/// The library that can quantise this model as it loads it, if the model has layers that are not quantised yet.
pub(super) fn quantiser(job: &Job, steps: &[Step], root: ModuleId) -> Option<&'static Library> {
    let layers = layers(job, root);
    let layer = tensors(steps).filter(|tensor| is_matrix(tensor, &layers)).max_by_key(|it| it.bytes)?;
    let mut libraries = job.model.lineage(layer.module?).filter_map(|id| job.model.modules[id].library());
    libraries.find(|library| library.setting(Setting::Quantise).is_some()).filter(|_| layer.is_float())
}

/// The linear layers but for the output layer, and for adapters beside frozen weights.
fn layers(job: &Job, root: ModuleId) -> FxHashSet<ModuleId> {
    let (heads, has_adapters) = (job.model.heads(), job.trains && job.is_mostly_frozen());
    let is_quantised = |&id: &ModuleId| {
        let module = &job.model.modules[id];
        job.model.root(id) == root
            && module.is_linear()
            && heads.iter().all(|&(head, _)| head != id)
            && !(has_adapters && module.weights().any(|weight| weight.is_trained))
    };
    (0..job.model.modules.len()).filter(is_quantised).collect()
}

fn is_matrix(tensor: &Tensor, layers: &FxHashSet<ModuleId>) -> bool {
    tensor.role == Role::Parameter
        && tensor.dims.len() != 1
        && tensor.module.is_some_and(|id| layers.contains(&id))
}

pub(super) fn quantise(job: &Job, step: &mut Step, root: ModuleId, bits: u8) {
    let layers = layers(job, root);
    let is_inside = |tensor: &Tensor| tensor.module.is_some_and(|id| layers.contains(&id));
    step.tensors.retain(|tensor| !(tensor.is(Label::WeightCast) && is_inside(tensor)));
    let mut counts = FxHashMap::default();
    for weight in step.tensors.iter_mut().filter(|tensor| is_matrix(tensor, &layers) && tensor.is_float()) {
        let matrix = weight.module.and_then(|id| job.model.modules[id].matrix());
        let count: u64 = matrix.unwrap_or_default().iter().product();
        let bytes = if bits == 8 { count } else { count / 2 + count / WEIGHTS_PER_SCALE * 4 };
        weight.bytes = weight.bytes.min(bytes);
        counts.insert(weight.module, count);
    }
    // In 4 bits a product expands its weight again. In 8 it sums in 32-bit integers, and converts the result.
    let temporary = |result: &Tensor<'_>| {
        let size = result.dtype?.size();
        let count = counts.get(&result.module)?;
        Some(if bits == 8 { result.bytes / size * 4 } else { count * size })
    };
    let products =
        step.tensors.iter().filter(|t| work::is_product(t) && (t.per_sample || t.phase != Phase::Backward));
    let temporaries: Vec<Tensor> = products
        .filter_map(|result| {
            let life = result.born.just_before()..result.born.just_after();
            let mut tensor =
                Tensor { bytes: temporary(result)?, per_sample: bits == 8, ..result.living(life) };
            tensor.work.launches = if bits == 8 { LAUNCHES_IN_8_BITS } else { LAUNCHES_IN_4_BITS };
            (tensor.role, tensor.saves) = Default::default();
            Some(tensor)
        })
        .collect();
    step.add(temporaries);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Language, Pipeline, UNIT};

    #[test]
    fn the_blocks_shrink_and_the_table_and_the_output_layer_do_not() {
        let (job, steps) = Language { tokens: 0 }.build();
        let weights = |change: &QuantisedWeights| {
            let mut step = steps[0].clone();
            change.replay(&job, &mut step);
            step.bytes(Tensor::is_weight) as f64 / UNIT as f64
        };
        let found: Vec<f64> = QuantisedWeights::find(&job, &steps).iter().map(weights).collect();
        assert_eq!(found, [16.0 + 1.0, 16.0 + 0.5625]);
    }

    #[test]
    fn it_takes_a_library_that_loads_the_model() {
        let (job, steps) = Pipeline::default().build();
        assert_eq!(QuantisedWeights::find(&job, &steps), []);
    }
}
