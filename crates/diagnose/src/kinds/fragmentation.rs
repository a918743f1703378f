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
//! failed would have fitted without it. Twice the peak is a note, and under 128 MiB of waste is passed over.
//! An idle cache by itself is no fault.

use vramscope_ledger::{Heap, HeapKind, Process};
use vramscope_report::{Bytes, Finding, Kind, Location, MIB, Severity};
use vramscope_wire::Space;
use vramscope_wire::allocator::Settings;

use crate::case::{Case, alarm_if, distinct, pids};
use crate::scene::Scene;
use crate::thresholds::is_half_or_more;

/// For evidence that does not show which variable the job reads.
pub const SET_EXPANDABLE: &str = "add expandable_segments:True to PYTORCH_ALLOC_CONF (to PYTORCH_CUDA_ALLOC_CONF if you \
                                  set that, or if PyTorch is older than 2.10)";
const WORTH_MENTIONING: u64 = 128 * MIB;
/// Reserved memory, in times the peak of live memory.
const LEAST_TIMES: f64 = 1.5;
const TIMES_FOR_A_NOTE: f64 = 2.0;
const TIMES_IF_CLIMBING: f64 = 2.5;
const TIMES_IF_LEVEL: f64 = 6.0;
/// It still climbs if the run's second half has this many rises, which add one part in this many of it.
const LATE_RISES: usize = 3;
const LATE_PART: u64 = 4;
/// Waste of one part in this many of the GPU is an alarm.
const OF_THE_CARD: u64 = 4;
/// A line is shown if it reserved one part in this many.
const WORTH_A_LINE: u64 = 8;

pub fn check(case: &Case) -> Vec<Finding> {
    case.tensor_heaps().filter_map(|(process, heap)| in_heap(case, process, heap)).collect()
}

fn in_heap(case: &Case, process: &Process, heap: &Heap) -> Option<Finding> {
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
        && heap.peak_reserved.saturating_sub(by_halfway) * LATE_PART >= heap.peak_reserved;
    let fills_the_card = case.ledger.device_of(heap).total.is_some_and(|total| wasted * OF_THE_CARD >= total);
    let is_alarming =
        fills_the_card || times_live >= if still_climbs { TIMES_IF_CLIMBING } else { TIMES_IF_LEVEL };
    if !is_alarming && times_live < TIMES_FOR_A_NOTE {
        return None;
    }
    // What was reserved before a snapshot's history may have been needed then, unless it is in splinters.
    let is_witnessed =
        is_half_or_more(heap.peak_reserved.saturating_sub(heap.first_reserved).max(heap.splinters), wasted);
    let when = if heap.first_reserved > 0 { "live in what the snapshot shows" } else { "ever live" };
    let summary = format!(
        "the allocator{} reserves {} on {}, though at most {} is {when}",
        case.in_whom(&[process]),
        Bytes(heap.peak_reserved),
        case.device(heap),
        Bytes(heap.peak)
    );
    Some(Finding {
        device: Some(case.device(heap)),
        bytes: Some(wasted),
        locations: reserving_lines(case, process, heap),
        fix: Some(fix(
            process,
            heap,
            wasted,
            "run the largest batch first, or pad to a few sizes, so that blocks are reused",
        )),
        pids: pids(&[process]),
        ..Finding::new(
            Kind::Fragmentation,
            alarm_if(is_alarming && is_witnessed, wasted, Severity::Warning),
            summary,
        )
    })
}

/// `otherwise` is the cure that needs no setting.
fn fix(process: &Process, heap: &Heap, wasted: u64, otherwise: &str) -> String {
    let allocator = &process.allocator;
    let streams = match heap.kind {
        HeapKind::Tensors(Space::Gpu(ordinal)) => allocator.by_stream(ordinal),
        _ => Vec::new(),
    };
    // One stream's cache would do for all, so the others' share is what the split costs.
    let (all, most) = (streams.iter().sum::<u64>(), streams.iter().copied().max().unwrap_or(0));
    let cost = (all - most) as f64 / all.max(1) as f64 * heap.peak_reserved as f64;
    if all > 0 && is_half_or_more(cost as u64, wasted) {
        return format!(
            "the cache is split among {} CUDA streams, and none can use another's blocks: make a few streams once \
             and reuse them, or call torch.cuda.empty_cache() when a stream's work is done",
            streams.len()
        );
    }
    if allocator.is_expandable {
        return format!("expandable segments are on already: {otherwise}");
    }
    let setting = match &allocator.settings {
        Some(Settings { variable, value, .. }) if value.is_empty() => {
            // A PyTorch that reads only the older name may be too old for the setting, and would refuse to start.
            let since = if variable.contains("CUDA") { " (PyTorch 2.1 or later)" } else { "" };
            format!("set {variable}=expandable_segments:True{since}")
        }
        Some(Settings { variable, .. }) => format!("add expandable_segments:True to {variable}"),
        None => SET_EXPANDABLE.into(),
    };
    let caveat = match process.sends.is_empty() {
        true => "",
        false => " (sending such tensors to other processes needs pidfd_getfd, which containers may refuse)",
    };
    format!("{setting}, which lets freed blocks join{caveat}; or {otherwise}")
}

fn segments<'a>(process: &'a Process, heap: &Heap) -> Option<&'a Heap> {
    let HeapKind::Tensors(Space::Gpu(ordinal)) = heap.kind else { return None };
    process.heap(HeapKind::Segments(ordinal))
}

fn reserving_lines(case: &Case, process: &Process, heap: &Heap) -> Vec<Location> {
    let Some(segments) = segments(process, heap) else { return Vec::new() };
    let mut accounts = segments.accounts_at_peak();
    accounts.retain(|account| account.bytes * WORTH_A_LINE >= segments.peak);
    accounts.sort_by_key(|account| {
        std::cmp::Reverse((segments.sites[account.site as usize].allocations, account.bytes))
    });
    let site = |account: &vramscope_ledger::Account| &segments.sites[account.site as usize];
    let lines = accounts.iter().take(2).map(|account| {
        let times = crate::case::counted(site(account).allocations, "time");
        case.blame(
            site(account).stack,
            format!("found no cached block to reuse {times}, and reserved {}", Bytes(account.bytes)),
        )
    });
    distinct(lines.chain([accounts.first().and_then(|account| case.caller(site(account).stack))]))
}

pub fn at_failure(case: &Case, scene: &Scene) -> Finding {
    let idle = scene.idle();
    let (why, cure) = match &scene.failure.oom.library {
        Some(library) => (
            format!(" while {} sat idle in PyTorch's cache, where {library} cannot use it", Bytes(idle)),
            "call torch.cuda.empty_cache() before this line, or make this call before the cache grows".into(),
        ),
        None => (
            format!(
                " with {} idle in its cache, in pieces too small for {}",
                Bytes(idle),
                Bytes(scene.requested)
            ),
            fix(
                scene.process,
                scene.heap,
                idle,
                "allocate the tensors that last before the large temporary ones",
            ),
        ),
    };
    let finding = scene.finding(case, Kind::Fragmentation, &why, idle);
    let locations =
        finding.locations.iter().take(1).cloned().chain(reserving_lines(case, scene.process, scene.heap));
    Finding { fix: Some(cure), locations: distinct(locations.map(Some).collect::<Vec<_>>()), ..finding }
}
