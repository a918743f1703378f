//! Keeping the weights, and so everything that is computed from them, in half precision.

use rustc_hash::FxHashSet;
use vramscope_libraries::{Library, Purpose};
use vramscope_report::{Location, Percent, Role};
use vramscope_wire::operation::Dtype;

use super::{Difference, Effort, Replay, Results};
use crate::job::Job;
use crate::precision::{self, is_float32};
use crate::route::Route;
use crate::step::{Label, Phase, Save, Step, Tensor};

/// Upcasting less of the weights than this is usual, as for norms and adapters.
const LEAST_UPCAST: Percent = Percent(25.0);

#[derive(Clone, Debug, PartialEq)]
pub struct HalfPrecision {
    pub trainer: Option<&'static Library>,
    /// The library that the model comes from.
    pub library: Option<&'static Library>,
    pub dtype: Dtype,
    pub upcast: Option<Upcast>,
}

/// The weights were in half precision, and the job turned them into float32.
#[derive(Clone, Debug, PartialEq)]
pub struct Upcast {
    pub bytes: u64,
    pub line: Location,
    /// The library's function that prepares a quantised model, if that did it.
    pub function: Option<String>,
}

impl Replay for HalfPrecision {
    fn find(job: &Job, steps: &[Step]) -> Vec<Self> {
        let upcast = steps.iter().find_map(|step| upcast(job, step));
        // Training wholly in float16 overflows.
        let applies =
            upcast.is_some() || (precision::has_float32_weights(steps) && (job.has_bfloat16 || !job.trains));
        let dtype = if job.has_bfloat16 { Dtype::BFLOAT16 } else { Dtype::FLOAT16 };
        let library = job.model.library();
        applies
            .then_some(HalfPrecision { trainer: job.trainer, library, dtype, upcast })
            .into_iter()
            .collect()
    }

    fn name(&self) -> &'static str {
        "half-precision"
    }

    fn replay<'a>(&self, job: &Job<'a>, step: &mut Step<'a>) {
        step.tensors.retain(|tensor| !tensor.is(Label::WeightCast) || !tensor.operator.is_autocast);
        let is_upcast = |t: &Tensor| {
            t.phase == Phase::Forward
                && t.operator.is_cast
                && !t.operator.is_autocast
                && t.per_sample
                && t.operator.name != "softmax"
        };
        // transformers computes its losses, and the squares in its norms, in float32 whatever the weights are.
        let upcasts_logits = (step.tensors.iter()).any(|t| {
            t.is(Label::Logits) && (t.route.passes(Purpose::Loss) || (is_upcast(t) && is_float32(t)))
        });
        let is_for_norm =
            |save: &Save| save.by.name == "pow" && Route::of(job.code, save.stack).passes(Purpose::Model);
        for tensor in step.tensors.iter_mut().filter(|tensor| is_float32(tensor)) {
            let stays = is_upcast(tensor)
                || (upcasts_logits && tensor.is(Label::Logits) && !tensor.operator.is_product())
                || tensor.saves.iter().any(is_for_norm);
            // A buffer that the user's own code makes, and that is no batch, keeps its type whatever the model's is.
            let is_unrelated =
                (tensor.phase, tensor.role) == (Phase::Outside, Role::Other) && !tensor.per_sample;
            if !stays && (!is_unrelated || tensor.label.is_some()) {
                *tensor = tensor.cast(self.dtype);
            }
        }
    }

    fn results(&self) -> Results {
        Results::Changed(Difference::Precision)
    }

    fn effort(&self) -> Effort {
        Effort::RISKY
    }

    fn mends_mistake(&self) -> bool {
        self.upcast.is_some()
    }
}

/// An upcast weight is a cast that takes the place of a narrower tensor of its shape.
fn upcast(job: &Job, step: &Step) -> Option<Upcast> {
    let is_dropped =
        |t: &&Tensor| !t.outlives_step() && t.dtype.is_some_and(Dtype::is_half) && t.phase == Phase::Outside;
    let replaced: FxHashSet<_> = step.tensors.iter().filter(is_dropped).map(|tensor| &tensor.dims).collect();
    let is_upcast = |t: &Tensor| {
        t.is_weight() && t.operator.is_cast && t.dtype == Some(Dtype::FLOAT32) && replaced.contains(&t.dims)
    };
    let (bytes, stack) = (step.bytes(is_upcast), step.tensors.iter().find(|t| is_upcast(t))?.stack);
    let preparation = job.code.places(stack).find(|place| place.class.is_for(Purpose::QuantisedPreparation));
    let line = job.code.location(job.code.blame(stack)?);
    (bytes > LEAST_UPCAST.of(step.bytes(Tensor::is_weight))).then(|| Upcast {
        bytes,
        line,
        function: preparation.map(|place| place.function.into()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Network, only, peak_with};

    #[test]
    fn everything_is_halved() {
        let (job, steps) = Network::default().build();
        let change = only::<HalfPrecision>(&job, &steps);
        assert_eq!(peak_with(&change, &job, &steps), 26.0);
        assert!(change.results().are_changed() && !change.mends_mistake());
    }

    #[test]
    fn float16_is_offered_only_for_inference() {
        let (job, steps) = Network::default().build();
        let job = Job { has_bfloat16: false, ..job };
        assert_eq!(HalfPrecision::find(&job, &steps), []);
        assert_eq!(only::<HalfPrecision>(&Job { trains: false, ..job }, &steps).dtype, Dtype::FLOAT16);
    }
}
