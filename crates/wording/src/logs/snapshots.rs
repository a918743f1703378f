//! Snapshots get the findings of recordings. This adds only what a snapshot cannot show.

use vramscope_diagnose::postmortem::Replayed;
use vramscope_diagnose::postmortem::snapshots::assign_ranks;
use vramscope_import::text::System;
use vramscope_ledger::Ledger;
use vramscope_report::{Bytes, Finding, Kind, Report};

use super::phrases::record;
use crate::advice::REUSE_BLOCKS;

pub fn report(mut snapshots: Vec<Replayed>) -> Report {
    let mut notices = Vec::new();
    if assign_ranks(&mut snapshots) {
        notices.push("the snapshots are taken for ranks 0, 1 and so on, in the order given.".into());
    }
    for Replayed { name, ledger, has_history, .. } in &snapshots {
        if ledger.devices.is_empty() {
            notices.push(format!("{name} holds no GPU memory."));
        } else if !has_history {
            notices.push(format!(
                "{name} has no history, so growth and earlier peaks cannot be seen. Call \
                 torch.cuda.memory._record_memory_history() early, or {}.",
                record(System::Linux, "")
            ));
        }
    }
    let expandable = snapshots.iter().all(|snapshot| snapshot.expandable);
    let (names, ledgers): (Vec<String>, Vec<Ledger>) =
        snapshots.into_iter().map(|it| (it.name, it.ledger)).unzip();
    let mut report = crate::verdict::report(&ledgers);
    if names.len() > 1 {
        let used = |ledger: &Ledger| ledger.devices.iter().filter(|device| device.was_used()).count();
        let sources =
            names.iter().zip(&ledgers).flat_map(|(name, ledger)| std::iter::repeat_n(name, used(ledger)));
        report.devices.iter_mut().zip(sources).for_each(|(device, name)| device.source = Some(name.clone()));
    }
    report.findings.iter_mut().for_each(|finding| qualify(finding, expandable));
    report.notices.extend(notices);
    report
}

fn qualify(finding: &mut Finding, expandable: bool) {
    if finding.kind == Kind::Fragmentation && expandable {
        finding.fix = Some(format!("expandable segments are on already: {REUSE_BLOCKS}"));
    }
    let within_reach =
        finding.figures.as_ref().and_then(|figures| Some(figures.reserved_bytes? + figures.free_bytes?));
    if let Some(bytes) = within_reach.filter(|_| finding.kind == Kind::OomCapacity) {
        finding.details.push(format!(
            "the allocator had {} within reach. A snapshot does not show the card's size: if that is much more, \
             something else held the rest, and the log's message says what",
            Bytes(bytes)
        ));
    }
}
