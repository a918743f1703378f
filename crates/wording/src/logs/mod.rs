//! The verdict on logs, monitors' tables and snapshots.

mod allocation;
mod arithmetic;
mod host;
mod incident;
mod messages;
mod monitors;
mod notices;
mod phrases;
mod pools;
mod remedies;
mod servers;
mod snapshots;
mod summary;

use std::cmp::Reverse;

use vramscope_diagnose::postmortem::{self, Conclusion, Diagnosis};
pub use vramscope_diagnose::postmortem::{Log, Replayed, Skipped};
use vramscope_report::{Finding, Kind, ProcessReport, Report};

const OTHERS_QUOTED: usize = 3;

/// The files are taken as evidence about one job.
pub fn report(logs: &[Log], snapshots: Vec<Replayed>, skipped: &[Skipped]) -> Report {
    let (mut report, mut replayed) = (of_logs(logs), snapshots::report(snapshots));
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
    report.notices.extend(notices::skipped(skipped));
    report
}

fn of_logs(logs: &[Log]) -> Report {
    let postmortem = postmortem::examine(logs);
    let process = |pid, name: Option<String>| ProcessReport {
        pid,
        role: name.unwrap_or("process".into()),
        ..ProcessReport::default()
    };
    let mut processes: Vec<_> =
        postmortem.unplaced.into_iter().map(|(pid, name)| process(pid, name)).collect();
    if !postmortem.allocators.is_empty() {
        processes.push(ProcessReport { devices: postmortem.allocators, ..process(None, None) });
    }
    Report {
        findings: postmortem.conclusions.iter().map(conclusion).collect(),
        notices: notices::sentences(&postmortem.notices),
        log_shows_crash: postmortem.shows_crash,
        devices: postmortem.devices,
        processes,
        ..Report::default()
    }
}

fn conclusion(Conclusion { lead, others }: &Conclusion) -> Finding {
    let mut lead = finding(lead);
    for (index, other) in others.iter().map(finding).enumerate() {
        lead.table = lead.table.or(other.table);
        lead.details.extend((index < OTHERS_QUOTED).then(|| format!("also: {}", other.summary)));
    }
    if others.len() > OTHERS_QUOTED {
        lead.details.push(format!("and {} more of the kind", others.len() - OTHERS_QUOTED));
    }
    lead
}

fn finding(diagnosis: &Diagnosis) -> Finding {
    let worded = match diagnosis {
        Diagnosis::Incident(found) => incident::finding(found),
        Diagnosis::Monitor(observation) => monitors::finding(observation),
        Diagnosis::Summary(struggle) => summary::finding(struggle),
    };
    Finding { kind: diagnosis.kind(), severity: diagnosis.severity(), ..worded }
}
