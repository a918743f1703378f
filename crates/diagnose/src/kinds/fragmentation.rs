//! The allocator reserves far more than is ever live.
//!
//! PyTorch caches freed blocks, and cannot join two of them. If each request is a little larger than the
//! last, none can be reused. And a segment with one small live block in it cannot be given back, so a
//! large request can fail while plenty is idle.
//!
//! ```sh
//! PYTORCH_ALLOC_CONF=expandable_segments:True python train.py
//! ```
//!
//! Older releases read only `PYTORCH_CUDA_ALLOC_CONF`, and where that is set it replaces the new variable
//! whole, so the finding names the one that the job reads. It gives other advice where expandable segments
//! are on already, or where the cache is split among CUDA streams, which cannot use each other's blocks.
//!
//! It is reported when reserved memory is six times the peak of live memory, or two and a half times and
//! still climbing late in the run, or half as much again and wastes a quarter of the GPU. So it is when a job that
//! failed would have fitted without it, through the rest of its step or phase. Where that need is
//! only a lower bound, it has to fit with a tenth to spare. Twice the peak is a note, and under 128 MiB of waste is
//! passed over. An idle cache by itself is no fault.

use std::rc::Rc;

use vramscope_ledger::{Account, Heap, HeapKind, Process};
use vramscope_report::{MIB, Percent, Severity};
use vramscope_wire::Space;

use super::Evidence;
use crate::case::{Case, alarm_if};
use crate::finding::Finding;
use crate::lines::{Label, Line, in_order};
use crate::scene::Scene;
use crate::thresholds::is_half_or_more;

const WORTH_MENTIONING: u64 = 128 * MIB;
/// Reserved memory, in times the peak of live memory.
const LEAST_TIMES: f64 = 1.5;
const TIMES_FOR_A_NOTE: f64 = 2.0;
const TIMES_IF_CLIMBING: f64 = 2.5;
const TIMES_IF_LEVEL: f64 = 6.0;
/// It still grows if the run's second half has this many new highs, which add this much of it.
const LATE_RISES: usize = 3;
const LATE_GROWTH: Percent = Percent(25.0);
/// Waste of this much of the GPU is an alarm.
const OF_THE_CARD: Percent = Percent(25.0);
/// A line is shown if it reserved this much.
const WORTH_A_LINE: Percent = Percent(12.5);

pub struct Fragmentation<'a> {
    pub process: &'a Process,
    pub heap: &'a Heap,
    /// The number of CUDA streams, where their separate caches are most of the waste.
    pub streams: Option<usize>,
    /// The failure that it caused.
    pub scene: Option<Rc<Scene<'a>>>,
}

pub(crate) fn check<'a>(case: &'a Case<'a>) -> Vec<Finding<'a>> {
    case.tensor_heaps().filter_map(|(process, heap)| in_heap(case, process, heap)).collect()
}

fn in_heap<'a>(case: &'a Case<'a>, process: &'a Process, heap: &'a Heap) -> Option<Finding<'a>> {
    let wasted = heap.peak_reserved.saturating_sub(heap.peak);
    let times_live = heap.peak_reserved as f64 / heap.peak as f64;
    // After a gap the peak of live memory is too low.
    if wasted < WORTH_MENTIONING || times_live < LEAST_TIMES || process.dropped > 0 {
        return None;
    }
    let levels = heap.reserved_series.levels(&process.clock);
    let late_rises = levels[levels.len() / 2..].windows(2).filter(|pair| pair[1].high > pair[0].high).count();
    let by_halfway = levels.iter().take(levels.len() / 2 + 1).map(|level| level.high).max().unwrap_or(0);
    let still_climbs = late_rises >= LATE_RISES
        && LATE_GROWTH.is_reached(heap.peak_reserved.saturating_sub(by_halfway), heap.peak_reserved);
    let fills_the_card =
        case.ledger.device_of(heap).total.is_some_and(|total| OF_THE_CARD.is_reached(wasted, total));
    let is_alarming =
        fills_the_card || times_live >= if still_climbs { TIMES_IF_CLIMBING } else { TIMES_IF_LEVEL };
    if !is_alarming && times_live < TIMES_FOR_A_NOTE {
        return None;
    }
    // What was reserved before a snapshot's history may have been needed then, unless it lies between live blocks.
    let is_witnessed = is_half_or_more(
        heap.peak_reserved.saturating_sub(heap.first_reserved).max(heap.cache_between_blocks),
        wasted,
    );
    let severity = alarm_if(is_alarming && is_witnessed, wasted, Severity::Warning);
    let evidence =
        Fragmentation { process, heap, streams: split_streams(process, heap, wasted), scene: None };
    Some(Finding {
        bytes: Some(wasted),
        lines: reserving_lines(case, process, heap),
        processes: vec![process],
        ..Finding::new(case, Evidence::Fragmentation(evidence), severity, case.device(heap))
    })
}

fn split_streams(process: &Process, heap: &Heap, wasted: u64) -> Option<usize> {
    let HeapKind::Tensors(Space::Gpu(ordinal)) = heap.kind else { return None };
    let streams = process.allocator.by_stream(ordinal);
    // One stream's cache would do for all, so the others' share is what the split costs.
    let (all, most) = (streams.iter().sum::<u64>(), streams.iter().copied().max()?);
    let cost = (all - most) as f64 / all.max(1) as f64 * heap.peak_reserved as f64;
    (all > 0 && is_half_or_more(cost as u64, wasted)).then_some(streams.len())
}

fn segments<'a>(process: &'a Process, heap: &Heap) -> Option<&'a Heap> {
    let HeapKind::Tensors(Space::Gpu(ordinal)) = heap.kind else { return None };
    process.heap(HeapKind::Segments(ordinal))
}

fn reserving_lines<'a>(case: &Case<'a>, process: &Process, heap: &Heap) -> Vec<Line<'a>> {
    let Some(segments) = segments(process, heap) else { return Vec::new() };
    let site = |account: &Account| &segments.sites[account.site as usize];
    let mut accounts = segments.accounts_at_peak();
    accounts.retain(|account| WORTH_A_LINE.is_reached(account.bytes, segments.peak));
    accounts.sort_by_key(|account| std::cmp::Reverse((site(account).allocations, account.bytes)));
    let lines = accounts.iter().take(2).map(|account| {
        let label = Label::Reserves { times: site(account).allocations, bytes: account.bytes };
        Line::blamed(case, site(account).stack, label)
    });
    in_order(lines.chain([accounts.first().and_then(|account| Line::caller(case, site(account).stack))]))
}

pub(crate) fn at_failure<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>) -> Finding<'a> {
    let (process, heap, idle) = (scene.process, scene.heap, scene.idle());
    let streams = split_streams(process, heap, idle);
    let evidence =
        Evidence::Fragmentation(Fragmentation { process, heap, streams, scene: Some(scene.clone()) });
    let lines = scene.line(case).into_iter().chain(reserving_lines(case, process, heap));
    Finding { lines: in_order(lines.map(Some)), ..Finding::of_failure(case, scene, evidence, idle) }
}
