//! Other processes held the memory.
//!
//! The finding names the largest neighbour. If that is part of the job, it also says whether the
//! neighbour was using the memory or only caching it: PyTorch keeps freed blocks until
//! `torch.cuda.empty_cache()`, and one process cannot take from another's cache.
//!
//! ```python
//! train_round()
//! torch.cuda.empty_cache()  # before waiting for the next turn
//! ```
//!
//! For a job that is still running, `vramscope release --pid PID` does the same from outside.

use vramscope_ledger::{DeviceState, Neighbour};
use vramscope_report::{Bytes, Device, Finding, Kind};

use crate::case::{Case, distinct, pids};
use crate::scene::Scene;

/// A neighbour is asked to empty its cache if one part in this many of its memory is idle.
const IDLE_PART: u64 = 4;

pub fn finding(case: &Case, scene: &Scene) -> Finding {
    let others = scene.others();
    let split = &scene.failure.split;
    let recorded = scene.failure.neighbours.iter().max_by_key(|neighbour| neighbour.share.total());
    let stranger = split.others.iter().max_by_key(|other| other.bytes);
    let stranger_bytes = stranger.and_then(|other| other.bytes).unwrap_or(0);
    if let Some(neighbour) =
        recorded.filter(|neighbour| neighbour.share.total() >= stranger_bytes.max(split.hidden))
    {
        return recorded_neighbour(case, scene, neighbour);
    }
    let who = match stranger.filter(|_| stranger_bytes >= split.hidden) {
        Some(other) => format!(
            "{} (pid {}) held {}",
            other.name.as_deref().unwrap_or("another process"),
            other.pid,
            Bytes(stranger_bytes)
        ),
        None => format!("processes that cannot be seen from here held {}", Bytes(split.hidden)),
    };
    let mut finding =
        scene.finding(case, Kind::OomOtherProcesses, &format!(" on {} while {who}", scene.device), others);
    finding.details.push("that is not recorded, so whether it was using the memory is unknown".into());
    finding.fix = Some("use another GPU (CUDA_VISIBLE_DEVICES), or have that process end or let go; `vramscope top` shows whose it is".into());
    finding
}

/// NVML lists every GPU, whichever of them the job was given.
fn is_visible(scene: &Scene, device: &DeviceState) -> bool {
    let settings = scene.process.allocator.settings.as_ref();
    let Some(list) = settings.and_then(|settings| settings.visible_devices.as_ref()) else { return true };
    list.split(',').map(str::trim).any(|entry| match entry.parse() {
        Ok(index) => device.device == Device::Gpu(index),
        Err(_) => !entry.is_empty() && device.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(entry)),
    })
}

fn recorded_neighbour(case: &Case, scene: &Scene, neighbour: &Neighbour) -> Finding {
    let process = &case.ledger.processes[neighbour.share.process as usize];
    let (who, held) = (case.role(process), neighbour.share.total());
    let idle = neighbour.share.reserved.saturating_sub(neighbour.live);
    let all_idle: u64 =
        scene.failure.neighbours.iter().map(|other| other.share.reserved.saturating_sub(other.live)).sum();
    let heap = process.tensors_on(scene.heap.device);
    let filled = heap.and_then(|heap| {
        Some(
            heap.sites[heap.accounts_at_peak().iter().max_by_key(|account| account.bytes)?.site as usize]
                .stack,
        )
    });
    let are_ranks = [process, scene.process].iter().all(|process| case.ledger.rank_of(process).is_some());
    let is_spare = |device: &DeviceState| {
        device.total.is_some()
            && device.live == 0
            && device.device != scene.device
            && is_visible(scene, device)
    };
    let has_spare_gpu = case.ledger.devices.iter().any(is_spare);
    let (state, fix) = match () {
        _ if all_idle >= scene.shortfall() && idle * IDLE_PART >= held => (
            format!("{} of it idle in its cache", Bytes(idle)),
            format!("call torch.cuda.empty_cache() in {who} once its work is done, or let it exit; `vramscope release` does it for a running job"),
        ),
        _ if are_ranks && has_spare_gpu => (
            format!("{} of it in use", Bytes(neighbour.live)),
            "the ranks share one GPU while another is free: call torch.cuda.set_device(local_rank) first in each".into(),
        ),
        _ => (
            format!("{} of it in live tensors", Bytes(neighbour.live)),
            format!("run fewer processes on {} at once, or let {who} finish first, or give each a smaller batch", scene.device),
        ),
    };
    let finding = scene.finding(
        case,
        Kind::OomOtherProcesses,
        &format!(" on {} while {who} held {}, {state}", scene.device, Bytes(held)),
        scene.others(),
    );
    let theirs = [
        filled.and_then(|stack| case.blame(stack, format!("{who} took it here"))),
        filled.and_then(|stack| case.caller(stack)),
    ];
    Finding {
        locations: distinct(theirs.into_iter().chain([scene.location(case)])),
        fix: Some(fix),
        saves_bytes: Some(all_idle).filter(|&idle| idle >= scene.shortfall()),
        pids: pids(&[scene.process, process]),
        ..finding
    }
}
