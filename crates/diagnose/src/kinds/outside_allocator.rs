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

use vramscope_ledger::{Climb, Heap, HeapKind, Process, Site};
use vramscope_report::{Bytes, Finding, Kind, MIB, Severity};

use crate::case::{Case, alarm_if, distinct, pids};
use crate::growth::rate::{self, forecast, pace};
use crate::growth::trend::{Course, Trend};
use crate::scene::Scene;

const WORTH_A_NOTE: u64 = 8 * MIB;

pub fn check(case: &Case) -> Vec<Finding> {
    let mut findings = Vec::new();
    for process in &case.ledger.processes {
        for heap in process
            .heaps
            .iter()
            .filter(|heap| matches!(heap.kind, HeapKind::Libraries(_) | HeapKind::Managed(_)))
        {
            let mut by_library = BTreeMap::<&str, Vec<(&Site, Trend)>>::new();
            for site in &heap.sites {
                if let (Some(library), Some(trend)) =
                    (&site.library, still_growing(&site.climb, site.series.highest(), process))
                {
                    by_library.entry(library).or_default().push((site, trend));
                }
            }
            for (library, sites) in by_library {
                let bytes = sites.iter().map(|(_, trend)| trend.bytes).sum();
                let Some((site, trend)) = sites.into_iter().max_by_key(|(_, trend)| trend.bytes) else {
                    continue;
                };
                let finding = growing(
                    case,
                    process,
                    heap,
                    &Trend { bytes, ..trend },
                    &format!("belongs to {library}, outside PyTorch's allocator"),
                );
                let locations = distinct([
                    case.blame(site.stack, format!("{library} allocates here")),
                    case.caller(site.stack),
                ]);
                findings.push(Finding { locations, fix: Some(fix(library)), ..finding });
            }
        }
        for (&device, remainder) in process.driver.remainders.iter().filter(|_| process.dropped == 0) {
            let climb = Climb::of_series(&remainder.unexplained_series, &process.clock, 1);
            let trend = still_growing(&climb, remainder.unexplained_series.highest(), process);
            if let Some((heap, trend)) = process.tensors_on(device).zip(trend) {
                let finding =
                    growing(case, process, heap, &trend, "was taken by no call that vramscope sees");
                findings.push(Finding { fix: Some(UNSEEN.into()), ..finding });
            }
        }
    }
    findings.retain(|finding| finding.bytes >= Some(WORTH_A_NOTE));
    findings
}

fn still_growing<'a>(climb: &'a Climb, highest: u64, process: &Process) -> Option<Trend<'a>> {
    Trend::of(climb, highest, process).filter(|trend| trend.course == Course::Growing)
}

const UNSEEN: &str = "look for driver objects that are made each step and never destroyed: CUDA graphs, streams, events, compiled kernels, \
                      or video and graphics buffers";

fn growing(case: &Case, process: &Process, heap: &Heap, trend: &Trend, what: &str) -> Finding {
    let (device, growth) = (case.device(heap), rate::of(case, process, heap, trend, trend.bytes));
    let summary =
        format!("{} on {device}{} {what}{}", Bytes(trend.bytes), case.in_whom(&[process]), pace(&growth));
    Finding {
        device: Some(device),
        bytes: Some(trend.bytes),
        details: forecast(device, &growth).into_iter().collect(),
        growth: Some(growth),
        saves_bytes: Some(trend.bytes),
        pids: pids(&[process]),
        ..Finding::new(
            Kind::OutsideAllocator,
            alarm_if(trend.established, trend.bytes, Severity::Error),
            summary,
        )
    }
}

/// (parts of a library's file name, its cure)
const CURES: [(&[&str], &str); 5] = [
    (
        &["cufft"],
        "cuFFT keeps a plan for each shape: pad to one length or a few (the n= argument), or lower torch.backends.cuda.cufft_plan_cache.max_size",
    ),
    (
        &["nccl"],
        "each process group has buffers of its own: make groups once and reuse them, or call destroy_process_group(group) on each",
    ),
    (
        &["cublas", "cudnn"],
        "each thread gets a handle with memory of its own: reuse a few threads in place of starting new ones",
    ),
    (
        &["cupy", "runtime.cpython"],
        "drop the arrays that are no longer needed, and call cupy.get_default_memory_pool().free_all_blocks()",
    ),
    (&["xla", "jax"], "set XLA_PYTHON_CLIENT_PREALLOCATE=false, or lower XLA_PYTHON_CLIENT_MEM_FRACTION"),
];

fn fix(library: &str) -> String {
    match CURES.iter().find(|(parts, _)| parts.iter().any(|part| library.to_lowercase().contains(part))) {
        Some(&(_, cure)) => cure.into(),
        None => format!(
            "free or reuse what this line takes through {library}; nothing in PyTorch can give it back"
        ),
    }
}

pub fn at_failure(case: &Case, scene: &Scene) -> Finding {
    let bytes = scene.own.libraries.values().sum::<u64>() + scene.own.unexplained;
    let largest = scene
        .own
        .libraries
        .iter()
        .max_by_key(|(_, bytes)| **bytes)
        .filter(|(_, bytes)| **bytes > scene.own.unexplained);
    let Some((library, _)) = largest else {
        let why = format!(
            " while it held {} outside PyTorch's allocator, through calls that vramscope does not see",
            Bytes(bytes)
        );
        return Finding {
            fix: Some(UNSEEN.into()),
            ..scene.finding(case, Kind::OutsideAllocator, &why, bytes)
        };
    };
    let why =
        format!(" while it held {} outside PyTorch's allocator, most of it through {library}", Bytes(bytes));
    let finding = scene.finding(case, Kind::OutsideAllocator, &why, bytes);
    let sites = scene
        .process
        .heaps
        .iter()
        .flat_map(|heap| &heap.sites)
        .filter(|site| site.library.as_ref() == Some(library));
    let taken = sites
        .max_by_key(|site| site.series.highest())
        .and_then(|site| case.blame(site.stack, format!("{library} allocates here")));
    Finding { locations: distinct([taken, scene.location(case)]), fix: Some(fix(library)), ..finding }
}
