//! A step's peak, by module, operator, role and shape.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use vramscope_ledger::{Place, Stack};
use vramscope_libraries::{Origin, Purpose};
use vramscope_report::{Part, Role};
use vramscope_wire::operation::Shape;

use crate::job::Job;
use crate::step::{Label, Phase, Step, Tensor};

pub const LOGITS: &str = "logits";
pub const ATTENTION: &str = "attention matrices";
/// The rest are summed by role.
const PARTS_KEPT: usize = 200;

/// Largest first. What the step's tensors leave of `total` is in blocks too small to have been described.
pub fn of(job: &Job, step: &Step, total: u64) -> Vec<Part> {
    let (mut names, mut lines) = (FxHashMap::default(), FxHashMap::default());
    let mut merged = BTreeMap::<_, (u64, u64)>::new();
    for tensor in step.live_at(step.peak().at) {
        let module =
            tensor.module.map(|id| names.entry(id).or_insert_with(|| job.model.folded_name(id)).clone());
        let places = *lines.entry(tensor.stack).or_insert_with(|| places(job, tensor.stack));
        let shape = tensor
            .dtype
            .filter(|_| !tensor.dims.is_empty())
            .map(|dtype| Shape { dtype, dims: tensor.dims.to_vec() });
        let (count, bytes) = merged
            .entry((module, operation(job, tensor), tensor.role, name(tensor), shape, places))
            .or_default();
        (*count, *bytes) = (*count + 1, *bytes + tensor.bytes);
    }
    let mut merged: Vec<_> = merged.into_iter().collect();
    merged.sort_by_key(|(_, (_, bytes))| Reverse(*bytes));
    let mut rest = BTreeMap::<Role, Part>::new();
    for ((_, _, role, ..), (count, bytes)) in merged.split_off(merged.len().min(PARTS_KEPT)) {
        let part = rest.entry(role).or_insert(Part { role, ..Part::default() });
        (part.count, part.bytes) = (part.count + count, part.bytes + bytes);
    }
    let named = merged.into_iter().map(
        |((module, operation, role, name, shape, (user, library)), (count, bytes))| Part {
            module,
            operation,
            role,
            name: name.map(str::to_owned),
            shape: shape.map(|shape| shape.to_string()),
            count,
            bytes,
            location: user.map(|place| job.code.location(place)),
            library_location: library.map(|place| job.code.location(place)),
        },
    );
    let mut parts: Vec<Part> = named.chain(rest.into_values()).collect();
    let bytes = total.saturating_sub(parts.iter().map(|part| part.bytes).sum());
    parts.extend((bytes > 0).then(|| Part { name: Some("small tensors".into()), bytes, ..Part::default() }));
    parts.sort_by_key(|part| Reverse(part.bytes));
    parts
}

/// The line to blame, and the innermost of a library's that it leads to.
fn places<'a>(job: &Job<'a>, stack: Stack) -> (Option<Place<'a>>, Option<Place<'a>>) {
    let blamed = job.code.blame(stack);
    let mut inner = job.code.places(stack).take_while(|&place| Some(place) != blamed);
    (blamed, inner.find(|place| place.class.origin == Origin::Package))
}

fn operation(job: &Job, tensor: &Tensor) -> Option<String> {
    if matches!(tensor.role, Role::Parameter | Role::Buffer | Role::OptimizerState | Role::Gradient) {
        return None;
    }
    // A snapshot has no operators, but most are called through a function of the same name.
    let function = || {
        let innermost = job.code.places(tensor.stack).next()?;
        innermost.is_for(Purpose::Operator).then_some(innermost.function)
    };
    let operator = Some(tensor.operator.display()).filter(|name| !name.is_empty()).or_else(function)?;
    let is_gradient = tensor.phase == Phase::Backward && !operator.contains("backward");
    Some(if is_gradient { format!("{operator} backward") } else { operator.into() })
}

fn name(tensor: &Tensor) -> Option<&'static str> {
    let is_gradient = tensor.phase == Phase::Backward;
    Some(match (tensor.label, tensor.role) {
        (Some(Label::Logits), _) => LOGITS,
        (Some(Label::Attention), _) => ATTENTION,
        (Some(Label::WeightCast), _) => "weight casts",
        (Some(Label::KvCache), _) => "KV cache",
        (Some(Label::GatheredShards), _) => "gathered shards",
        (Some(Label::Buckets), _) => "DDP buckets",
        (Some(Label::Broadcast), _) => "results of a broadcast",
        (None, Role::Activation) if tensor.phase == Phase::Recompute => "recomputed activations",
        (None, Role::Other) if is_gradient && tensor.per_sample => "gradients of activations",
        (None, Role::Other) if is_gradient => "gradients on their way",
        (None, Role::Other) if tensor.phase == Phase::Optimizer => "the optimizer's temporaries",
        (None, Role::Other) if tensor.phase == Phase::Forward => "results of the forward pass",
        _ => return None,
    })
}
