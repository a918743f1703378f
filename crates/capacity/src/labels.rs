//! Works out what each of a step's tensors is, and whether it grows with the batch.

use std::rc::Rc;

use rustc_hash::FxHashSet;
use vramscope_libraries::Purpose;
use vramscope_report::Role;

use crate::batch;
use crate::job::Job;
use crate::step::{Label, Phase, Step, Tensor};

/// A result this many times the size of every tensor before it came from broadcasting.
const BROADCAST_GROWTH: u64 = 8;
/// Below this a square product is as likely to be of features as of tokens.
const SHORTEST_ATTENTION: u64 = 256;
/// An attention layer has at least a projection in and one out.
const FEWEST_PROJECTIONS: usize = 2;

pub fn assign(job: &Job, step: &mut Step) {
    shape_lookups(job, step);
    let mut weights = weight_shapes(job, step);
    let is_sharded = job.uses(Purpose::Fsdp);
    if is_sharded {
        weights.extend(flattened_weight_shapes(step));
    }
    let (batch, vocabularies, attention) =
        (batch::size(step, |_| true), vocabularies(job, step), attention_shapes(job, step));
    let broadcasts = broadcast_sizes(step);
    for tensor in &mut step.tensors {
        let route = tensor.route;
        let is_weight_shaped = is_weight_shaped(tensor, &weights);
        let is_working = matches!(tensor.role, Role::Activation | Role::Input | Role::Other);
        tensor.per_sample = is_working
            && !is_weight_shaped
            && match tensor.phase {
                Phase::Optimizer => false,
                Phase::Outside if tensor.dims.is_empty() => tensor.role != Role::Other,
                Phase::Outside => Some(tensor.dims[0]) == batch,
                // FSDP joins the weights' gradients into one flat tensor.
                Phase::Backward if is_sharded && tensor.dims.len() == 1 => false,
                _ if tensor.operator.hides_batch() => true,
                // Tables of positions and masks are shared by the whole batch.
                _ => tensor.dims.len() < 3 || tensor.dims[0] > 1 || batch == Some(1),
            };
        let has_classes = |dim: Option<&u64>| dim.is_some_and(|dim| vocabularies.contains(dim));
        let is_over_classes = has_classes(tensor.dims.last())
            || (tensor.operator.is_log_softmax && has_classes(tensor.dims.get(1)));
        let broadcast = tensor.elements().filter(|size| broadcasts.contains(size)).map(|_| Label::Broadcast);
        tensor.label = match () {
            _ if tensor.role == Role::Communication && route.passes(Purpose::Fsdp) => {
                Some(Label::GatheredShards)
            }
            _ if tensor.role == Role::Communication && route.passes(Purpose::Ddp) => Some(Label::Buckets),
            _ if !is_working || tensor.phase == Phase::Optimizer => None,
            _ if tensor.phase == Phase::Outside => broadcast,
            _ if is_weight_shaped => (tensor.phase != Phase::Backward).then_some(Label::WeightCast),
            _ if route.passes(Purpose::KvCache) => Some(Label::KvCache),
            _ if is_attention(tensor, &attention) => Some(Label::Attention),
            _ if is_over_classes && job.model.block(tensor.module).is_none() => Some(Label::Logits),
            _ => broadcast,
        };
    }
    exclude_scratch(step);
}

/// A matrix product may take a buffer just after its result, and drop it at once. That is no result of the layer.
fn exclude_scratch(step: &mut Step) {
    for index in 1..step.tensors.len() {
        let (result, buffer) = (&step.tensors[index - 1], &step.tensors[index]);
        let is_scratch = buffer.is_forward()
            && buffer.operator.is_product()
            && !buffer.operator.is_convolution()
            && buffer.dims.is_empty()
            && !buffer.is_saved()
            && buffer.call == result.call
            && !result.dims.is_empty()
            && buffer.died < result.died;
        step.tensors[index].per_sample &= !is_scratch;
    }
}

/// An embedding's result is made empty and then resized, so its shape is not seen. Its table has it.
fn shape_lookups(job: &Job, step: &mut Step) {
    let tables: Vec<Tensor> =
        step.tensors.iter().filter(|t| t.role == Role::Parameter && t.dims.len() == 2).cloned().collect();
    for tensor in
        step.tensors.iter_mut().filter(|t| t.operator.name == "embedding" && t.phase == Phase::Forward)
    {
        let matrix = tensor.module.and_then(|id| job.model.modules[id].matrix());
        let table = tables.iter().find(|table| Some(&*table.dims) == matrix);
        if let Some((dtype, width)) = table.and_then(|table| Some((table.dtype?, table.dims[1].max(1)))) {
            (tensor.dtype, tensor.dims) = (Some(dtype), [tensor.bytes / dtype.size() / width, width].into());
        }
    }
}

/// FSDP keeps a share of each weight's rows, and computes with all of them.
fn weight_shapes(job: &Job, step: &Step) -> FxHashSet<Rc<[u64]>> {
    let shares = if job.uses(Purpose::Fsdp) { job.ranks } else { 1 };
    let whole = |dims: &[u64]| [&[dims[0].saturating_mul(shares)], &dims[1..]].concat().into();
    let weights =
        step.tensors.iter().filter(|tensor| tensor.role == Role::Parameter && tensor.dims.len() > 1);
    let found = job.model.modules.iter().flat_map(|module| module.weights()).map(|weight| weight.dims);
    let shapes = weights.map(|weight| weight.dims.clone()).chain(found.filter(|dims| dims.len() > 1));
    shapes.flat_map(|dims| [whole(&dims), dims]).collect()
}

/// The first FSDP hides the weights in one flat parameter. But of a layer's two gradients, only its input's has
/// a row for each row of its result, so the other has its weight's shape.
fn flattened_weight_shapes(step: &Step) -> Vec<Rc<[u64]>> {
    let matrices = || {
        let is_layer =
            |t: &&Tensor| matches!(t.operator.name, "linear" | "addmm" | "embedding") && !t.operator.is_cast;
        step.tensors.iter().filter(is_layer).filter(|t| t.dims.len() >= 2)
    };
    let rows = |t: &Tensor| t.dims[..t.dims.len() - 1].iter().product::<u64>();
    let tokens: FxHashSet<_> = matrices().filter(|t| t.phase == Phase::Forward).map(rows).collect();
    let is_weights =
        |t: &&Tensor| t.phase == Phase::Backward && !tokens.is_empty() && !tokens.contains(&rows(t));
    matrices().filter(is_weights).map(|gradient| gradient.dims.clone()).collect()
}

/// Tokens by width can equal a weight's shape by chance, so only the operators that make such copies count.
fn is_weight_shaped(tensor: &Tensor, weights: &FxHashSet<Rc<[u64]>>) -> bool {
    let operator = tensor.operator;
    let could_be = operator.is_cast
        || (tensor.phase == Phase::Backward && (operator.is_product() || operator.name == "embedding"));
    let transposed = || matches!(*tensor.dims, [rows, columns] if weights.contains(&[columns, rows][..]));
    could_be && tensor.phase != Phase::Outside && (weights.contains(&tensor.dims) || transposed())
}

/// The numbers of classes that a loss or an output layer has.
fn vocabularies(job: &Job, step: &Step) -> FxHashSet<u64> {
    let losses = step.tensors.iter().filter(|t| t.operator.is_log_softmax && t.phase == Phase::Forward);
    let classes =
        losses.filter_map(|t| if t.operator.name == "log_softmax" { t.dims.last() } else { t.dims.get(1) });
    classes.copied().chain(job.model.heads().into_iter().map(|(_, rows)| rows)).collect()
}

/// The number of elements, queries and keys.
type AttentionShape = (u64, u64, u64);

fn attention_shape(tensor: &Tensor) -> Option<AttentionShape> {
    let [_, .., queries, keys] = *tensor.dims else { return None };
    Some((tensor.elements()?, queries, keys))
}

/// An attention matrix is a batched product that goes through a softmax. A job may die between the two.
fn attention_shapes(job: &Job, step: &Step) -> FxHashSet<AttentionShape> {
    let is_product = |t: &&Tensor| t.operator.is_product() || t.operator.is_unfused_attention;
    let products: FxHashSet<_> = step.tensors.iter().filter(is_product).filter_map(attention_shape).collect();
    let has_projections = |id: usize| {
        let children = job.model.modules[id].children.iter();
        children.filter(|&&child| job.model.modules[child].size > 0).count() >= FEWEST_PROJECTIONS
    };
    let shapes = step.tensors.iter().filter_map(|tensor| {
        let shape @ (_, queries, keys) = attention_shape(tensor).filter(|shape| products.contains(shape))?;
        let attends = tensor.operator.is_unfused_attention
            || (step.backward.is_none() && tensor.module.is_some_and(has_projections));
        let is_square =
            queries == keys && keys >= SHORTEST_ATTENTION && is_product(&tensor) && !tensor.operator.is_cast;
        let is_batched = tensor.operator.name != "linear";
        (tensor.operator.is_softmax || (attends && is_square && is_batched)).then_some(shape)
    });
    shapes.collect()
}

/// `nn.MultiheadAttention` also returns the mean over the heads.
fn is_attention(tensor: &Tensor, shapes: &FxHashSet<AttentionShape>) -> bool {
    attention_shape(tensor).is_some_and(|own| {
        shapes.contains(&own)
            || (tensor.operator.name == "mean" && shapes.iter().any(|s| (s.1, s.2) == (own.1, own.2)))
    })
}

/// A result of indexing that dwarfs every tensor before it, and whose rows are summed again, as a graph's messages are.
/// Those rows are no samples. A lookup of tokens is told apart by its rows, which go on to other modules.
pub fn huge_gather<'s, 'a>(step: &'s Step<'a>) -> Option<&'s Tensor<'a>> {
    let mut largest = 0;
    let result = step.tensors.iter().filter(|t| t.role != Role::Workspace).find(|t| {
        let is_huge = t.bytes > largest * BROADCAST_GROWTH;
        largest = largest.max(t.bytes);
        is_huge && t.is_forward() && t.operator.gathers() && !t.dims.is_empty()
    })?;
    let forward = || step.tensors.iter().filter(|t| t.is_forward());
    let gathering: FxHashSet<_> =
        forward().filter(|t| t.operator.gathers()).filter_map(|t| t.module).collect();
    let mut same_rows = forward().filter(|t| t.dims.first() == result.dims.first());
    let stays = same_rows.all(|t| t.module.is_some_and(|module| gathering.contains(&module)));
    (stays || forward().any(|t| t.operator.scatters())).then_some(result)
}

/// The numbers of elements of the results of broadcasts.
fn broadcast_sizes(step: &Step) -> FxHashSet<u64> {
    let mut sizes: FxHashSet<u64> = huge_gather(step).and_then(Tensor::elements).into_iter().collect();
    let mut largest = 0;
    for tensor in step.tensors.iter().filter(|t| !matches!(t.role, Role::Parameter | Role::Workspace)) {
        if tensor.operator.broadcasts()
            && tensor.phase != Phase::Backward
            && tensor.bytes > largest * BROADCAST_GROWTH
            && largest > 0
        {
            sizes.extend(tensor.elements());
        } else if tensor.elements().is_none_or(|size| !sizes.contains(&size)) {
            largest = largest.max(tensor.bytes);
        }
    }
    sizes
}
