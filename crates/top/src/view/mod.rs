//! Snapshots as lines of text, shared by the live screen and `--once`.

pub(crate) mod detail;
pub(crate) mod history;
pub(crate) mod listing;
pub(crate) mod tree;

use std::collections::BTreeSet;
use std::fmt::Write;

use vramscope_report::render::Style;
use vramscope_report::{Bytes, MIB, printable};

use self::listing::Layout;
use crate::Snapshot;

const ONCE_WIDTH: usize = 120;
const LINES_SHOWN: usize = 3;
pub(crate) const HIDDEN_MEANING: &str =
    "The driver names no owner: a process in another container, or the driver itself.";

/// What `top --once` prints.
pub fn text(snapshot: &Snapshot, style: &Style) -> String {
    let mut text = String::new();
    let mut line = |line: &str| writeln!(text, "{}", line.trim_end()).unwrap_or_default();
    if !snapshot.devices.is_empty() {
        let layout = Layout::new(snapshot, ONCE_WIDTH, tree::Order::Memory, None);
        line(&layout.header().to_string());
        for entry in layout.entries() {
            line(&entry.line.to_string());
        }
    }
    let marks: BTreeSet<_> = snapshot.uses().flat_map(|(_, process)| &process.marks).collect();
    let mut legend: Vec<_> = marks.into_iter().map(|mark| (mark.label(), mark.meaning())).collect();
    if snapshot.devices.iter().any(|gpu| gpu.hidden_bytes().is_some()) {
        legend.push((listing::HIDDEN_LABEL, HIDDEN_MEANING));
    }
    if !legend.is_empty() {
        line("");
    }
    for (label, meaning) in legend {
        line(&textwrap::fill(&format!("[{label}] {meaning}"), hanging(ONCE_WIDTH, "  ")));
    }
    for (gpu, process) in snapshot.uses() {
        let mut top_lines = process.rows.iter().flat_map(|row| &row.lines).take(LINES_SHOWN).peekable();
        if top_lines.peek().is_some() {
            line("");
            line(&printable(&format!("Top lines of {} on {}", process.title(), gpu.device)));
        }
        for used in top_lines {
            line(&printable(&detail::figure(used.bytes, detail::line_label(used))));
        }
    }
    for finding in &snapshot.findings {
        line("");
        line(&vramscope_report::render::finding_text(finding, style));
    }
    for notice in &snapshot.notices {
        line(&format!("vramscope: {}", printable(notice)));
    }
    text
}

pub(crate) fn hanging(width: usize, indent: &str) -> textwrap::Options<'_> {
    textwrap::Options::new(width)
        .subsequent_indent(indent)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
}

/// Whole MiB, rounded up so that a GPU in use never shows as empty.
fn mib(bytes: Option<u64>) -> String {
    bytes.map_or("?".into(), |bytes| bytes.div_ceil(MIB).to_string())
}

pub(crate) fn size(bytes: Option<u64>) -> String {
    bytes.map_or("an unknown amount".into(), |bytes| Bytes(bytes).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn once() {
        insta::assert_snapshot!(text(&crate::fixtures::busy_machine(), &Style::default()));
    }

    #[test]
    fn each_mig_instance_has_its_own_figures_and_processes() {
        use crate::fixtures::{gpu, holding, identity};
        let on = |number, pid, mib| crate::ProcessUse {
            instance: Some(number),
            ..holding(&identity(pid, "python", None), mib)
        };
        let mut card = gpu(0, vec![on(1, 11, 9000), on(0, 22, 600)]);
        for (number, used) in [(0, 600 * MIB), (1, 9000 * MIB)] {
            let (total_bytes, used_bytes) = (Some(10_000 * MIB), Some(used));
            card.instances.push(crate::Instance { number, total_bytes, used_bytes, free_bytes: None });
        }
        let shown = text(&Snapshot { devices: vec![card], ..Snapshot::default() }, &Style::default());
        let places = ["MIG 0", " 600 / 10000", " 22 ada", "MIG 1", "9000 / 10000", " 11 ada"];
        assert!(places.map(|part| shown.find(part).expect(part)).is_sorted(), "{shown}");
    }
}
