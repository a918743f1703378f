//! Runs every rule on one machine's part of a job.

use std::collections::BTreeMap;

use vramscope_report::{Device, Severity};

use crate::case::{Case, alarm_if};
use crate::finding::Finding;
use crate::growth::leak::Leak;
use crate::kinds::*;
use crate::{failure, growth};

pub fn on_one_machine<'a>(case: &'a Case<'a>) -> Vec<Finding<'a>> {
    let mut findings: Vec<Finding> =
        growth::find(case).iter().filter_map(|leak| classify(case, leak)).collect();
    add_up_small_leaks(&mut findings);
    findings.extend(stray_context::check(case));
    findings.extend(ipc_producer_exit::check(case));
    findings.extend(outside_allocator::check(case));
    findings.extend(host_growth::check(case));
    // These describe tensors that a finding before them may already have explained.
    let later = [
        reference_cycle::check(case),
        exception_pins_frames::check(case),
        view_pins_storage::check(case),
        stale_reference::check(case),
        grad_in_eval::check(case),
        fragmentation::check(case),
        ipc_held::check(case),
    ];
    for mut new in later {
        new.retain(|new| !findings.iter().any(|old| explains(old, new)));
        findings.extend(new);
    }
    failure::explain(case, &mut findings);
    findings
}

/// Leaks that are each too small for an alarm fill a device as surely as one large leak does.
/// The largest of them become errors, until the rest together are too small as well.
fn add_up_small_leaks(findings: &mut [Finding]) {
    let is_only_small =
        |leak: &&mut Finding| !leak.is_alarm() && leak.doubt.is_none() && leak.growth.is_some();
    // A job on a GPU has far more of the host's memory to spare.
    let is_on_the_host = |leak: &&mut Finding| {
        leak.device == Device::Cpu && leak.processes.iter().any(|process| !process.driver.contexts.is_empty())
    };
    let mut small: Vec<&mut Finding> =
        findings.iter_mut().filter(|leak| is_only_small(leak) && !is_on_the_host(leak)).collect();
    small.sort_by_key(|leak| leak.bytes);
    let mut totals = BTreeMap::<Device, u64>::new();
    for leak in small {
        let total = totals.entry(leak.device).or_default();
        *total += leak.bytes.unwrap_or(0);
        leak.severity = alarm_if(true, *total, Severity::Error);
    }
}

/// The first kind that claims a leak decides whether it is a fault.
fn classify<'a>(case: &'a Case<'a>, leak: &Leak<'a>) -> Option<Finding<'a>> {
    match leak {
        _ if ipc_held::claims(leak) => Some(ipc_held::finding(case, leak)),
        _ if host_growth::claims(leak) => Some(host_growth::finding(case, leak)),
        _ if exception_pins_frames::claims(leak) => Some(exception_pins_frames::finding(case, leak)),
        _ if graph_retained::claims(case, leak) => graph_retained::finding(case, leak),
        _ if view_pins_storage::claims(leak) => view_pins_storage::finding(case, leak),
        _ => tensor_accumulation::finding(case, leak),
    }
}

/// Whether `new` is likely the same memory as `old`, seen from another side.
fn explains(old: &Finding, new: &Finding) -> bool {
    let same_process = old.device == new.device && new.processes.iter().any(|process| old.concerns(process));
    let same_line = old.lines.iter().any(|old| new.lines.iter().any(|new| new.position() == old.position()));
    // Memory from before an attach has no line.
    let same_holder = new.lines.is_empty() && new.holder.is_some() && new.holder == old.holder;
    same_process && old.is_alarm() && (same_holder || same_line)
}
