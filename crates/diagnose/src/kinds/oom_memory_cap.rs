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
use crate::scene::Scene;

pub fn finding(case: &Case, scene: &Scene) -> Finding {
    let finding = oom_capacity::breakdown(case, scene, Kind::OomMemoryCap, "its memory cap allows");
    let settings =
        case.sources.values().flat_map(|source| source.strings_with("per_process_memory_fraction:"));
    let set = case.only(
        case.calls("set_per_process_memory_fraction").into_iter().map(|call| call.node).chain(settings),
        "the cap is set here",
    );
    let settings = scene.process.allocator.settings.as_ref();
    let how = match settings.filter(|settings| settings.value.contains("per_process_memory_fraction")) {
        Some(settings) => format!("per_process_memory_fraction in {}", settings.variable),
        None => "set_per_process_memory_fraction".into(),
    };
    let free = scene.free.unwrap_or(0);
    let raise = match scene.needs() <= scene.failure.reserved + free {
        true => format!("Or raise the cap ({how}): {} had {} free", scene.device, Bytes(free)),
        false => {
            format!("Raising the cap ({how}) is not enough: {} had only {} free", scene.device, Bytes(free))
        }
    };
    Finding {
        locations: inserted(&finding.locations, 2, set),
        fix: finding.fix.as_ref().map(|fix| format!("{fix}. {raise}")),
        ..finding
    }
}
