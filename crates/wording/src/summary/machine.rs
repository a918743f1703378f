//! One machine's part of a report.

use std::collections::BTreeMap;

use vramscope_report::{Bytes, DeviceUse, Job, LineUse, ProcessReport, Report, Role};
use vramscope_wire::Space;

use vramscope_ledger::{Account, DeviceState, Heap, HeapKind, Ledger, Process};

use super::rows::device_report;

pub const LINES_KEPT: usize = 20;

/// Everything but the findings.
pub fn of_machine(ledger: &Ledger) -> Report {
    let mut devices: Vec<(usize, &DeviceState)> =
        ledger.devices.iter().enumerate().filter(|(_, d)| d.was_used()).collect();
    devices.sort_by_key(|(_, device)| device.device);
    let mut notices = ledger.notices.clone();
    if ledger.dropped_events() > 0 {
        let count = vramscope_report::Count(ledger.dropped_events());
        notices.push(format!("{count} events were dropped, so figures are approximate"));
    }
    notices.extend(sleep_notice(ledger));
    Report {
        dropped_events: ledger.dropped_events(),
        approximate: ledger.dropped_events() > 0 || ledger.has_uncounted_gap,
        processes: ledger.processes.iter().map(|process| process_report(ledger, process)).collect(),
        devices: devices.into_iter().map(|(index, device)| device_report(ledger, index, device)).collect(),
        notices,
        job: ledger.job.as_ref().map(|job| Job {
            command: job.command.clone(),
            seconds: ledger.now.seconds(),
            exit_status: ledger.exit_status,
            signal: ledger.fatal_signal.clone(),
        }),
        ..Report::default()
    }
}

/// Without it, PyTorch's figures would seem to pass the driver's.
fn sleep_notice(ledger: &Ledger) -> Option<String> {
    let sleeps = ledger.processes.iter().flat_map(|process| {
        process
            .driver
            .remainders
            .iter()
            .map(move |(&device, remainder)| (remainder.peak_asleep, device, process))
    });
    let (bytes, device, process) =
        sleeps.filter(|(bytes, ..)| *bytes > 0).max_by_key(|(bytes, ..)| *bytes)?;
    Some(format!(
        "up to {} of {}'s memory on {} was asleep at times: PyTorch counted it, but its pages were unmapped",
        Bytes(bytes),
        ledger.role_of(process),
        ledger.devices[device].device
    ))
}

fn process_report(ledger: &Ledger, process: &Process) -> ProcessReport {
    let use_of = |heap: &Heap| {
        let beside = |wanted: fn(HeapKind) -> bool| {
            process.heaps.iter().filter(move |other| other.device == heap.device && wanted(other.kind))
        };
        let on_cpu = heap.kind == HeapKind::Tensors(Space::Cpu);
        DeviceUse {
            device: ledger.device_of(heap).device,
            allocations: heap.allocations,
            frees: heap.frees,
            peak_allocated_bytes: heap.peak,
            allocated_bytes: heap.live,
            reserved_bytes: if on_cpu { heap.live } else { heap.reserved },
            peak_reserved_bytes: if on_cpu { heap.peak } else { heap.peak_reserved },
            imported_bytes: beside(|kind| matches!(kind, HeapKind::Imported(_))).map(|heap| heap.live).sum(),
            peak_shared_bytes: beside(|kind| kind == HeapKind::Tensors(Space::Shared))
                .map(|heap| heap.peak)
                .sum(),
            peak_pinned_bytes: beside(|kind| kind == HeapKind::Pinned).map(|heap| heap.peak).sum(),
            peak_managed_bytes: beside(|kind| matches!(kind, HeapKind::Managed(_)))
                .map(|heap| heap.peak)
                .sum(),
            peak_lines: lines(ledger, LINES_KEPT, heap, &heap.accounts_at_peak()),
            phases: Vec::new(),
            capacity: Default::default(),
        }
    };
    let mut used: Vec<usize> = process
        .heaps
        .iter()
        .map(|heap| heap.device)
        .chain(process.driver.remainders.keys().copied())
        .collect();
    used.sort_by_key(|&device| ledger.devices[device].device);
    used.dedup();
    let on = |device: usize| match process.tensors_on(device) {
        Some(heap) => use_of(heap),
        None => use_of(&Heap::new(HeapKind::Pinned, device)),
    };
    ProcessReport {
        pid: process.about.pid,
        role: ledger.role_of(process),
        rank: ledger.rank_of(process),
        is_loader_worker: process.is_loader_worker(),
        host: ledger.host(),
        node: None,
        running: ledger.is_running() && process.ended.is_none(),
        steps: process.steps(&ledger.code),
        optimizer_steps: Some(process.optimizer_steps).filter(|&steps| steps > 0),
        censuses: process.census.count,
        partial_censuses: process.census.partial_count,
        census_seconds: process.census.pause_micros as f64 / 1e6,
        longest_census_seconds: process.census.longest_pause_micros as f64 / 1e6,
        devices: used.into_iter().map(on).collect(),
    }
}

/// Accounts merged by role and by the line that they are blamed on, largest first. Those after the first
/// `kept` are summed by role alone.
pub fn lines(ledger: &Ledger, kept: usize, heap: &Heap, accounts: &[Account]) -> Vec<LineUse> {
    let mut merged = BTreeMap::<_, u64>::new();
    for account in accounts {
        let site = &heap.sites[account.site as usize];
        *merged.entry((ledger.code.blame(site.stack), account.role, site.earlier.as_ref())).or_default() +=
            account.bytes;
    }
    let mut merged: Vec<_> = merged.into_iter().collect();
    merged.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
    let mut rest = BTreeMap::<Role, u64>::new();
    for ((_, role, _), bytes) in merged.split_off(merged.len().min(kept)) {
        *rest.entry(role).or_default() += bytes;
    }
    let named = merged.into_iter().map(|((place, role, holder), bytes)| LineUse {
        earlier_holder: holder.cloned(),
        location: place.map(|p| ledger.code.location(p)),
        role,
        bytes,
    });
    named
        .chain(rest.into_iter().map(|(role, bytes)| LineUse {
            location: None,
            earlier_holder: None,
            role,
            bytes,
        }))
        .collect()
}
