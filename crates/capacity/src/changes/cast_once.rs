//! Casting each weight once, where a loop casts it on every call and autograd saves each copy.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_report::Role;

use super::{Change, Effort, Replay, Results};
use crate::job::Job;
use crate::step::{Label, Phase, Step, Tensor};
use crate::time::Time;

/// One call may cast two weights of one shape, as a recurrent cell does, so a second copy proves nothing.
const MOST_INNOCENT_REPEATS: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct CastOnce {
    /// How many needless copies there are.
    pub repeats: usize,
}

impl Replay for CastOnce {
    fn find(_: &Job, steps: &[Step]) -> Vec<Self> {
        let most = steps.iter().map(|step| repeated_casts(step).len()).max();
        most.filter(|&repeats| repeats > 0).map(|repeats| CastOnce { repeats }).into_iter().collect()
    }

    fn name(&self) -> &'static str {
        "cast-once"
    }

    fn replay<'a>(&self, _: &Job<'a>, step: &mut Step<'a>) {
        let (repeats, mut indices) = (repeated_casts(step), 0..);
        let casts = repeats.iter().map(|&index| &step.tensors[index]);
        let types: FxHashMap<_, _> = casts.map(|cast| ((cast.call, cast.dims.clone()), cast.dtype)).collect();
        // The gradients are then summed in the cast's type, and are cast back only once.
        let is_cast_back = |t: &Tensor| {
            (t.phase, t.role) == (Phase::Backward, Role::Other)
                && types.get(&(t.call, t.dims.clone())).is_some_and(|&dtype| dtype != t.dtype)
        };
        step.tensors
            .retain(|t| indices.next().is_none_or(|index| !repeats.contains(&index)) && !is_cast_back(t));
    }

    fn results(&self) -> Results {
        Results::Kept
    }

    fn effort(&self) -> Effort {
        Effort::FLIP_A_SWITCH
    }

    fn mends_mistake(&self) -> bool {
        true
    }

    fn excludes(&self, other: &Change) -> bool {
        matches!(other, Change::HalfPrecision(_))
    }
}

/// The indices of the casts of a weight that were made while an earlier cast of it was still live.
fn repeated_casts(step: &Step) -> FxHashSet<usize> {
    let (mut live_until, mut repeats) = (FxHashMap::<_, Time>::default(), FxHashSet::default());
    for (index, cast) in
        step.tensors.iter().enumerate().filter(|(_, t)| t.is(Label::WeightCast) && t.is_forward())
    {
        let until = live_until.entry((cast.module, cast.call, cast.dims.clone())).or_insert(cast.born);
        if cast.born < *until {
            repeats.insert(index);
        }
        *until = cast.died.max(*until);
    }
    if repeats.len() > live_until.len() * MOST_INNOCENT_REPEATS { repeats } else { FxHashSet::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Network, WIDTH, only, peak_with, tensor};

    fn with_casts(lives: impl Iterator<Item = (i64, i64)>) -> (Job<'static>, Vec<Step<'static>>) {
        let (job, mut steps) = Network::default().build();
        let cast = |(born, died)| Tensor {
            label: Some(Label::WeightCast),
            ..tensor("to", &[WIDTH, WIDTH], born, died)
        };
        steps[0].add(lives.map(cast));
        (job, steps)
    }

    #[test]
    fn one_of_the_saved_copies_stays() {
        let (job, steps) = with_casts((150..160).map(|born| (born, 300)));
        let change = only::<CastOnce>(&job, &steps);
        assert_eq!((change.repeats, peak_with(&change, &job, &steps)), (9, 53.0));
    }

    #[test]
    fn copies_that_do_not_pile_up_are_no_mistake() {
        let (job, steps) = with_casts((150..160).map(|born| (born, born + 1)));
        assert_eq!(CastOnce::find(&job, &steps), []);
    }
}
