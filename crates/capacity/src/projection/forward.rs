//! The rest of a forward pass: the blocks, convolutions, output layer and loss that had not yet run.

use rustc_hash::FxHashSet;
use vramscope_libraries::{Flag, Purpose};
use vramscope_report::{Percent, Role};
use vramscope_wire::operation::Dtype;

use super::{Added, Missing, Projection};
use crate::blocks;
use crate::job::Job;
use crate::model::ModuleId;
use crate::operators::Operator;
use crate::step::{Label, Phase, Save, Step, Tensor};
use crate::time::{Events, Time};

/// A network is convolutional if convolutions make more than this share of what its products make.
const LEAST_CONVOLVED: Percent = Percent(50.0);
/// A block belongs to a wider stage if it has more than this many times the weights.
const WIDER_STAGE: f64 = 2.0;
/// In choosing the most alike convolution, another kernel size counts this much beside another width, and
/// another ratio of channels this much.
const KERNEL_WEIGHT: f64 = 4.0;
const CHANNELS_WEIGHT: f64 = 0.25;

pub fn complete<'a>(job: &Job<'a>, step: &mut Step<'a>, trains: bool, projection: &mut Projection) {
    let Some(refused) = step.tensors.last_mut() else { return };
    // Most results are saved, by their own operator or by the next.
    let is_for_the_loss = refused.operator.is_log_softmax || refused.operator.is_cross_entropy();
    if trains && !refused.is_checkpointed && (refused.label != Some(Label::Logits) || is_for_the_loss) {
        refused.role = Role::Activation;
    }
    let module = refused.module;
    if refused.route.passes(Purpose::CompiledTraining) && job.model.block(module).is_none() {
        return projection.missing.push(Missing::CompiledForward);
    }
    if let Some(module) = module {
        let root = job.model.root(module);
        if is_convolutional(step) {
            add_convolutions(job, step, root, projection);
        } else {
            add_blocks(job, step, module, projection);
        }
        // The output layer follows those blocks, and has their length.
        if let Some(waiting) = other_stack(job, step, root).filter(|_| !is_convolutional(step)) {
            return projection.missing.push(Missing::BlocksOf(job.model.folded_name(waiting)));
        }
        add_head(job, step, root, projection);
    }
    if trains {
        add_loss(job, step, projection);
    }
}

fn is_convolutional(step: &Step) -> bool {
    let convolved = step.bytes(|t| t.is_forward() && t.operator.is_convolution());
    convolved > LEAST_CONVOLVED.of(step.bytes(|t| t.is_forward() && t.operator.is_product()))
}

/// A copy of `template` that begins at `start`.
fn repeat<'a>(
    template: &[Tensor<'a>],
    start: Time,
    change: impl Fn(Tensor<'a>) -> Tensor<'a>,
) -> Vec<Tensor<'a>> {
    let shift = start.since(template.first().map_or(start, |first| first.born));
    let later = |tensor: &Tensor<'a>| Tensor {
        saves: tensor.saves.iter().map(|save| Save { at: save.at.later_by(shift), ..*save }).collect(),
        ..tensor.living(tensor.born.later_by(shift)..tensor.died.later_by(shift))
    };
    template.iter().map(later).map(change).collect()
}

/// Each block that has yet to run does as an earlier one of its list did.
fn add_blocks<'a>(job: &Job<'a>, step: &mut Step<'a>, module: ModuleId, projection: &mut Projection) {
    let Some(block) = job.model.block(Some(module)) else { return };
    let twins: Vec<ModuleId> = job.model.twins(block).collect();
    let mut done = blocks::calls(job, step);
    let Some(partial) = done.pop() else { return };
    // An earlier pass through the same list ends where a block comes round again.
    let mut seen = FxHashSet::from_iter([block]);
    let done: Vec<_> = done
        .into_iter()
        .rev()
        .take_while(|call| twins.contains(&call.block) && seen.insert(call.block))
        .collect();
    let in_list = twins.into_iter().filter(|twin| !seen.contains(twin)).map(|twin| (twin, 1.0));
    let waiting: Vec<(ModuleId, f64)> = in_list.chain(later_stages(job, block)).collect();
    // The first block of a list may do extra work, and the latest still has its result in use.
    let (model, is_settled) = match &done[..] {
        [_, settled, _, ..] => (settled, true),
        [latest, ..] => (latest, false),
        [] => (&partial, false),
    };
    let mut template = step.tensors[model.tensors.clone()].to_vec();
    let period = model.end.min(step.end().next_event()).since(template[0].born);
    for tensor in template.iter_mut().filter(|t| !is_settled && t.outlives_step()) {
        let stays = tensor.is_saved() || matches!(tensor.label, Some(Label::KvCache | Label::WeightCast));
        tensor.died = if stays { Time::NEVER } else { tensor.born.later_by(period) };
    }
    if done.is_empty() {
        projection.missing.push(Missing::RestOfEachBlock);
    }
    let start = step.tensors[partial.tensors.start].born;
    step.tensors.truncate(partial.tensors.start);
    for (turn, &(twin, scale)) in [(block, 1.0)].iter().chain(&waiting).enumerate() {
        let in_twin = |module: Option<ModuleId>| module.map(|id| job.model.counterpart(id, twin));
        let moved = |t: Tensor<'a>| {
            let saves = t.saves.iter().map(|save| Save { module: in_twin(save.module), ..*save }).collect();
            Tensor { module: in_twin(t.module), saves, ..resized(t, scale) }
        };
        step.tensors.extend(repeat(&template, start.later_by(turn as Events * period), moved));
    }
    projection.added.extend((!waiting.is_empty()).then_some(Added::Blocks(waiting.len())));
}

/// The blocks of this one's class in wider stages that have yet to run, each with the size of its results beside
/// this one's. Twice the width is four times the weights, and as a rule works on a quarter of the image.
fn later_stages(job: &Job, block: ModuleId) -> Vec<(ModuleId, f64)> {
    let (model, own) = (&job.model, job.model.modules[block].size as f64);
    let is_waiting = |&id: &ModuleId| {
        let module = &model.modules[id];
        module.block == Some(id)
            && module.call.is_none()
            && module.class == model.modules[block].class
            && module.parent != model.modules[block].parent
            && model.is_waiting(id, model.root(block))
    };
    let waiting = (0..model.modules.len()).filter(is_waiting).map(|id| (id, model.modules[id].size as f64));
    let wider = waiting.filter(|&(_, weights)| weights > WIDER_STAGE * own && own > 0.0);
    wider.map(|(id, weights)| (id, (own / weights).sqrt())).collect()
}

/// Its shape is then no longer known.
fn resized(tensor: Tensor, scale: f64) -> Tensor {
    if scale == 1.0 {
        return tensor;
    }
    Tensor { bytes: (tensor.bytes as f64 * scale) as u64, dims: Default::default(), ..tensor }
}

/// A decoder's blocks work on other inputs than its encoder's, whose length is not known.
fn other_stack(job: &Job, step: &Step, root: ModuleId) -> Option<ModuleId> {
    let ran: FxHashSet<_> =
        step.tensors.iter().filter(|t| t.is_forward()).filter_map(|t| job.model.block(t.module)).collect();
    let is_waiting = |&id: &ModuleId| {
        let module = &job.model.modules[id];
        module.block == Some(id)
            && module.index().is_some()
            && module.call.is_none()
            && !ran.contains(&id)
            && job.model.is_waiting(id, root)
    };
    (0..job.model.modules.len()).find(is_waiting)
}

/// Each convolution that has yet to run does as the most alike one did, up to the convolution after it. Networks
/// that double their width halve the sides of the image, so the size is scaled by that rule.
fn add_convolutions<'a>(job: &Job<'a>, step: &mut Step<'a>, root: ModuleId, projection: &mut Projection) {
    // (kernel, width, channels out). A 1 x 1 convolution leads into or out of a narrower one.
    let figures = |id: ModuleId| match *job.model.modules[id].matrix()? {
        [a, b, kernel, ..] if job.model.modules[id].flag(Flag::Transposed) == Some(true) => {
            Some((kernel, a.min(b) as f64, b as f64))
        }
        [out, into, 1, ..] => Some((1, out.min(into) as f64, out as f64)),
        [out, _, kernel, ..] => Some((kernel, out as f64, out as f64)),
        _ => None,
    };
    let is_start =
        |t: &Tensor| t.is_forward() && t.operator.is_convolution() && t.module.and_then(figures).is_some();
    let mut starts: Vec<usize> =
        (0..step.tensors.len()).filter(|&index| is_start(&step.tensors[index])).collect();
    starts.dedup_by_key(|index| step.tensors[*index].module);
    let ran: FxHashSet<_> = starts.iter().filter_map(|&index| step.tensors[index].module).collect();
    let mut waiting: Vec<ModuleId> = (0..job.model.modules.len())
        .filter(|&id| !ran.contains(&id) && figures(id).is_some() && job.model.is_waiting(id, root))
        .collect();
    waiting.sort_by_key(|&id| job.model.block(Some(id)));
    let mut start = step.end().next_event();
    let mut added = Vec::new();
    for &id in &waiting {
        let Some((kernel, width, channels)) = figures(id) else { continue };
        let known = starts
            .windows(2)
            .filter_map(|pair| Some((pair[0]..pair[1], figures(step.tensors[pair[0]].module?)?)));
        let distance = |&(_, (k, w, c)): &(_, (u64, f64, f64))| {
            f64::from(u8::from(k != kernel)) * KERNEL_WEIGHT
                + (w / width).ln().abs()
                + (c / w * width / channels).ln().abs() * CHANNELS_WEIGHT
        };
        let Some((span, (_, known_width, known_channels))) =
            known.rev().min_by(|a, b| distance(a).total_cmp(&distance(b)))
        else {
            return;
        };
        let scale = channels / known_channels * (known_width / width).powi(2).min(1.0);
        let template: Vec<Tensor> =
            step.tensors[span.clone()].iter().filter(|t| t.per_sample).cloned().collect();
        let period = step.tensors[span.end].born.since(step.tensors[span.start].born);
        added.extend(repeat(&template, start, |t| Tensor {
            died: if t.is_saved() { Time::NEVER } else { t.died.min(start.later_by(period)) },
            module: Some(id),
            // The line that will call it is not known.
            stack: Default::default(),
            ..resized(t, scale)
        }));
        start = start.later_by(period);
    }
    step.add(added);
    projection.added.extend((!waiting.is_empty()).then_some(Added::Convolutions(waiting.len())));
}

/// A language model's output layer makes a row of logits for each token.
fn add_head<'a>(job: &Job<'a>, step: &mut Step<'a>, root: ModuleId, projection: &mut Projection) {
    let heads = job.model.heads();
    let Some(&(head, vocabulary)) = heads.iter().find(|&&(id, _)| job.model.root(id) == root) else { return };
    let is_projection = |t: &&Tensor| matches!(t.operator.name, "linear" | "addmm") && !t.operator.is_cast;
    let results = || step.tensors.iter().filter(|t| t.is_forward() && t.per_sample);
    // A recurrent network may have no other layer that counts the tokens.
    let lookup = || results().filter(|t| t.operator.name == "embedding").max_by_key(|t| t.bytes);
    let Some(last) = results().rfind(is_projection).or_else(lookup) else { return };
    // `generate` asks for the last token's alone.
    if last.module == Some(head) || last.route.passes(Purpose::Generation) {
        return;
    }
    let (Some(dtype), Some(elements), Some(&width)) = (last.dtype, last.elements(), last.dims.last()) else {
        return;
    };
    let (tokens, born) = (elements / width.max(1), step.end().next_event());
    let logits = Tensor {
        bytes: tokens * vocabulary * dtype.size(),
        dims: [tokens, vocabulary].into(),
        role: Role::Other,
        label: Some(Label::Logits),
        module: Some(head),
        stack: Default::default(),
        call: 0,
        operator: Operator::named("linear"),
        is_checkpointed: false,
        saves: Default::default(),
        ..last.living(born..Time::NEVER)
    };
    step.tensors.push(logits);
    projection.added.push(Added::OutputLayer);
}

/// Cross-entropy keeps a log-softmax as large as the logits. transformers and autocast make that float32.
fn add_loss<'a>(job: &Job<'a>, step: &mut Step<'a>, projection: &mut Projection) {
    let Some(logits) = step.tensors.last().filter(|t| t.label == Some(Label::Logits)).cloned() else {
        return;
    };
    if step.tensors.iter().any(|t| t.is_forward() && t.operator.is_log_softmax && t.outlives_step()) {
        return;
    }
    let is_upcast = job.uses(Purpose::Model) || step.tensors.iter().any(|t| t.operator.is_autocast);
    let wide = if is_upcast { logits.cast(Dtype::FLOAT32) } else { logits.clone() };
    let cast_at = logits.born.next_event();
    if wide.bytes > logits.bytes {
        let operator = Operator { is_cast: true, ..Operator::named("to") };
        step.tensors.push(Tensor { operator, ..wide.living(cast_at..cast_at.after_next_event()) });
    }
    let operator = Operator { is_log_softmax: true, ..Operator::named("cross_entropy_loss") };
    step.tensors.push(Tensor {
        operator,
        role: Role::Activation,
        phase: Phase::Forward,
        ..wide.living(cast_at.next_event()..Time::NEVER)
    });
    projection.added.push(Added::Loss);
}
