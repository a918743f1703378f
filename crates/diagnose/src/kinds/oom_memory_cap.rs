//! The allocator refused a request that the GPU had room for, because of a cap.
//!
//! `torch.cuda.set_per_process_memory_fraction`, or `per_process_memory_fraction` in the allocator's
//! settings, limits what the allocator may reserve. Several PyTorch releases do not mention the cap in
//! their message. vramscope knows of it because the allocator failed without asking the driver.
//!
//! Raise the cap, or use less: the finding lists what was live, as [`oom-capacity`](oom-capacity.md) does.

use vramscope_report::{Bytes, Finding, Kind};

use super::oom_capacity;
use crate::case::{Case, inserted};
use crate::failure::Scene;

pub fn check(case: &Case, scene: &Scene) -> Option<Finding> {
    let free = scene.free.filter(|&free| scene.failure.oom.capped && free >= scene.requested)?;
    let cap = scene.cap.map_or("its memory cap".into(), |cap| format!("its cap of {}", Bytes(cap)));
    let finding = oom_capacity::breakdown(case, scene, Kind::OomMemoryCap, &format!(" under {cap}"));
    let settings =
        case.sources.values().flat_map(|source| source.strings_with("per_process_memory_fraction:"));
    let set = case.only(
        case.calls("set_per_process_memory_fraction").into_iter().map(|call| call.node).chain(settings),
        "the cap is set here",
    );
    let how = match set.as_ref().and_then(|set| set.source.as_ref()) {
        Some(line) if line.contains("set_per_process") => "set_per_process_memory_fraction",
        _ => "set_per_process_memory_fraction, or per_process_memory_fraction in PYTORCH_CUDA_ALLOC_CONF",
    };
    let raise = format!("Or raise the cap ({how}): {} had {} free", scene.device, Bytes(free));
    Some(Finding {
        locations: inserted(&finding.locations, 2, set),
        fix: finding.fix.as_ref().map(|fix| format!("{fix}. {raise}")),
        ..finding
    })
}
