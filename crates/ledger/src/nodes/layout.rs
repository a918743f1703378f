//! The nodes' numbers and their common clock, and their summaries as one.

use crate::Ledger;
use vramscope_terms::Node;

use crate::nodes::{clock, ranks_of, started};

/// One entry for each ledger, in their order. It is empty for a single node, and for snapshots.
#[derive(Default)]
pub struct Layout {
    pub nodes: Vec<Node>,
    /// The nodes whose clocks were corrected, and by how many seconds they were ahead.
    pub skews: Vec<(u32, f64)>,
}

/// By node number, or where the launcher gave none, by rank.
pub fn sort<T>(parts: &mut [T], ledger: impl Fn(&T) -> &Ledger) {
    parts.sort_by_cached_key(|part| {
        let ledger = ledger(part);
        let job = ledger.job.as_ref().map(|job| (job.node, job.started_unix_micros)).unwrap_or_default();
        (job.0, ranks_of(ledger).first().copied().unwrap_or(u32::MAX), job.1)
    });
}

impl Layout {
    pub fn of(ledgers: &[Ledger]) -> Layout {
        let jobs: Option<Vec<_>> = ledgers.iter().map(|ledger| ledger.job.as_ref()).collect();
        let Some(jobs) = jobs.filter(|jobs| jobs.len() > 1) else { return Layout::default() };
        let are_numbered = jobs.iter().all(|job| job.node.is_some());
        let mut layout = Layout::default();
        for (position, (ledger, job)) in (0..).zip(ledgers.iter().zip(&jobs)) {
            let node = job.node.filter(|_| are_numbered).unwrap_or(position);
            let skew = (position > 0).then(|| clock::skew(&ledgers[0], ledger)).flatten();
            layout.skews.extend(skew.map(|skew| (node, skew)));
            layout.nodes.push(Node {
                node,
                host: job.host.clone(),
                ranks: ranks_of(ledger),
                started_seconds: started(ledger) - skew.unwrap_or(0.0),
                seconds: ledger.now.seconds(),
                exit_status: ledger.exit_status,
            });
        }
        let earliest = layout.nodes.iter().map(|node| node.started_seconds).fold(f64::INFINITY, f64::min);
        for node in &mut layout.nodes {
            node.started_seconds = ((node.started_seconds - earliest) * 1e4).round() / 1e4;
        }
        layout
    }

    pub fn node(&self, ledger: usize) -> Option<&Node> {
        self.nodes.get(ledger)
    }

    /// What to add to a time in that ledger.
    pub fn offset(&self, ledger: usize) -> f64 {
        self.node(ledger).map_or(0.0, |node| node.started_seconds)
    }
}
