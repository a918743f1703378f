//! Findings from what a dead job left behind: its log, and the tables that people paste beside it.

mod advice;
mod allocation;
mod card;
mod evidence;
mod incident;
mod messages;
mod pools;
mod servers;
mod smi;
mod snapshots;
mod summary;
mod words;

use std::cmp::Reverse;

use vramscope_report::{Finding, Kind, Report, Severity};

pub use crate::logs::incident::Log;
pub use crate::logs::snapshots::Replayed;

const OTHERS_QUOTED: usize = 3;

/// A file of a folder or archive that could not be read.
pub struct Skipped {
    pub name: String,
    pub reason: vramscope_import::Error,
}

/// The verdict on some texts and snapshots, taken as evidence about one job.
pub fn report(sources: &[Log], snapshots: Vec<Replayed>, skipped: &[Skipped]) -> Report {
    let (mut report, mut replayed) = (of_texts(sources), snapshots::report(snapshots));
    // A log has the card's size and the other processes, so its account of a failure is the better one.
    let is_explained = |finding: &Finding| finding.figures.is_some() && finding.kind != Kind::Undetermined;
    if report.findings.iter().any(is_explained) {
        replayed.findings.retain(|finding| finding.figures.is_none() || finding.growth.is_some());
    }
    report.findings.append(&mut replayed.findings);
    // A leak is the cause of the full card that a log reports.
    report.findings.sort_by_key(|finding| {
        (Reverse(finding.severity), finding.growth.is_none(), finding.kind == Kind::Undetermined)
    });
    report.processes.append(&mut replayed.processes);
    report.devices.append(&mut replayed.devices);
    report.notices.append(&mut replayed.notices);
    let unread = skipped.iter().map(|Skipped { name, reason }| format!("{name} was not read: {reason}."));
    report.notices.extend(unread.take(OTHERS_QUOTED));
    report
}

fn of_texts(sources: &[Log]) -> Report {
    let mut report = Report::default();
    let mut unrecognised = Vec::new();
    for source in sources {
        let findings = incident::findings(source, sources.len() > 1);
        let Log { name, text } = source;
        let has_tables = !text.smi.is_empty() || !text.summaries.is_empty();
        let notice = match (has_tables, incident::other_failure(text)) {
            (true, None) => None,
            (true, Some(failure)) => Some(format!("only tables were recognised in {name}. {failure}.")),
            (false, Some(failure)) => Some(format!("nothing was recognised in {name}. {failure}.")),
            (false, None) => {
                unrecognised.extend(findings.is_empty().then_some(name.as_str()));
                None
            }
        };
        report.notices.extend(notice.filter(|_| findings.is_empty()));
        report.log_shows_crash |= incident::shows_crash(text);
        if let Some(reason) = &text.cut_short {
            report.notices.push(format!("{name} was read only in part: {reason}."));
        }
        if text.skimmed && !findings.is_empty() {
            report
                .notices
                .push(format!("{name} repeats some messages so often that not every repeat was read."));
        }
        report.findings.extend(findings);
    }
    if !unrecognised.is_empty() {
        let more = unrecognised.len().saturating_sub(OTHERS_QUOTED);
        unrecognised.truncate(OTHERS_QUOTED);
        report.notices.push(format!(
            "nothing was recognised in {}{}. Expected a log with a memory failure, a GPU monitor's output, \
             memory_summary() or a snapshot.",
            unrecognised.join(", "),
            if more > 0 { format!(" and {more} more") } else { String::new() }
        ));
    }
    let failed = report.findings.iter().any(|finding| finding.severity == Severity::Error);
    smi::add(&sources.iter().map(|source| &source.text).collect::<Vec<_>>(), &mut report);
    summary::add(sources.iter().flat_map(|source| &source.text.summaries), failed, &mut report);
    report.findings = one_for_each_cause(report.findings);
    report
}

/// Each rank's file tells the same story, and a table may repeat what a message said.
fn one_for_each_cause(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by_key(|finding| (Reverse(finding.severity), finding.kind == Kind::Undetermined));
    let mut kept: Vec<(Finding, Vec<String>)> = Vec::new();
    for finding in findings {
        let is_consequence = finding.severity == Severity::Error && finding.kind == Kind::Undetermined;
        let absorbs = |cause: &Finding| {
            let is_alike = cause.kind == finding.kind
                && (cause.kind != Kind::Undetermined || cause.summary == finding.summary);
            is_alike
                || (cause.severity == Severity::Error
                    && (is_consequence || finding.kind == Kind::IpcProducerExit))
        };
        match kept.iter_mut().find(|(cause, _)| absorbs(cause)) {
            Some((cause, others)) => {
                cause.table = cause.table.take().or(finding.table);
                others.push(finding.summary);
            }
            None => kept.push((finding, Vec::new())),
        }
    }
    let with_others = |(mut finding, others): (Finding, Vec<String>)| {
        finding.details.extend(others.iter().take(OTHERS_QUOTED).map(|summary| format!("also: {summary}")));
        if others.len() > OTHERS_QUOTED {
            finding.details.push(format!("and {} more of the kind", others.len() - OTHERS_QUOTED));
        }
        finding
    };
    kept.into_iter().map(with_others).collect()
}
