//! The report as one HTML file that works offline.
//!
//! This side chooses and packs the data. The front end, in `web/src`, draws it.

mod chart;
mod document;
mod edits;
mod model;
mod needs;
mod phases;
mod stacks;

use crate::{History, Timeline, threads_for, timelines};
use vramscope_ledger::Ledger;
use vramscope_report::Report;
use vramscope_report::render::{self, Detail, Style};

/// What the timelines of all devices share: slices of the run, changes of a figure, and bytes of the file.
const SLICES: usize = 2400;
const CHANGES: usize = 2_000_000;
const BYTES: usize = 3_500_000;

/// A node or a snapshot, with its timelines.
pub struct Machine<'a> {
    pub ledger: &'a Ledger,
    pub timelines: Vec<Timeline>,
}

/// A ledger's timelines, as detailed as a page with `machines` such ledgers has room for.
pub fn trace(ledger: &Ledger, history: &dyn History, machines: usize) -> Vec<Timeline> {
    let devices = (machines * ledger.devices.iter().filter(|device| device.was_used()).count()).max(1);
    let mut timelines = timelines(ledger, history, (SLICES / devices).clamp(8, 300), threads_for(machines));
    timelines.iter_mut().for_each(|timeline| timeline.simplify((CHANGES / devices).max(2000)));
    timelines
}

/// `machines` are the ledgers that the report's last processes and devices came from, in order. Any before
/// those, as from a pasted table, are shown at their one moment.
pub fn html(report: &Report, machines: Vec<Machine>, style: &Style) -> String {
    let style = Style { colour: false, ..style.clone() };
    let text = render::text(report, &style, &Detail { full: true, ..Detail::default() });
    document::assemble(&model::build(report, machines, &style), &text)
}
