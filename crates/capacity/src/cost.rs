//! How long a step takes: a roofline over its operators, and the bytes that leave the card.
//!
//! Only the ratio of two such times is ever shown, so an error that both share does not matter.

use vramscope_libraries::Speeds;
use vramscope_report::Role;
use vramscope_wire::operation::Dtype;

use crate::job::Job;
use crate::step::{Label, Phase, Step, Tensor};

/// The shares of a card's nominal rates that large kernels and copies reach.
const PRODUCT_EFFICIENCY: f64 = 0.7;
const MEMORY_EFFICIENCY: f64 = 0.8;
const LINK_EFFICIENCY: f64 = 0.75;

/// A kernel leaves most of the card idle for about this long, as it starts and ends.
const KERNEL_START: f64 = 4e-6;
/// Python runs ahead of the card by no more than the driver's queue holds.
const QUEUED_OPERATORS: usize = 512;

/// A tensor is written once, and on average is read by this many operators.
const READS: f64 = 1.5;
/// An optimizer that is not fused goes over a copy of the weights about this often.
const PASSES_OVER_TEMPORARIES: f64 = 12.0;
/// PyTorch's group norm sums each group of each sample in one block of threads. With few samples the card is mostly
/// idle, and the kernel takes this many seconds for each element of one sample.
const GROUP_NORM_LATENCY: f64 = 25e-12;

/// The driver copies pageable memory through a buffer of its own, at the speed of one of the host's cores.
const PAGEABLE_TO_CARD: f64 = 8e9;
/// A copy to the host also takes a page fault for each page of its new tensor.
const PAGEABLE_TO_HOST: f64 = 1.6e9;
/// A hook takes this many seconds of Python to fetch a weight and put it back. It synchronises, so the card waits.
const WEIGHT_HOOK: f64 = 40e-6;
/// One process's share of the bandwidth of the host's memory.
const HOST_MEMORY: f64 = 15e9;

/// The job's host is not known, and hosts differ in how fast they run Python.
#[derive(Clone, Copy)]
pub enum Host {
    Fast,
    /// A virtual machine on a server, where benchmarks/overhead.py's Transformer gave the figure.
    Slow,
}

impl Host {
    /// Python and the dispatcher take this many seconds for each tensor that they make, whatever its size. That
    /// includes the calls of modules, and the operators that allocate nothing.
    fn launch(self) -> f64 {
        match self {
            Host::Fast => 10e-6,
            Host::Slow => 20e-6,
        }
    }
}

/// What a set of changes costs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    /// The time with the changes, over the time without them, on a fast host. The fix is chosen by it.
    pub slowdown: f64,
    pub slowdown_on_slow_host: f64,
    /// The host's memory that they take.
    pub host_bytes: u64,
}

/// The bytes that changes make a step copy to or from the card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Copies {
    /// From and to pageable memory.
    pub to_card: f64,
    pub to_host: f64,
    /// From or to pinned memory, while the card waits.
    pub pinned: f64,
    /// The same on another stream, while the card computes.
    pub overlapped: f64,
    pub between_cards: f64,
    /// What an optimizer on the host reads and writes.
    pub within_host: f64,
    /// The number of weights that a library's hooks fetch, one by one.
    pub weights_fetched: f64,
}

pub fn seconds(job: &Job, step: &Step, host: Host) -> f64 {
    let (speeds, copies) = (job.speeds, step.copies);
    let link = speeds.host_link * LINK_EFFICIENCY;
    let computing = operators(speeds, step, host) + optimizer(speeds, step) / job.passes_per_update;
    computing.max(copies.overlapped / link)
        + copies.pinned / link
        + copies.to_card / link.min(PAGEABLE_TO_CARD)
        + copies.to_host / PAGEABLE_TO_HOST
        + copies.weights_fetched * WEIGHT_HOOK
        + copies.within_host / HOST_MEMORY
        + copies.between_cards / (speeds.peer_link * LINK_EFFICIENCY)
}

/// Python launches operators while the card runs earlier ones, so the slower of the two sets the pace.
fn operators(speeds: Speeds, step: &Step, host: Host) -> f64 {
    let (mut total, mut launching, mut running, mut queued) = (0.0, 0.0, 0.0, 0);
    for tensor in &step.tensors {
        if tensor.is_new() && matches!(tensor.phase, Phase::Forward | Phase::Recompute | Phase::Backward) {
            launching += tensor.work.runs * tensor.work.launches * host.launch();
            running += kernel(speeds, tensor);
            queued += 1;
        }
        if queued == QUEUED_OPERATORS {
            total += f64::max(launching, running);
            (launching, running, queued) = (0.0, 0.0, 0);
        }
    }
    total + f64::max(launching, running)
}

/// The card's time for all the runs of the operator that makes this tensor.
fn kernel(speeds: Speeds, tensor: &Tensor) -> f64 {
    let (work, dtype) = (tensor.work, tensor.dtype.unwrap_or(Dtype::FLOAT32));
    let made = tensor.bytes as f64 * (1.0 + work.temporaries);
    let bytes = made * (1.0 + READS) + (work.weights * dtype.size()) as f64;
    let mut each_run = KERNEL_START + bytes / (speeds.memory * MEMORY_EFFICIENCY);
    if tensor.operator.name == "group_norm" && !tensor.operator.is_cast && tensor.dims.len() > 2 {
        each_run += tensor.dims[1..].iter().product::<u64>() as f64 * GROUP_NORM_LATENCY;
    }
    // By default PyTorch lets cuDNN use TF32, and not cuBLAS.
    let rate = match () {
        _ if work.flops == 0.0 || dtype.is_half() => speeds.half,
        _ if tensor.operator.is_convolution() => speeds.tf32,
        _ => speeds.float32,
    };
    work.runs * each_run + work.flops / (rate * PRODUCT_EFFICIENCY)
}

/// An optimizer works in place, so its operators make few tensors. It reads each gradient, and reads and writes each
/// weight and its state.
fn optimizer(speeds: Speeds, step: &Step) -> f64 {
    if step.backward.is_none() {
        return 0.0;
    }
    let gradients = step.bytes(|tensor| tensor.role == Role::Gradient && tensor.outlives_step());
    // DDP's buckets may be the gradients themselves.
    let gradients = gradients.max(step.bytes(|tensor| tensor.is(Label::Buckets) && tensor.outlives_step()));
    let state = step.bytes(|tensor| tensor.role == Role::OptimizerState);
    let temporaries = step.bytes(Tensor::is_optimizers_temporary).min(gradients);
    let bytes = 3.0 * gradients as f64 + 2.0 * state as f64 + PASSES_OVER_TEMPORARIES * temporaries as f64;
    bytes / (speeds.memory * MEMORY_EFFICIENCY)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::changes::Replay;
    use crate::changes::smaller_batch::SmallerBatch;
    use crate::step::Fraction;
    use crate::testing::{Network, slowdown_with};

    #[test]
    fn a_product_takes_its_arithmetic_and_its_gradients_twice_that() {
        let (_, steps) = Network::default().build();
        let flops = |phase| -> f64 {
            steps[0].tensors.iter().filter(|t| t.phase == phase).map(|t| t.work.flops).sum()
        };
        let forward = 4.0 * 2.0 * 4096.0 * 512.0 * 512.0;
        assert_eq!([flops(Phase::Forward), flops(Phase::Backward)], [forward, 2.0 * forward]);
    }

    #[test]
    fn parts_cost_little_until_python_cannot_keep_up() {
        let (job, steps) = Network::default().build();
        let degrees = SmallerBatch::find(&job, &steps);
        let slowdowns: Vec<f64> = degrees.iter().map(|it| slowdown_with(it, &job, &steps)).collect();
        assert!(slowdowns.is_sorted() && slowdowns[0] < 1.2 && slowdowns[5] > 4.0, "{slowdowns:?}");
    }

    #[test]
    fn a_copy_costs_most_to_pageable_memory_and_nothing_behind_other_work() {
        let (job, mut steps) = Network::default().build();
        steps[0].scale(Fraction { times: 100, over: 1 }, |tensor| tensor.per_sample);
        let (none, bytes) = (Copies::default(), 1e6);
        let times = [
            none,
            Copies { overlapped: bytes, ..none },
            Copies { pinned: bytes, ..none },
            Copies { to_card: bytes, ..none },
            Copies { to_host: bytes, ..none },
        ]
        .map(|copies| seconds(&job, &Step { copies, ..steps[0].clone() }, Host::Fast));
        assert!(times[0] == times[1] && times[1..].is_sorted_by(|a, b| a < b), "{times:?}");
    }
}
