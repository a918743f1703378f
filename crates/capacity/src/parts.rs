//! A step's peak, by module, operator, role and shape.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use vramscope_ledger::{Place, Stack};
use vramscope_libraries::{Origin, Purpose};
use vramscope_report::{Part, PartKind, Role};
use vramscope_wire::operation::Shape;

use crate::job::Job;
use crate::step::{Label, Phase, Step, Tensor};

/// The rest are summed by role.
const PARTS_KEPT: usize = 200;

/// Largest first. What the step's tensors leave of `total` is in blocks too small to have been described.
pub fn of(job: &Job, step: &Step, total: u64) -> Vec<Part> {
    let (mut names, mut lines) = (FxHashMap::default(), FxHashMap::default());
    let is_stale = step.stale_gradient_test();
    let mut merged = BTreeMap::<_, Part>::new();
    for tensor in step.live_at(step.peak().at) {
        let module =
            tensor.module.map(|id| names.entry(id).or_insert_with(|| job.model.folded_name(id)).clone());
        let places = *lines.entry(tensor.stack).or_insert_with(|| places(job, tensor.stack));
        let dtype = tensor.dtype.filter(|_| !tensor.dims.is_empty() && !tensor.may_have_other_dims);
        let shape = dtype.map(|dtype| Shape { dtype, dims: tensor.dims.to_vec() });
        // Gradients that the backward pass goes on to fill are not done with.
        let is_done_with = is_stale(tensor) && !tensor.outlives_step();
        let kind = if is_done_with { Some(PartKind::StaleGradients) } else { kind(tensor) };
        let sum =
            merged.entry((module, operation(job, tensor), tensor.role, kind, shape, places)).or_default();
        sum.count += 1;
        sum.bytes += tensor.bytes;
        sum.projected_bytes += if tensor.is_projected { tensor.bytes } else { 0 };
    }
    let mut merged: Vec<_> = merged.into_iter().collect();
    merged.sort_by_key(|(_, sum)| Reverse(sum.bytes));
    let mut rest = BTreeMap::<_, Part>::new();
    for ((_, _, role, name, ..), sum) in merged.split_off(merged.len().min(PARTS_KEPT)) {
        let part = rest.entry((role, name)).or_insert(Part { role, name, ..Part::default() });
        part.count += sum.count;
        part.bytes += sum.bytes;
        part.projected_bytes += sum.projected_bytes;
    }
    let described =
        merged.into_iter().map(|((module, operation, role, name, shape, (user, library)), sum)| Part {
            module,
            operation,
            role,
            name,
            shape: shape.map(|shape| shape.to_string()),
            location: user.map(|place| job.code.location(place)),
            library_location: library.map(|place| job.code.location(place)),
            ..sum
        });
    let mut parts: Vec<Part> = described.chain(rest.into_values()).collect();
    let bytes = total.saturating_sub(parts.iter().map(|part| part.bytes).sum());
    parts.extend((bytes > 0).then(|| Part { name: Some(PartKind::Small), bytes, ..Part::default() }));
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
        innermost.class.is_for(Purpose::Operator).then_some(innermost.function)
    };
    let operator = Some(tensor.operator.display()).filter(|name| !name.is_empty()).or_else(function)?;
    let is_gradient = tensor.phase == Phase::Backward && !operator.contains("backward");
    Some(if is_gradient { format!("{operator} backward") } else { operator.into() })
}

fn kind(tensor: &Tensor) -> Option<PartKind> {
    Some(match (tensor.label, tensor.role, tensor.phase) {
        (Some(Label::Logits), ..) => PartKind::Logits,
        (Some(Label::Attention), ..) => PartKind::Attention,
        (Some(Label::WeightCast), ..) => PartKind::WeightCasts,
        (Some(Label::KvCache), ..) => PartKind::KvCache,
        (Some(Label::GatheredShards), ..) => PartKind::GatheredShards,
        (Some(Label::Buckets), ..) => PartKind::Buckets,
        (Some(Label::Broadcast), ..) => PartKind::Broadcast,
        (None, Role::Activation, Phase::Recompute) => PartKind::Recomputed,
        (None, Role::Other, Phase::Backward) if tensor.per_sample => PartKind::ActivationGradients,
        (None, Role::Other, Phase::Backward) => PartKind::TemporaryGradients,
        (None, Role::Other, Phase::Optimizer) => PartKind::OptimizerTemporaries,
        (None, Role::Other, Phase::Forward) => PartKind::ForwardResults,
        _ => return None,
    })
}
