//! The findings of a whole job. One cause is one finding, however many machines show it.

use std::cmp::Reverse;

use vramscope_ledger::Process;
use vramscope_report::Affected;

use crate::case::Case;
use crate::finding::Finding;
use crate::kinds::rank_imbalance;
use crate::rules;

const NOTES_KEPT: usize = 5;

/// Most important first. Each case is one machine's part of the job.
pub fn findings<'a>(cases: &'a [Case<'a>]) -> Vec<Finding<'a>> {
    let mut findings: Vec<Finding> = cases.iter().flat_map(rules::on_one_machine).collect();
    findings.extend(rank_imbalance::check(cases, &findings));
    findings.sort_by_key(|finding| Reverse((finding.severity, finding.failure.is_some(), finding.bytes)));
    let mut findings = merge(findings);
    // A note is no fault, so nothing is edited for it.
    findings.iter_mut().filter(|finding| !finding.is_alarm()).for_each(|finding| finding.patch = None);
    findings.truncate(findings.iter().filter(|finding| finding.is_alarm()).count() + NOTES_KEPT);
    findings
}

/// A finding's processes, in terms that hold across nodes. PIDs alone do not.
pub fn affected(finding: &Finding) -> Vec<Affected> {
    let (ledger, node) = (finding.case.ledger, finding.case.node.map(|node| node.node));
    let describe =
        |process: &Process| Affected { node, rank: ledger.rank_of(process), pid: process.about.pid };
    ledger.processes.iter().filter(|process| finding.concerns(process)).map(describe).collect()
}

/// Keeps the first of the findings that have one cause, and lists the others' processes in it.
fn merge(findings: Vec<Finding>) -> Vec<Finding> {
    let mut kept: Vec<Finding> = Vec::new();
    for finding in findings {
        let Some(first) = kept.iter_mut().find(|first| have_one_cause(first, &finding)) else {
            kept.push(finding);
            continue;
        };
        let known = [affected(first), first.repeats.clone()].concat();
        // Snapshots have no PIDs, and each is of another process.
        let is_new = |other: &Affected| other.pid.is_none() || !known.contains(other);
        first.repeats.extend(affected(&finding).into_iter().filter(is_new));
    }
    kept
}

fn have_one_cause(one: &Finding, other: &Finding) -> bool {
    let node = |finding: &Finding| finding.case.node.map(|node| node.node);
    let same_place = match (one.lines.first(), other.lines.first()) {
        (Some(one), Some(other)) => one.position() == other.position(),
        // With no line to go by, each node's finding of a kind is taken for the same one.
        (None, None) => node(one) != node(other),
        _ => false,
    };
    // A function that leaks may be called from several lines, and each keeps its result under another name.
    let same_edit = one.patch.is_some() && one.edits() == other.edits();
    one.kind() == other.kind() && (same_edit || (one.holder == other.holder && same_place))
}
