//! What `vramscope top` sees, with this process picked out.

use pyo3::prelude::*;
use serde_json::{Value, json};
use vramscope_report::Bytes;
use vramscope_report::render::Style;
use vramscope_top::{GpuUse, Mark, Observer, ProcessUse};

use crate::cuda::{self, Allocator};
use crate::page::Page;

#[pyfunction]
pub fn usage(py: Python<'_>) -> String {
    let allocators = cuda::ordinals(py).into_iter().filter_map(|ordinal| cuda::allocator(py, ordinal));
    let allocators: Vec<_> = allocators.map(|allocator| (cuda::uuid(allocator.ordinal), allocator)).collect();
    let snapshot = py.detach(|| Observer::default().snapshot());
    let allocator_on = |gpu: &GpuUse| {
        let digits = gpu.uuid.as_ref()?.strip_prefix("GPU-")?.replace('-', "");
        allocators.iter().find(|(uuid, _)| uuid.as_ref() == Some(&digits)).map(|&(_, allocator)| allocator)
    };
    let mut page = Page::default();
    page.verbatim(&vramscope_top::text(&snapshot, &Style::default()));
    let this = format!("This process, pid {},", std::process::id());
    for &(_, Allocator { ordinal, allocated, reserved }) in &allocators {
        let gpu = snapshot
            .devices
            .iter()
            .find(|gpu| allocator_on(gpu).is_some_and(|found| found.ordinal == ordinal));
        let place =
            gpu.map_or(cuda::name(ordinal), |gpu| format!("{} (its {})", gpu.device, cuda::name(ordinal)));
        let idle = Bytes(reserved.saturating_sub(allocated));
        page.sentence(&format!(
            "{this} has {} of tensors and {idle} of idle cache on {place}.",
            Bytes(allocated)
        ));
    }
    if allocators.is_empty() && !snapshot.devices.iter().flat_map(|gpu| &gpu.processes).any(is_this) {
        page.sentence(&format!("{this} is listed on no GPU."));
    }
    let gpus: Vec<Value> = snapshot.devices.iter().map(|gpu| describe(gpu, allocator_on(gpu))).collect();
    page.with(json!({"gpus": gpus, "notices": snapshot.notices}))
}

fn is_this(process: &ProcessUse) -> bool {
    process.pid == std::process::id() && !process.marks.contains(&Mark::NotVisible)
}

fn describe(gpu: &GpuUse, allocator: Option<Allocator>) -> Value {
    let process = |process: &ProcessUse| {
        json!({
            "pid": process.pid,
            "name": process.name,
            "role": process.role,
            "bytes": process.bytes,
            "marks": process.marks,
            "is_this_process": is_this(process),
        })
    };
    json!({
        "device": gpu.device,
        "name": gpu.name,
        "total_bytes": gpu.total_bytes,
        "used_bytes": gpu.used_bytes,
        "free_bytes": gpu.free_bytes,
        "processes": gpu.processes.iter().map(process).collect::<Vec<_>>(),
        "torch_device": allocator.map(|allocator| cuda::name(allocator.ordinal)),
        "allocated_bytes": allocator.map(|allocator| allocator.allocated),
        "reserved_bytes": allocator.map(|allocator| allocator.reserved),
    })
}
