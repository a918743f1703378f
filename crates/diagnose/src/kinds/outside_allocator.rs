//! A library's own device memory grows.
//!
//! cuFFT's plans, NCCL's communicators, CuPy's pool and the like come straight from the driver.
//! `torch.cuda.memory_allocated()` does not show them, and `empty_cache()` does not free them.
//!
//! ```python
//! torch.fft.rfft(clip)            # a new plan for each length
//! torch.fft.rfft(clip, n=PADDED)  # one plan
//! ```
//!
//! It is reported when a library's memory, or memory that no event explains, is still growing at the end
//! of its loop, or is a fifth of the GPU or more when an allocation fails.

use std::collections::BTreeMap;
use std::rc::Rc;

use vramscope_ledger::{Heap, HeapKind, Process, Retention, Site};
use vramscope_report::{MIB, Severity};

use super::Evidence;
use crate::case::{Case, alarm_if};
use crate::finding::Finding;
use crate::growth::trend::{Course, Trend};
use crate::growth::{rate, trend_of};
use crate::lines::{Label, Line, in_order};
use crate::scene::Scene;

const WORTH_A_NOTE: u64 = 8 * MIB;

pub struct OutsideAllocator<'a> {
    /// The shared object that took most of it. Absent where no event explains the memory.
    pub library: Option<&'a str>,
    /// The failure that it caused. Without one, it is growing.
    pub scene: Option<Rc<Scene<'a>>>,
}

pub(crate) fn check<'a>(case: &'a Case<'a>) -> Vec<Finding<'a>> {
    let mut findings = Vec::new();
    for process in &case.ledger.processes {
        let is_a_librarys = |heap: &&Heap| matches!(heap.kind, HeapKind::Libraries(_) | HeapKind::Managed(_));
        for heap in process.heaps.iter().filter(is_a_librarys) {
            findings.extend(in_libraries(case, process, heap));
        }
        for (&device, remainder) in process.driver.remainders.iter().filter(|_| process.dropped == 0) {
            let retention = Retention::of_series(&remainder.unexplained_series, &process.clock, 1);
            let trend =
                Trend::of(&retention, remainder.unexplained_series.highest(), process).filter(is_growing);
            if let Some((heap, trend)) = process.tensors_on(device).zip(trend) {
                findings.push(growing(case, process, heap, &trend, None));
            }
        }
    }
    findings.retain(|finding| finding.bytes >= Some(WORTH_A_NOTE));
    findings
}

fn in_libraries<'a>(case: &'a Case<'a>, process: &'a Process, heap: &'a Heap) -> Vec<Finding<'a>> {
    let mut by_library = BTreeMap::<&str, Vec<(&Site, Trend)>>::new();
    for site in &heap.sites {
        let trend = trend_of(case, process, site).filter(is_growing);
        if let Some((library, trend)) = site.library.as_deref().zip(trend) {
            by_library.entry(library).or_default().push((site, trend));
        }
    }
    let findings = by_library.into_iter().filter_map(|(library, sites)| {
        let bytes = sites.iter().map(|(_, trend)| trend.bytes).sum();
        let (site, trend) = sites.into_iter().max_by_key(|(_, trend)| trend.bytes)?;
        let lines = [
            Line::blamed(case, site.stack, Label::LibraryAllocates(library)),
            Line::caller(case, site.stack),
        ];
        Some(Finding {
            lines: in_order(lines),
            ..growing(case, process, heap, &Trend { bytes, ..trend }, Some(library))
        })
    });
    findings.collect()
}

fn is_growing(trend: &Trend) -> bool {
    trend.course == Course::Growing
}

fn growing<'a>(
    case: &'a Case<'a>,
    process: &'a Process,
    heap: &Heap,
    trend: &Trend,
    library: Option<&'a str>,
) -> Finding<'a> {
    let evidence = Evidence::OutsideAllocator(OutsideAllocator { library, scene: None });
    Finding {
        bytes: Some(trend.bytes),
        saves_bytes: Some(trend.bytes),
        growth: Some(rate::of(case, process, heap, trend, trend.bytes)),
        processes: vec![process],
        ..Finding::new(
            case,
            evidence,
            alarm_if(trend.established, trend.bytes, Severity::Error),
            case.device(heap),
        )
    }
}

pub(crate) fn at_failure<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>) -> Finding<'a> {
    let own = scene.failure.split.shares.iter().filter(|share| share.process == scene.process.id);
    let largest = own.flat_map(|share| &share.libraries).max_by_key(|(_, bytes)| **bytes);
    let library = largest.filter(|(_, bytes)| **bytes > scene.own.unexplained).map(|(name, _)| name.as_str());
    let bytes = scene.own.libraries.values().sum::<u64>() + scene.own.unexplained;
    let evidence = Evidence::OutsideAllocator(OutsideAllocator { library, scene: Some(scene.clone()) });
    let mut finding = Finding::of_failure(case, scene, evidence, bytes);
    if let Some(library) = library {
        let sites = scene.process.heaps.iter().flat_map(|heap| &heap.sites);
        let site =
            sites.filter(|it| it.library.as_deref() == Some(library)).max_by_key(|it| it.series.highest());
        let taken = site.and_then(|site| Line::blamed(case, site.stack, Label::LibraryAllocates(library)));
        finding.lines = in_order([taken, scene.line(case)]);
    }
    finding
}
