//! Autocast, and weights in half precision.
//!
//! Autocast does not simply halve the activations. Products give half-precision results, but norms, softmax
//! and losses stay in float32, and each crossing between the two makes a copy that may be saved as well.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_report::Role;
use vramscope_wire::operation::Dtype;

use crate::job::Job;
use crate::step::{Label, NEVER, Phase, Save, Step, Tensor, Time};

const HALF: Dtype = Dtype::BFLOAT16;

/// The type of most of the weights' bytes.
pub fn weights_dtype(steps: &[Step]) -> Option<Dtype> {
    let mut bytes = BTreeMap::<Dtype, u64>::new();
    for weight in
        steps.iter().flat_map(|step| &step.tensors).filter(|t| t.role == Role::Parameter && t.died == NEVER)
    {
        if let Some(dtype) = weight.dtype {
            *bytes.entry(dtype).or_default() += weight.bytes;
        }
    }
    bytes.into_iter().max_by_key(|&(_, bytes)| bytes).map(|(dtype, _)| dtype)
}

pub fn is_float32(steps: &[Step]) -> bool {
    weights_dtype(steps) == Some(Dtype::FLOAT32)
}

pub fn is_mixed(steps: &[Step]) -> bool {
    let is_half_product =
        |t: &Tensor| t.is_forward() && t.operator.is_product() && t.dtype.is_some_and(Dtype::is_half);
    steps.iter().any(|step| step.tensors.iter().any(|t| t.operator.is_autocast || is_half_product(t)))
}

fn is_wide(tensor: &Tensor) -> bool {
    tensor.dtype.map_or(tensor.role != Role::Workspace, |dtype| dtype == Dtype::FLOAT32)
}

/// Which of the step's tensors autocast would make in half precision.
///
/// An operator's inputs are not recorded. An elementwise one is taken to follow the latest tensor of its
/// size, and a sum also the sum before it, which is how a residual stream stays in float32.
fn narrowed(step: &Step) -> Vec<bool> {
    let (mut latest, mut latest_sum, mut previous) = (FxHashMap::default(), FxHashMap::default(), false);
    let mut by_call = FxHashMap::default();
    let narrow = |tensor: &Tensor| {
        if !is_wide(tensor) || !tensor.per_sample || tensor.phase == Phase::Outside {
            return false;
        }
        if tensor.phase == Phase::Backward {
            return by_call.get(&tensor.call).copied().unwrap_or(false);
        }
        let size = tensor.elements().unwrap_or(tensor.bytes / 4);
        let follows = latest.get(&size).copied().unwrap_or(previous);
        let is_narrow = match tensor.operator.name {
            _ if tensor.operator.is_product() => true,
            _ if tensor.operator.is_precise() => false,
            "embedding" | "" => false,
            // Only a network of convolutions has no table of positions to add.
            "add" => follows && latest_sum.get(&size).copied().unwrap_or(tensor.dims.len() > 3),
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

pub fn autocast<'a>(job: &Job<'a>, step: &mut Step<'a>) {
    let backward = step.backward.unwrap_or(NEVER);
    let mut copies = weight_casts(step, backward);
    let (narrowed, mut latest) = (narrowed(step), FxHashMap::default());
    for (tensor, is_narrow) in step.tensors.iter_mut().zip(narrowed) {
        let follows_narrow = latest.insert(tensor.elements(), is_narrow) == Some(true);
        if !is_wide(tensor) || !tensor.per_sample {
            continue;
        }
        if is_narrow {
            *tensor = tensor.cast(HALF);
        } else if follows_narrow
            && tensor.phase == Phase::Forward
            && (tensor.operator.is_softmax || tensor.operator.is_log_softmax)
        {
            // `cross_entropy` takes its softmax in half precision and casts that, unless it is given float32.
            let casts_after =
                tensor.operator.name == "cross_entropy_loss" && !job.route(tensor.stack).transformers_loss;
            copies.push(if casts_after {
                tensor.cast(HALF)
            } else {
                tensor.living(tensor.born - 0.25..tensor.born + 0.25)
            });
        }
        // An operator of the other precision saves a copy in place of the tensor itself.
        let wants_copy = |save: &&Save| {
            !save.is_own && if is_narrow { save.by.is_precise() } else { save.by.is_product() }
        };
        let other = tensor.cast(if is_narrow { Dtype::FLOAT32 } else { HALF });
        let copy = |save: &Save| Tensor {
            module: save.module,
            stack: save.stack,
            phase: Phase::Forward,
            role: Role::Activation,
            ..other.living(save.at..tensor.died)
        };
        let before = copies.len();
        copies.extend(tensor.saves.iter().filter(wants_copy).map(copy));
        let is_replaced = copies.len() > before && copies.len() - before == tensor.saves.len();
        if let Some(last) = tensor.saves.last().filter(|_| is_replaced && tensor.phase == Phase::Forward) {
            (tensor.role, tensor.died) = (Role::Other, tensor.died.min(last.at + 2.0));
        }
    }
    // The gradient of that softmax is narrow, and comes after both of the wide tensors have gone.
    let is_loss_gradient = |t: &&mut Tensor| {
        t.phase == Phase::Backward
            && t.label == Some(Label::Logits)
            && t.operator.name == "cross_entropy_loss"
            && t.operator.is_log_softmax
            && !job.route(t.stack).transformers_loss
    };
    step.tensors.iter_mut().filter(is_loss_gradient).for_each(|gradient| gradient.bytes = 0);
    step.add(copies);
}

/// A product saves its copy of a weight until its own backward pass. Autocast keeps it through the forward one.
fn weight_casts<'a>(step: &Step<'a>, backward: Time) -> Vec<Tensor<'a>> {
    let (mut first_use, mut last_use) = (FxHashMap::default(), FxHashMap::default());
    for tensor in step.tensors.iter().filter(|t| t.operator.is_product() && t.born >= 0.0) {
        match tensor.phase {
            Phase::Forward => _ = first_use.entry(tensor.module).or_insert(tensor.born - 0.5),
            Phase::Backward => _ = last_use.insert(tensor.module, tensor.born + 0.5),
            _ => (),
        }
    }
    let cast = |weight: &Tensor<'a>| {
        let life = match weight.saves.iter().find(|save| save.by.is_product()) {
            Some(save) => (save.module, save.at, last_use.get(&save.module).copied().unwrap_or(backward)),
            None => (weight.module, *first_use.get(&Some(weight.module?))?, backward),
        };
        let (module, role, label) = (life.0, Role::Activation, Some(Label::WeightCast));
        Some(Tensor {
            module,
            role,
            label,
            phase: Phase::Forward,
            ..weight.cast(HALF).living(life.1..life.2)
        })
    };
    step.tensors
        .iter()
        .filter(|t| t.role == Role::Parameter && t.dims.len() > 1 && is_wide(t))
        .filter_map(cast)
        .collect()
}

pub fn halve(job: &Job, step: &mut Step) {
    step.tensors.retain(|tensor| tensor.label != Some(Label::WeightCast) || !tensor.operator.is_autocast);
    let is_upcast = |t: &Tensor| {
        t.phase == Phase::Forward
            && t.operator.is_cast
            && !t.operator.is_autocast
            && t.per_sample
            && t.operator.name != "softmax"
    };
    let upcasts_logits = step.tensors.iter().any(|t| {
        t.label == Some(Label::Logits)
            && (job.route(t.stack).transformers_loss || (is_upcast(t) && is_wide(t)))
    });
    for tensor in step.tensors.iter_mut().filter(|tensor| is_wide(tensor)) {
        // transformers computes its losses, and the squares in its norms, in float32 whatever the weights are.
        let stays = is_upcast(tensor)
            || (upcasts_logits && tensor.label == Some(Label::Logits) && !tensor.operator.is_product())
            || tensor.saves.iter().any(|save| save.by.name == "pow" && job.route(save.stack).transformers);
        // A buffer that the user's own code makes, and that is no batch, keeps its type whatever the model's is.
        let is_unrelated = (tensor.phase, tensor.role) == (Phase::Outside, Role::Other) && !tensor.per_sample;
        if !stays && (!is_unrelated || tensor.label.is_some()) {
            *tensor = tensor.cast(HALF);
        }
    }
}

/// The indices of the casts of a weight that were made while an earlier one of it was still live.
pub fn repeated_casts(step: &Step) -> FxHashSet<usize> {
    let mut until = FxHashMap::<_, Time>::default();
    let casts =
        step.tensors.iter().enumerate().filter(|(_, t)| t.label == Some(Label::WeightCast) && t.is_forward());
    let repeats = casts.filter(|(_, cast)| {
        let until = until.entry((cast.module, cast.call, cast.dims.clone())).or_insert(cast.born);
        cast.born < std::mem::replace(until, until.max(cast.died))
    });
    // One call may cast two weights of one shape, as a recurrent cell does, so a second proves nothing.
    let repeats: FxHashSet<usize> = repeats.map(|(index, _)| index).collect();
    if repeats.len() > until.len() * 2 { repeats } else { FxHashSet::default() }
}

pub fn cast_once(step: &mut Step) {
    let (repeats, mut indices) = (repeated_casts(step), 0..);
    let casts = repeats.iter().map(|&index| &step.tensors[index]);
    let types: FxHashMap<_, _> = casts.map(|cast| ((cast.call, cast.dims.clone()), cast.dtype)).collect();
    // The gradients are then summed in the cast's type, and are cast back only once.
    let is_cast_back = |t: &Tensor| {
        (t.phase, t.role) == (Phase::Backward, Role::Other)
            && types.get(&(t.call, t.dims.clone())).is_some_and(|&dtype| dtype != t.dtype)
    };
    step.tensors.retain(|t| indices.next().is_none_or(|index| !repeats.contains(&index)) && !is_cast_back(t));
}
