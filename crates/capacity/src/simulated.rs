//! The room that a simulated job has. No allocation fails on a simulated card, so there is no failure to take it from.

use vramscope_ledger::Ledger;
use vramscope_report::{Fit, GpuNeed};

use crate::{Analysis, Fraction, Room};

/// The fullest process of a GPU, with its index among all processes, and the room that it has.
pub fn analyse<'a>(ledgers: &'a [Ledger], fit: &Fit, gpu: &GpuNeed) -> Option<(usize, Analysis<'a>, Room)> {
    let recorded =
        ledgers.iter().flat_map(|ledger| ledger.processes.iter().map(move |process| (ledger, process)));
    let heaps = recorded.enumerate().filter_map(|(index, (ledger, process))| {
        let heap = process
            .heaps
            .iter()
            .position(|it| it.is_tensors() && ledger.device_of(it).device == gpu.device)?;
        Some((index, ledger, process, heap))
    });
    let (index, ledger, process, heap) =
        heaps.min_by_key(|(.., it, heap)| std::cmp::Reverse(it.heaps[*heap].peak))?;
    let analysis = Analysis::new(ledger, process, heap, None);
    let tensors = analysis.tensor_bytes();
    let rest = fit.need_on(gpu).saturating_sub(tensors);
    let most_cache = process.heaps[heap].peak_reserved.saturating_sub(tensors);
    let cache = rest.saturating_sub(gpu.estimated_bytes).min(most_cache);
    let room = Room {
        available: fit.total_bytes,
        overhead: rest - cache,
        cache: Fraction { times: cache, over: tensors.max(1) },
        // The need of a job that fits has its cache in it, and that can be given back.
        slack: if fit.verdict.has_room() { 0 } else { fit.margin_bytes },
    };
    Some((index, analysis, room))
}
