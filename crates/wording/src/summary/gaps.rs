//! What is wrong with a job's set of nodes: those that are missing, late, cut short or on another clock.

use std::collections::BTreeSet;

use vramscope_ledger::Ledger;
use vramscope_ledger::nodes::{Layout, ranks_of, world_size};
use vramscope_report::{Count, Node, Numbered};

/// Schedulers start a job's nodes closer together than this.
const LATE_SECONDS: f64 = 30.0;
const NODES_NAMED: usize = 4;
/// A larger count of nodes or ranks is a mistake, and would take long to list.
const LARGEST_JOB: u32 = 1 << 20;

/// A sentence for each.
pub fn gaps(ledgers: &[Ledger]) -> Vec<String> {
    let layout = Layout::of(ledgers);
    let mut sentences: Vec<String> = missing(ledgers).into_iter().collect();
    sentences.extend(late(&layout.nodes));
    sentences.extend(layout.skews.iter().take(NODES_NAMED).map(|&(node, skew)| {
        let (side, reference) = (if skew > 0.0 { "ahead of" } else { "behind" }, layout.nodes[0].node);
        format!(
            "node {node}'s clock is {:.1} s {side} node {reference}'s, so its times are aligned by its steps",
            skew.abs()
        )
    }));
    let unfinished: Vec<u32> =
        layout.nodes.iter().filter(|node| node.exit_status.is_none()).map(|node| node.node).collect();
    let whose =
        if unfinished.is_empty() { String::new() } else { format!(" of {}", Numbered("node", &unfinished)) };
    if ledgers.iter().any(|ledger| ledger.exit_status.is_none()) {
        sentences.push(format!(
            "the recording{whose} has no end: the job is still running, or vramscope was killed"
        ));
    }
    sentences
}

/// The sentence for the nodes and ranks that are not in the recording.
pub fn missing(ledgers: &[Ledger]) -> Option<String> {
    let jobs = || ledgers.iter().filter_map(|ledger| ledger.job.as_ref());
    let absent = |count: u32, present: BTreeSet<u32>| -> Vec<u32> {
        (0..count.min(LARGEST_JOB)).filter(|number| !present.contains(number)).collect()
    };
    let size = ledgers.iter().filter_map(world_size).max().unwrap_or(0);
    let ranks = absent(size, ledgers.iter().flat_map(ranks_of).collect());
    let expected = jobs().filter_map(|job| job.nodes).max().unwrap_or(0);
    let numbers: Option<BTreeSet<u32>> = jobs().map(|job| job.node).collect();
    let nodes = match numbers.map(|numbers| absent(expected, numbers)) {
        Some(nodes) if !nodes.is_empty() => Some(format!("{} of {expected}", Numbered("node", &nodes))),
        _ => (expected as usize > ledgers.len()).then(|| {
            format!("{} of the {expected} nodes", Count(u64::from(expected) - ledgers.len() as u64))
        }),
    };
    let what = match (nodes, Numbered("rank", &ranks)) {
        (Some(nodes), _) if ranks.is_empty() => nodes,
        (Some(nodes), ranks) => format!("{nodes}, with {ranks}"),
        // A process that ended before it said who it is may have been one of them.
        (None, _) if ranks.len() <= ledgers.iter().map(anonymous).sum() => return None,
        (None, ranks) => format!("{ranks} of {size}"),
    };
    Some(format!("missing from the recording, and so from this verdict: {what}"))
}

fn anonymous(ledger: &Ledger) -> usize {
    ledger
        .processes
        .iter()
        .filter(|process| !process.about.is_launcher && process.identity == Default::default())
        .count()
}

fn late(nodes: &[Node]) -> Vec<String> {
    let mut starts: Vec<f64> = nodes.iter().map(|node| node.started_seconds).collect();
    starts.sort_by(f64::total_cmp);
    let Some(&usual) = starts.get(starts.len().saturating_sub(1) / 2) else { return Vec::new() };
    let late: Vec<&Node> = nodes.iter().filter(|node| node.started_seconds > usual + LATE_SECONDS).collect();
    if late.len() > NODES_NAMED {
        let numbers: Vec<u32> = late.iter().map(|node| node.node).collect();
        let longest = starts[starts.len() - 1] - usual;
        return vec![format!("{} started up to {longest:.0} s late", Numbered("node", &numbers))];
    }
    let sentence = |Node { node, host, started_seconds, .. }: &Node| {
        format!("node {node} ({host}) started {:.0} s late", started_seconds - usual)
    };
    late.into_iter().map(sentence).collect()
}
