//! Matrices that need never exist whole: attention's, the logits, and the result of a broadcast.

use rustc_hash::FxHashSet;
use vramscope_report::Role;

use super::runs;
use crate::job::Job;
use crate::step::{Label, Step, Tensor};

const PIECES: u64 = 16;

/// Where a library's own call of `scaled_dot_product_attention` finds no fused kernel, nothing is left to switch on.
pub fn can_fuse_attention(job: &Job, steps: &[Step]) -> bool {
    let matrices = steps
        .iter()
        .flat_map(|step| &step.tensors)
        .filter(|t| t.label == Some(Label::Attention) && t.is_forward());
    matrices.max_by_key(|matrix| matrix.bytes).is_some_and(|matrix| {
        !matrix.operator.is_unfused_attention
            || job.code.places(matrix.stack).next().is_some_and(|call| call.is_users)
    })
}

pub fn fuse_attention(job: &Job, step: &mut Step) {
    // A bias that all the blocks share, as T5's is, becomes the fused kernel's mask.
    let runs = runs(job, step);
    for (run, next) in runs.iter().zip(runs.iter().skip(1)) {
        let is_shared = |t: &&mut Tensor| !t.is_saved() && t.operator.name == "add" && t.died > next.end;
        step.tensors[run.tensors.clone()].iter_mut().filter(is_shared).for_each(|bias| bias.label = None);
    }
    step.tensors.retain(|tensor| tensor.label != Some(Label::Attention));
}

pub fn has_loss(steps: &[Step]) -> bool {
    steps.iter().any(|step| step.backward.is_some() || step.tensors.iter().any(|t| t.operator.is_log_softmax))
}

pub fn chunk_loss(step: &mut Step) {
    let is_logits = |tensor: &Tensor| tensor.label == Some(Label::Logits);
    let Some(head) = step.tensors.iter().find(|t| is_logits(t) && t.is_forward()).map(|first| first.module)
    else {
        return step.scale((1, PIECES), is_logits);
    };
    // From the second piece on, the head's gradient is there already, and each piece adds its own to it.
    let in_backward =
        step.tensors.iter().find(|t| is_logits(t) && Some(t.born) > step.backward).map(|t| t.born);
    let own = step
        .tensors
        .iter()
        .find(|t| t.module == head && !t.per_sample && t.dims.len() == 2 && Some(t.born) > step.backward);
    let sum = own.zip(in_backward).filter(|_| step.backward.is_some()).map(|(gradient, start)| Tensor {
        role: Role::Other,
        ..gradient.living(start..(gradient.born + 1.0))
    });
    step.scale((1, PIECES), is_logits);
    step.add(sum);
}

pub fn chunk_broadcast(step: &mut Step) {
    let is_broadcast = |tensor: &Tensor| tensor.label == Some(Label::Broadcast);
    let calls: FxHashSet<_> = step.tensors.iter().filter(|t| is_broadcast(t)).map(|t| t.call).collect();
    // Summing a broadcast's gradient takes a buffer in proportion to it, which is no tensor and has no shape.
    let is_buffer = |t: &Tensor| t.dims.is_empty() && t.role == Role::Other && calls.contains(&t.call);
    step.scale((1, PIECES), |tensor| is_broadcast(tensor) || is_buffer(tensor));
}
