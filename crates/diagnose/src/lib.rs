//! Turns evidence into findings. Everything here is a pure function of it.
//!
//! Each kind has one file in `kinds`, with its check, its wording, its fix and its manual page.

mod case;
mod echoes;
mod edit;
mod expected;
mod failure;
mod keeper;
mod kinds;
mod leak;
pub mod postmortem;
mod trend;

use std::cmp::Reverse;

use vramscope_ledger::Ledger;
use vramscope_ledger::nodes::Layout;
use vramscope_report::{Finding, MIB, Report};

use crate::case::Case;

/// Growth or waste below this is no alarm.
const WORTH_AN_ALARM: u64 = 32 * MIB;
const NOTES_KEPT: usize = 5;

/// The verdict on one job. Each ledger is one machine's part of it.
pub fn report(ledgers: &[Ledger]) -> Report {
    let layout = Layout::of(ledgers);
    Report { findings: findings_across(ledgers, &layout), ..layout.summary(ledgers) }
}

/// Most important first.
pub fn findings(ledgers: &[Ledger]) -> Vec<Finding> {
    findings_across(ledgers, &Layout::of(ledgers))
}

fn findings_across(ledgers: &[Ledger], layout: &Layout) -> Vec<Finding> {
    let cases: Vec<Case> = ledgers.iter().map(Case::new).collect();
    let mut by_machine: Vec<Vec<Finding>> = cases.iter().map(on_one_machine).collect();
    if let Some((machine, imbalance)) = kinds::rank_imbalance::check(&cases, &by_machine) {
        by_machine[machine].push(imbalance);
    }
    for (machine, findings) in by_machine.iter_mut().enumerate() {
        findings
            .iter_mut()
            .for_each(|finding| echoes::attribute(finding, &ledgers[machine], layout.node(machine)));
    }
    let mut findings: Vec<Finding> = by_machine.into_iter().flatten().collect();
    findings.sort_by_key(|finding| Reverse((finding.severity, finding.figures.is_some(), finding.bytes)));
    let mut findings = echoes::fold(findings);
    findings.truncate(findings.iter().filter(|finding| finding.is_alarm()).count() + NOTES_KEPT);
    findings
}

fn on_one_machine(case: &Case) -> Vec<Finding> {
    use kinds::*;
    let leaks = leak::find(case);
    let mut findings: Vec<Finding> = leaks.iter().map(|leak| leak::diagnose(case, leak)).collect();
    findings.extend(stray_context::check(case));
    findings.extend(ipc_producer_exit::check(case));
    findings.extend(outside_allocator::check(case));
    findings.extend(host_growth::check(case));
    // These describe tensors that a finding above may already have explained.
    for check in [
        reference_cycle::check,
        leak::standing,
        stale_reference::check,
        grad_in_eval::check,
        fragmentation::check,
    ] {
        let unexplained: Vec<Finding> =
            check(case).into_iter().filter(|new| !findings.iter().any(|old| explains(old, new))).collect();
        findings.extend(unexplained);
    }
    failure::explain(case, &mut findings);
    findings
}

/// Whether `new` is likely the same memory as `old`, seen from another side.
fn explains(old: &Finding, new: &Finding) -> bool {
    // A snapshot is of one process, and has no PID.
    let same_process = old.device == new.device
        && (old.pids.is_empty() || old.pids.iter().any(|pid| new.pids.contains(pid)));
    let same_place = |at: &vramscope_report::Location| {
        new.locations.iter().any(|other| (&at.file, at.line) == (&other.file, other.line))
    };
    same_process && old.is_alarm() && old.locations.iter().any(same_place)
}
