//! Whether an edited job keeps the results, from what python/vramscope_fit/audit.py saw in it and in the original.
//!
//! An edit that splits a batch keeps the results if all of these hold, and each is checked here:
//!
//! 1. The loaders give the same samples in the same order, and an epoch has as many optimizer steps.
//! 2. A step's losses count as many items, and the gradient gives each item the same weight.
//! 3. No operator mixes the samples. The two runs have batches of different sizes, so the shapes show which do.
//! 4. Buffers, such as batch norm's running statistics, are updated as often.
//! 5. A result whose parts are joined again has the shape that it had.
//! 6. Nothing of the loss is computed from a part's values outside PyTorch, where mixing would not be seen.
//! 7. A `collate_fn` that gets fewer samples treats each by itself.
//!
//! A job may change its loss as it goes, so one step of each of its stages is compared.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use vramscope_report::Mismatch;

/// While it is set, the job is audited.
pub(crate) const VARIABLE: &str = "VRAMSCOPE_FIT_AUDIT";
/// A weight is a product of a few rounded numbers.
const ROUNDINGS: f64 = 4.0;

#[derive(Clone, Debug, Default)]
pub struct Audit {
    loaders: Vec<Loader>,
    /// In order. The last may not have come to its optimizer step.
    stages: Vec<Stage>,
    /// The operators that mixed rows with no gradient, and their inputs' shapes.
    mixing: BTreeSet<(String, Shape)>,
    /// Each `collate_fn` and size of an epoch's first batch, and whether that function may mix the samples.
    collations: BTreeMap<(String, u64), bool>,
    /// Of those that an edit may use.
    pub missing_packages: Vec<String>,
}

/// The first optimizer step of a stage.
#[derive(Clone, Debug, Default)]
struct Stage {
    passes: Vec<Pass>,
    buffer_updates: i64,
    /// The shapes of a part and of the whole, for each tensor that was joined between a backward pass and the step.
    joined: BTreeSet<(Shape, Shape)>,
    has_stepped: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Fact {
    Loader(Loader),
    Pass(Pass),
    Mixing(String, Shape),
    Collation { function: String, samples: u64, may_mix: bool },
    Step { buffer_updates: i64, joined: BTreeSet<(Shape, Shape)> },
    Packages { missing: Vec<String> },
}

#[derive(Clone, Debug, Deserialize)]
struct Loader {
    batch: u64,
    samples: u64,
    drops_last: bool,
    /// The indices of its first samples.
    order: Vec<String>,
}

type Shape = Vec<u64>;

#[derive(Clone, Debug, Deserialize)]
struct Pass {
    terms: Vec<Term>,
    /// The name of each operator in the graph, with its result's shape and its inputs'.
    operators: Vec<(String, Shape, Vec<Shape>)>,
    /// The matrix products and convolutions in the graph.
    products: u64,
    /// The shapes of the tensors whose values the job's own code read before the graph was complete.
    read_on_host: Vec<Shape>,
}

/// A reduction of many numbers to one, which is a part of the loss.
#[derive(Clone, Debug, Deserialize)]
struct Term {
    is_mean: bool,
    items: Option<f64>,
    /// The label that it would leave out, and whether the batch had any such.
    ignored: Option<i64>,
    #[serde(default)]
    has_ignored: bool,
    /// The derivative of the whole loss by this term.
    gradient: Option<f64>,
    /// The relative error of the gradient's type.
    #[serde(default)]
    rounding: f64,
}

impl Loader {
    fn samples_given(&self) -> u64 {
        if self.drops_last { self.samples - self.samples % self.batch } else { self.samples }
    }
}

impl Term {
    /// The derivative of the whole loss by one item.
    fn weight(&self) -> Option<f64> {
        let items = self.items?;
        Some(self.gradient? / if self.is_mean { items } else { 1.0 })
    }
}

impl Audit {
    pub(crate) fn take(&mut self, json: &str) -> Option<()> {
        match serde_json::from_str(json).ok()? {
            Fact::Loader(loader) => self.loaders.push(loader),
            Fact::Mixing(name, shape) => _ = self.mixing.insert((name, shape)),
            Fact::Collation { function, samples, may_mix } => {
                *self.collations.entry((function, samples)).or_default() |= may_mix;
            }
            Fact::Pass(pass) => self.open_stage()?.passes.push(pass),
            Fact::Step { buffer_updates, joined } => {
                let stage = self.open_stage()?;
                (stage.buffer_updates, stage.joined, stage.has_stepped) = (buffer_updates, joined, true);
            }
            Fact::Packages { missing } => self.missing_packages = missing,
        }
        Some(())
    }

    fn open_stage(&mut self) -> Option<&mut Stage> {
        if self.stages.last().is_none_or(|stage| stage.has_stepped) {
            self.stages.push(Stage::default());
        }
        self.stages.last_mut()
    }

    /// The label that the loss leaves out of its mean, as for padding, and whether the first step had any such.
    pub fn ignored_label(&self) -> Option<(i64, bool)> {
        Some((self.terms().find_map(|term| term.ignored)?, self.terms().any(|term| term.has_ignored)))
    }

    pub fn has_short_batch(&self) -> bool {
        self.loaders.iter().any(|loader| !loader.samples_given().is_multiple_of(loader.batch))
    }

    /// Whether the loss is a sum over the samples, with nothing that divides it by their number.
    pub fn sums_losses(&self) -> bool {
        let is_plain_sum = |term: &Term| !term.is_mean && term.gradient.is_some_and(|it| it >= 1.0);
        self.terms().next().is_some() && self.terms().all(is_plain_sum)
    }

    /// Of the first step.
    fn terms(&self) -> impl Iterator<Item = &Term> {
        self.stages.iter().take(1).flat_map(Stage::terms)
    }

    fn passes_per_step(&self) -> u64 {
        self.stages.first().map_or(0, |stage| stage.passes.len() as u64)
    }

    /// `self` is the original.
    pub fn compare(&self, edited: &Audit) -> Result<(), Mismatch> {
        let stages = || self.stages.iter().zip(&edited.stages);
        if stages().any(|(old, new)| old.buffer_updates != new.buffer_updates) {
            return Err(Mismatch::RunningStatistics);
        }
        let has_fewer_rows = |(name, part): &(String, Shape)| {
            let is_whole = |(other, whole): &(String, Shape)| {
                other == name && whole.len() == part.len() && whole.first() > part.first()
            };
            self.mixing.difference(&edited.mixing).any(is_whole)
        };
        if edited.mixing.difference(&self.mixing).any(has_fewer_rows) {
            return Err(Mismatch::SamplesMeet);
        }
        self.compare_loaders(edited)?;
        if self.stages.is_empty() != edited.stages.is_empty() {
            return Err(Mismatch::Steps);
        }
        stages().try_for_each(|(old, new)| old.compare(new))?;
        let is_split = self.passes_per_step() != edited.passes_per_step();
        if is_split && self.stages.len() != edited.stages.len() {
            return Err(Mismatch::LossUnknown);
        }
        self.compare_collations(edited)
    }

    fn compare_collations(&self, edited: &Audit) -> Result<(), Mismatch> {
        let is_part = |(function, part): &(String, u64)| {
            (self.collations.iter())
                .any(|((other, whole), &may_mix)| may_mix && other == function && whole > part)
        };
        let mut new = edited.collations.keys().filter(|&batch| !self.collations.contains_key(batch));
        if new.any(is_part) { Err(Mismatch::Collation) } else { Ok(()) }
    }

    fn compare_loaders(&self, edited: &Audit) -> Result<(), Mismatch> {
        if self.loaders.len() != edited.loaders.len() {
            return Err(Mismatch::Samples);
        }
        for (old, new) in self.loaders.iter().zip(&edited.loaders).filter(|(old, new)| old.batch != new.batch)
        {
            if old.samples_given() != new.samples_given() {
                return Err(Mismatch::Samples);
            }
            // With the same passes in a step, this loader is not the one that is trained on.
            if self.passes_per_step() == edited.passes_per_step() {
                continue;
            }
            let step = old.batch * self.passes_per_step();
            if old.order.iter().zip(&new.order).any(|(old, new)| old != new) {
                return Err(Mismatch::Samples);
            }
            if step.min(old.samples) > new.batch * edited.passes_per_step() {
                return Err(Mismatch::Steps);
            }
            if !old.samples_given().is_multiple_of(step) && self.terms().any(|term| term.is_mean) {
                return Err(Mismatch::LastBatch);
            }
        }
        Ok(())
    }
}

impl Stage {
    fn terms(&self) -> impl Iterator<Item = &Term> {
        self.passes.iter().flat_map(|pass| &pass.terms)
    }

    fn compare(&self, edited: &Stage) -> Result<(), Mismatch> {
        if self.passes.len() == edited.passes.len() {
            return self.compare_items(edited);
        }
        if self.passes.is_empty() || edited.passes.is_empty() {
            return Err(Mismatch::Steps);
        }
        self.compare_operators(edited)?;
        self.compare_weights(edited)?;
        let is_whole = |shape: &Shape| self.passes.iter().any(|pass| pass.read_on_host.contains(shape));
        let mut read = edited.passes.iter().flat_map(|pass| &pass.read_on_host);
        if read.all(is_whole) { Ok(()) } else { Err(Mismatch::LossUnknown) }
    }

    /// A loss that is computed in another way has other terms, and then only the loaders can be compared.
    fn compare_items(&self, edited: &Stage) -> Result<(), Mismatch> {
        let items = |stage: &Stage| stage.terms().map(|term| term.items).collect::<Option<Vec<f64>>>();
        match items(self).zip(items(edited)) {
            Some((old, new)) if old.len() == new.len() && old != new => Err(Mismatch::Samples),
            _ => Ok(()),
        }
    }

    fn compare_weights(&self, edited: &Stage) -> Result<(), Mismatch> {
        let count = self.passes[0].terms.len();
        if count == 0 || self.passes.iter().chain(&edited.passes).any(|pass| pass.terms.len() != count) {
            return Err(Mismatch::LossUnknown);
        }
        for index in 0..count {
            let column = |stage: &Stage| -> Option<Vec<(f64, f64)>> {
                let terms = stage.passes.iter().map(|pass| &pass.terms[index]);
                // A part with nothing but padding adds nothing to the gradient.
                let counting = terms.filter(|term| term.items != Some(0.0));
                counting.map(|term| term.weight().zip(term.items)).collect()
            };
            let (old, new) = column(self).zip(column(edited)).ok_or(Mismatch::LossUnknown)?;
            let rounding = edited.passes[0].terms[index].rounding * ROUNDINGS;
            let is_close = |a: f64, b: f64| (a - b).abs() <= rounding * a.abs();
            let total = |terms: &[(f64, f64)]| terms.iter().map(|(weight, items)| weight * items).sum();
            let items = |terms: &[(f64, f64)]| terms.iter().map(|(_, items)| items).sum();
            let is_divided = is_close(items(&old), items(&new))
                && new.iter().all(|new| old.iter().any(|old| is_close(old.0, new.0)));
            // A penalty on the weights is the same in every part.
            let is_repeated = new.iter().all(|new| old.iter().all(|old| old.1 == new.1));
            if !is_close(total(&old), total(&new)) || !(is_divided || is_repeated) {
                return Err(Mismatch::LossWeights);
            }
        }
        Ok(())
    }

    /// An operator mixes the samples if its result keeps its shape while its inputs shrink with the batch, or if
    /// two of its result's dimensions shrink.
    fn compare_operators(&self, edited: &Stage) -> Result<(), Mismatch> {
        let parts = edited.passes.len().div_ceil(self.passes.len()) as u64;
        // A loop in the model ran fewer times, so what was cut is a sequence.
        if edited.passes[0].products < self.passes[0].products {
            return Err(Mismatch::SamplesMeet);
        }
        let (old, new) = (self.passes[0].inputs(), edited.passes[0].inputs());
        let has = |pass: &Pass, shape: &Shape| pass.operators.iter().any(|(_, result, _)| result == shape);
        // The samples of such a result do not lie along its first dimension.
        let is_misshapen = |(part, whole): &(Shape, Shape)| {
            let is_originals = self.joined.iter().any(|(_, known)| known == whole);
            has(&edited.passes[0], part) && !has(&self.passes[0], whole) && !is_originals
        };
        if edited.joined.iter().any(is_misshapen) {
            return Err(Mismatch::SamplesMeet);
        }
        for (&(name, result), inputs) in &new {
            let mixes = match old.get(&(name, result)) {
                Some(before) => (inputs.difference(before))
                    .any(|part| before.difference(inputs).any(|whole| is_within(part, whole))),
                None => {
                    let alike = old.keys().filter(|&&(it, whole)| it == name && whole.len() == result.len());
                    alike.filter_map(|(_, whole)| dimensions_divided(whole, result, parts)).min() > Some(1)
                }
            };
            if mixes {
                return Err(Mismatch::SamplesMeet);
            }
        }
        Ok(())
    }
}

impl Pass {
    /// The inputs of each operator and shape of result.
    fn inputs(&self) -> BTreeMap<(&str, &Shape), BTreeSet<&[Shape]>> {
        let mut inputs = BTreeMap::<_, BTreeSet<_>>::new();
        for (name, result, shapes) in &self.operators {
            inputs.entry((name.as_str(), result)).or_default().insert(shapes.as_slice());
        }
        inputs
    }
}

/// Two layers' results can have the same shape by chance, as where a batch is folded into the channels. The one with
/// the smaller batch then has more of something else.
fn is_within(parts: &[Shape], wholes: &[Shape]) -> bool {
    let is_larger = |(part, whole): (&Shape, &Shape)| {
        part.len() == whole.len() && part.iter().zip(whole).any(|(part, whole)| part > whole)
    };
    !parts.iter().zip(wholes).any(is_larger)
}

/// How many dimensions are a share of the whole's, where all the others are the same.
fn dimensions_divided(whole: &Shape, part: &Shape, parts: u64) -> Option<usize> {
    let changed: Vec<_> = whole.iter().zip(part).filter(|(whole, part)| whole != part).collect();
    changed.iter().all(|&(whole, &part)| whole.div_ceil(parts) == part).then_some(changed.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One pass for each pair of items and gradient. `operators` gets the rows of a pass.
    fn audit(
        passes: &[(u64, f64)],
        rows: u64,
        operators: impl Fn(u64) -> Vec<(&'static str, Shape, Vec<Shape>)>,
    ) -> Audit {
        let pass = |&(items, gradient): &(u64, f64)| Pass {
            terms: vec![Term {
                is_mean: true,
                items: Some(items as f64),
                ignored: None,
                has_ignored: false,
                gradient: Some(gradient),
                rounding: 1e-7,
            }],
            products: 0,
            read_on_host: Vec::new(),
            operators: operators(rows)
                .into_iter()
                .map(|(name, result, inputs)| (name.into(), result, inputs))
                .collect(),
        };
        let stage = Stage { passes: passes.iter().map(pass).collect(), ..Stage::default() };
        Audit { stages: vec![stage], ..Audit::default() }
    }

    #[test]
    fn each_part_must_weigh_as_much_as_its_items() {
        let split =
            |passes: &[(u64, f64)]| audit(&[(8, 1.0)], 8, |_| vec![]).compare(&audit(passes, 4, |_| vec![]));
        assert_eq!(split(&[(4, 0.5), (4, 0.5)]), Ok(()));
        assert_eq!(split(&[(6, 0.75), (2, 0.25)]), Ok(()));
        for wrong in [[(4, 1.0), (4, 1.0)], [(6, 0.5), (2, 0.5)], [(2, 0.5), (2, 0.5)]] {
            assert_eq!(split(&wrong), Err(Mismatch::LossWeights));
        }
    }

    #[test]
    fn shapes_show_which_operators_mix_the_samples() {
        let split = |operator: fn(u64) -> (&'static str, Shape, Vec<Shape>)| {
            let operators = |rows| vec![operator(rows)];
            audit(&[(8, 1.0)], 8, operators).compare(&audit(&[(4, 0.5), (4, 0.5)], 4, operators))
        };
        // A width that equals the batch is no sign of anything.
        assert_eq!(split(|rows| ("Mm", vec![rows, 8], vec![vec![rows, 8], vec![8, 8]])), Ok(()));
        assert_eq!(split(|rows| ("Mm", vec![rows, rows], vec![vec![rows, 8]])), Err(Mismatch::SamplesMeet));
        assert_eq!(split(|rows| ("Mean", vec![8], vec![vec![rows, 8]])), Err(Mismatch::SamplesMeet));
        let folded =
            |rows| [16, 32].map(|channels| ("Repeat", vec![rows * channels], vec![vec![channels]])).into();
        assert_eq!(audit(&[(8, 1.0)], 8, folded).compare(&audit(&[(4, 0.5), (4, 0.5)], 4, folded)), Ok(()));
    }

    #[test]
    fn a_result_must_be_joined_along_its_samples() {
        let split = |shape: fn(u64) -> Shape, whole: Shape| {
            let operators = |rows| vec![("Stack", shape(rows), vec![])];
            let mut edited = audit(&[(4, 0.5), (4, 0.5)], 4, operators);
            edited.stages[0].joined.insert((shape(4), whole));
            audit(&[(8, 1.0)], 8, operators).compare(&edited)
        };
        assert_eq!(split(|rows| vec![rows, 3], vec![8, 3]), Ok(()));
        assert_eq!(split(|rows| vec![3, rows], vec![6, 4]), Err(Mismatch::SamplesMeet));
    }

    #[test]
    fn a_loss_must_not_use_what_the_host_read_of_a_part() {
        let reading = |mut audit: Audit, rows| {
            audit.stages[0].passes[0].read_on_host.push(vec![rows]);
            audit
        };
        let original = reading(audit(&[(8, 1.0)], 8, |_| vec![]), 8);
        let split = |rows| original.compare(&reading(audit(&[(4, 0.5), (4, 0.5)], 4, |_| vec![]), rows));
        assert_eq!([split(8), split(4)], [Ok(()), Err(Mismatch::LossUnknown)]);
    }

    #[test]
    fn a_collate_function_that_may_mix_must_get_whole_batches() {
        let collating = |samples, may_mix| Audit {
            collations: [(("mix_up".into(), samples), may_mix), (("pad".into(), 16), false)].into(),
            ..Audit::default()
        };
        assert_eq!(collating(8, true).compare(&collating(1, false)), Err(Mismatch::Collation));
        assert_eq!(collating(8, true).compare(&collating(8, true)), Ok(()));
        assert_eq!(collating(8, false).compare(&collating(4, false)), Ok(()));
    }

    #[test]
    fn every_stage_is_compared() {
        let with_later = |mut first: Audit, later: &[(u64, f64)]| {
            first.stages.extend(audit(later, 4, |_| vec![]).stages);
            first
        };
        let original = with_later(audit(&[(8, 1.0)], 8, |_| vec![]), &[(8, 1.0)]);
        let first = || audit(&[(4, 0.5), (4, 0.5)], 4, |_| vec![]);
        assert_eq!(original.compare(&with_later(first(), &[(4, 0.5), (4, 0.5)])), Ok(()));
        assert_eq!(original.compare(&with_later(first(), &[(4, 1.0), (4, 1.0)])), Err(Mismatch::LossWeights));
        assert_eq!(original.compare(&first()), Err(Mismatch::LossUnknown));
    }

    #[test]
    fn a_loader_must_give_the_same_samples_for_each_step() {
        let split = |samples, drops_last| {
            let with = |batch, audit| Audit {
                loaders: vec![Loader { batch, samples, drops_last, order: vec![] }],
                ..audit
            };
            with(8, audit(&[(8, 1.0)], 8, |_| vec![]))
                .compare(&with(4, audit(&[(4, 0.5), (4, 0.5)], 4, |_| vec![])))
        };
        assert_eq!([split(16, false), split(18, true)], [Ok(()), Ok(())]);
        assert_eq!([split(20, true), split(18, false)], [Err(Mismatch::Samples), Err(Mismatch::LastBatch)]);
    }
}
