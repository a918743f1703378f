//! The verdict on a whole job: every machine's findings, merged and put in order.

use std::cmp::Reverse;

use vramscope_capacity::Analysis;
use vramscope_ledger::Ledger;
use vramscope_ledger::nodes::Layout;
use vramscope_report::{Finding, Report};

use crate::case::Case;
use crate::{duplicates, kinds, rules, scene};

const NOTES_KEPT: usize = 5;

/// The verdict on one job. Each ledger is one machine's part of it.
pub fn report(ledgers: &[Ledger]) -> Report {
    let mut report = live_report(ledgers);
    let processes =
        ledgers.iter().flat_map(|ledger| ledger.processes.iter().map(move |process| (ledger, process)));
    for ((ledger, process), described) in processes.zip(&mut report.processes) {
        described.devices.iter_mut().for_each(|used| used.capacity.needs_allocated_bytes = Some(0));
        for (index, heap) in process.heaps.iter().enumerate().filter(|(_, heap)| heap.is_tensors()) {
            let device = ledger.device_of(heap).device;
            if let Some(used) = described.devices.iter_mut().find(|used| used.device == device) {
                let failure = process
                    .failures
                    .last()
                    .filter(|last| last.heap == index && scene::was_fatal(ledger, process, last));
                used.capacity = Analysis::new(ledger, process, index, failure).report();
            }
        }
    }
    report
}

/// The same without each process's parts and remedies, which take too long to be asked for every second.
pub fn live_report(ledgers: &[Ledger]) -> Report {
    let layout = Layout::of(ledgers);
    Report { findings: findings_across(ledgers, &layout), ..layout.summary(ledgers) }
}

/// Most important first.
pub fn findings(ledgers: &[Ledger]) -> Vec<Finding> {
    findings_across(ledgers, &Layout::of(ledgers))
}

fn findings_across(ledgers: &[Ledger], layout: &Layout) -> Vec<Finding> {
    let cases: Vec<Case> = ledgers.iter().map(Case::new).collect();
    let mut by_machine: Vec<Vec<Finding>> = cases.iter().map(rules::on_one_machine).collect();
    if let Some((machine, imbalance)) = kinds::rank_imbalance::check(&cases, &by_machine) {
        by_machine[machine].push(imbalance);
    }
    for (machine, findings) in by_machine.iter_mut().enumerate() {
        findings
            .iter_mut()
            .for_each(|finding| duplicates::attribute(finding, &ledgers[machine], layout.node(machine)));
    }
    let mut findings: Vec<Finding> = by_machine.into_iter().flatten().collect();
    findings.sort_by_key(|finding| Reverse((finding.severity, finding.figures.is_some(), finding.bytes)));
    let mut findings = duplicates::fold(findings);
    for finding in &mut findings {
        let doubt = finding.doubt.take();
        // A note is no fault, so nothing is edited for it.
        if !finding.is_alarm() {
            finding.details.splice(0..0, doubt);
            (finding.edits, finding.applicability) = Default::default();
        }
    }
    findings.truncate(findings.iter().filter(|finding| finding.is_alarm()).count() + NOTES_KEPT);
    findings
}
