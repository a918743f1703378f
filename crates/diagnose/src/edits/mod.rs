//! Fixes as changes to the user's source. Each checks its own preconditions, and gives nothing where one fails.

pub mod cut;
pub mod load;
pub mod no_grad;
pub mod release;

use vramscope_report::Applicability;
use vramscope_source::{Change, Node, Source};

/// Changes that cure one finding, each with a node of the statement that it is at.
pub struct Patch<'a> {
    pub changes: Vec<(Node<'a>, Change)>,
    pub applicability: Applicability,
}

impl<'a> Patch<'a> {
    pub fn new(changes: Vec<(Node<'a>, Change)>, is_safe: bool) -> Option<Patch<'a>> {
        let applicability = if is_safe { Applicability::Safe } else { Applicability::Unsafe };
        let patch = Patch { changes, applicability };
        let stays_valid = |(node, _): &(Node, Change)| {
            let changed =
                node.source.changed(&patch.changes_where(|other| std::ptr::eq(other.source, node.source)));
            changed.is_some_and(|text| Source::parse(&text).is_valid())
        };
        (!patch.changes.is_empty() && patch.changes.iter().all(stays_valid)).then_some(patch)
    }

    /// One patch, which is as safe as the least safe of them.
    pub fn joined(patches: Vec<Patch<'a>>) -> Option<Patch<'a>> {
        let is_safe = patches.iter().all(|patch| patch.applicability == Applicability::Safe);
        let mut changes = Vec::new();
        for change in patches.into_iter().flat_map(|patch| patch.changes) {
            if !changes.contains(&change) {
                changes.push(change);
            }
        }
        Patch::new(changes, is_safe)
    }

    fn changes_where(&self, test: impl Fn(Node) -> bool) -> Vec<Change> {
        self.changes.iter().filter(|(node, _)| test(*node)).map(|(_, change)| change.clone()).collect()
    }

    /// The changed statements, each on one line, to quote in a sentence.
    pub fn quote(&self) -> Option<String> {
        let mut statements: Vec<Node> =
            self.changes.iter().filter_map(|(node, _)| node.statement()).collect();
        statements.dedup();
        let quote = |statement: Node| {
            let changed = statement.changed(&self.changes_where(|node| statement.contains(node)))?;
            Some(changed.lines().map(str::trim).collect::<Vec<_>>().join(" "))
        };
        Some(statements.into_iter().map(quote).collect::<Option<Vec<_>>>()?.join("; "))
    }
}
