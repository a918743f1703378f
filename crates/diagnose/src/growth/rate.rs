//! How fast memory grows, and when that fills the device.

use vramscope_ledger::{Heap, Process};
use vramscope_report::Growth;

use super::trend::Trend;
use crate::case::Case;

/// `bytes` is the whole of the growth of which `trend` is the largest part.
pub fn of(case: &Case, process: &Process, heap: &Heap, trend: &Trend, bytes: u64) -> Growth {
    // The marks span one rise fewer than the bytes do.
    let whole = (trend.run.rises + 1) as f64 / trend.run.rises as f64;
    let steps = match trend.backwards() {
        0 | 1 if trend.run.rises_with_passes > 1 => trend.run.rises_with_passes as f64,
        0 | 1 => (trend.top.iteration - trend.start.iteration) as f64,
        passes => {
            let steps = process.steps(&case.ledger.code).unwrap_or(process.backwards);
            passes as f64 * steps as f64 / process.backwards.max(passes) as f64
        }
    };
    let per = |units: f64| (units > 0.0).then(|| bytes as f64 / (units * whole));
    let (bytes_per_step, bytes_per_second) = (per(steps), per(trend.seconds()));
    let device = case.ledger.device_of(heap);
    // The idle cache is room too.
    let room = device.total.map(|total| {
        (total.saturating_sub(device.peak.split.used) + heap.peak_reserved.saturating_sub(heap.peak)) as f64
    });
    let until_full = |rate: Option<f64>| Some(room.filter(|_| process.failures.is_empty())? / rate?);
    // Gradients that are freed as the model dies look like one step.
    let has_stepped = process.optimizer_steps > 1;
    let accumulated = process.passes_per_optimizer_step().filter(|_| trend.backwards() > 1 && has_stepped);
    Growth {
        bytes_per_step,
        bytes_per_optimizer_step: accumulated.and_then(|passes| per(trend.backwards() as f64 / passes)),
        bytes_per_second,
        steps_until_full: until_full(bytes_per_step).map(|steps| steps as u64),
        seconds_until_full: until_full(bytes_per_second),
    }
}
