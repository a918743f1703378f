//! The work that went into each of a step's tensors.
//!
//! An operator's inputs are not recorded. So the length of a product's sums comes from its module's weight, or else
//! from the tensors that were made just before it.

use rustc_hash::FxHashMap;
use vramscope_wire::StackId;

use crate::job::Job;
use crate::step::{Phase, Step, Tensor};

/// A fused attention's backward pass has five products, where its forward pass has two.
const ATTENTION_BACKWARD_RATIO: f64 = 2.5;

#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// How often the job makes such a tensor, where the step lists it once.
    pub runs: f64,
    /// The operators that Python launches in each run. It includes a share of those whose results are too small to list.
    pub launches: f64,
    /// The arithmetic of its products, in all its runs together.
    pub flops: f64,
    /// The number of weights that each run reads.
    pub weights: u64,
    /// How many more tensors of its size each run makes and drops at once, where the step does not list them.
    pub temporaries: f64,
}

impl Default for Work {
    fn default() -> Work {
        Work { runs: 1.0, launches: 1.0, ..Work::NONE }
    }
}

impl Work {
    /// For memory that is only held, or whose cost is counted elsewhere.
    pub const NONE: Work = Work { runs: 0.0, launches: 0.0, flops: 0.0, weights: 0, temporaries: 0.0 };

    /// The job does all of it so many times.
    pub fn repeat(&mut self, times: f64) {
        self.runs *= times;
        self.flops *= times;
    }
}

/// A product's own result, and not its workspace or a cast of its input.
pub fn is_product(tensor: &Tensor) -> bool {
    let operator = tensor.operator;
    operator.is_product() && !operator.is_cast && tensor.dims.len() > 1 && tensor.is_new()
}

/// Gives each product its arithmetic.
pub fn assign(job: &Job, step: &mut Step) {
    assign_forward(job, step);
    assign_backward(job, step);
}

fn assign_forward(job: &Job, step: &mut Step) {
    let (mut latest_width, mut latest_rows, mut latest_call) = (1, 1, None);
    for tensor in step.tensors.iter_mut().filter(|t| matches!(t.phase, Phase::Forward | Phase::Recompute)) {
        let (Some(elements), Some(&width)) = (tensor.elements(), tensor.dims.last()) else { continue };
        // Attention may sum in a buffer that has the shape of its result.
        let is_buffer = latest_call == Some(tensor.call) && tensor.operator.is_fused_attention();
        latest_call = is_product(tensor).then_some(tensor.call);
        if is_product(tensor) && !is_buffer {
            let matrix = tensor.module.and_then(|id| job.model.modules[id].matrix());
            let matrix = matrix.filter(|_| !tensor.operator.is_fused_attention());
            let sum_length = match matrix {
                // The values are the last projection before it, and have a row for each key of each sample.
                _ if tensor.operator.is_fused_attention() => 2 * latest_rows / tensor.dims[0].max(1),
                Some(&[rows, columns]) if columns == width => rows,
                Some(dims) => dims[1..].iter().product(),
                None => latest_width,
            };
            tensor.work.flops = 2.0 * elements as f64 * sum_length as f64 * tensor.work.runs;
            tensor.work.weights = matrix.map_or(0, |dims| dims.iter().product());
            if !tensor.operator.is_fused_attention() {
                latest_rows = elements / width.max(1);
            }
        }
        if tensor.per_sample {
            latest_width = width;
        }
    }
}

/// A product's backward pass repeats its arithmetic for each input that needs a gradient. All of that is put down to
/// the gradients of activations, whose type and size follow a change as the forward product's do.
fn assign_backward(job: &Job, step: &mut Step) {
    let is_gradient = |t: &Tensor| t.phase == Phase::Backward && t.per_sample && is_product(t);
    let (mut forward, mut gradients) =
        (FxHashMap::<StackId, Work>::default(), FxHashMap::<StackId, f64>::default());
    // The gradients of a checkpointed block may be those of either of its runs.
    for tensor in step.tensors.iter().filter(|tensor| tensor.work.flops > 0.0 && tensor.with_grad) {
        let sum = forward.entry(tensor.call).or_insert(Work { flops: 0.0, ..tensor.work });
        sum.flops += tensor.work.flops;
    }
    for gradient in step.tensors.iter().filter(|tensor| is_gradient(tensor)) {
        *gradients.entry(gradient.call).or_default() += 1.0;
    }
    for gradient in step.tensors.iter_mut().filter(|tensor| is_gradient(tensor)) {
        let Some(work) = forward.get(&gradient.call) else { continue };
        let is_frozen = |id: usize| job.model.modules[id].weights().all(|weight| !weight.is_trained);
        let ratio = match () {
            _ if gradient.operator.is_fused_attention() => ATTENTION_BACKWARD_RATIO,
            _ if work.weights > 0 && gradient.module.is_some_and(is_frozen) => 1.0,
            _ => 2.0,
        };
        gradient.work.flops = work.flops * ratio / gradients[&gradient.call];
        gradient.work.weights = work.weights;
    }
}
