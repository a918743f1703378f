//! One cause is one finding, however many machines show it.

use vramscope_ledger::{Ledger, Process};
use vramscope_report::{Affected, Finding, Node, Numbered};

use crate::case::counted;

/// Says which processes a finding is about, in terms that hold across nodes. PIDs alone do not.
pub fn attribute(finding: &mut Finding, ledger: &Ledger, node: Option<&Node>) {
    // A snapshot is of one process, and has no PID.
    let shows_it = |process: &&Process| process.about.pid.is_none_or(|pid| finding.pids.contains(&pid));
    let affected = |process: &Process| Affected {
        node: node.map(|node| node.node),
        rank: ledger.rank_of(process),
        pid: process.about.pid,
    };
    finding.processes = ledger.processes.iter().filter(shows_it).map(affected).collect();
    if let Some(Node { node, host, .. }) = node {
        finding.details.insert(0, format!("on node {node} ({host})"));
    }
}

/// Keeps the first of the findings that have one cause, and names the others' processes in it.
pub fn fold(findings: Vec<Finding>) -> Vec<Finding> {
    let mut kept: Vec<(Finding, Vec<Affected>)> = Vec::new();
    for finding in findings {
        match kept.iter_mut().find(|(first, _)| have_one_cause(first, &finding)) {
            Some((first, others)) => {
                let is_new = |other: &Affected| other.pid.is_none() || !first.processes.contains(other);
                others.extend(finding.processes.into_iter().filter(is_new));
                first.pids.extend(finding.pids);
            }
            None => kept.push((finding, Vec::new())),
        }
    }
    let finish = |(mut finding, mut others): (Finding, Vec<Affected>)| {
        others.sort();
        others.dedup_by(|one, other| one == other && one.pid.is_some());
        finding.details.extend((!others.is_empty()).then(|| sentence(&others)));
        finding.processes.append(&mut others);
        finding.processes.sort();
        finding.pids.sort();
        finding.pids.dedup();
        finding
    };
    kept.into_iter().map(finish).collect()
}

fn have_one_cause(one: &Finding, other: &Finding) -> bool {
    let node = |finding: &Finding| finding.processes.first().and_then(|process| process.node);
    let same_place = match (one.locations.first(), other.locations.first()) {
        (Some(one), Some(other)) => (&one.file, one.line) == (&other.file, other.line),
        // With no line to go by, each node's finding of a kind is taken for the same one.
        (None, None) => node(one) != node(other),
        _ => false,
    };
    // A function that leaks may be called from several lines, and each keeps its result under another name.
    let same_edit = !one.edits.is_empty() && one.edits == other.edits;
    one.kind == other.kind && (same_edit || (one.holder == other.holder && same_place))
}

fn sentence(others: &[Affected]) -> String {
    let distinct = |number: fn(&Affected) -> Option<u32>| {
        let mut numbers: Vec<u32> = others.iter().map(number).collect::<Option<_>>()?;
        numbers.sort();
        numbers.dedup();
        Some(numbers)
    };
    let count = counted(others.len() as u64, "more process");
    match (distinct(|other| other.node), distinct(|other| other.rank)) {
        (Some(nodes), Some(ranks)) => {
            format!("the same happens in {}, on {}", Numbered("rank", &ranks), Numbered("node", &nodes))
        }
        (Some(nodes), None) => format!("the same happens in {count}, on {}", Numbered("node", &nodes)),
        (None, _) => format!("the same happens in {count}"),
    }
}
