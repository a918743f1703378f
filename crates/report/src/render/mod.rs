//! Reports as text for a terminal.

mod diff;
mod finding;
mod fit;
mod ledger;
mod ranks;
mod remedies;
mod writer;

use crate::{Finding, Job, Report};

pub use crate::render::diff::diff_text;
pub use crate::render::fit::fit_sentence;
pub use crate::render::ranks::{RankGroup, differing_ranks, rank_groups, rank_sentence};
pub use crate::render::remedies::remedies_text;
pub use crate::render::writer::Style;
use crate::render::writer::Writer;

/// The verdict first, then where the memory was.
pub fn text(report: &Report, style: &Style) -> String {
    let mut out = Writer::new(style);
    for finding in &report.findings {
        finding::write(&mut out, finding);
        out.blank();
    }
    let groups = rank_groups(report);
    ranks::write(&mut out, &groups);
    ledger::write(&mut out, report, &groups);
    for notice in &report.notices {
        out.paragraph("vramscope: ", notice);
    }
    match &report.fit {
        Some(fit) => fit::write(&mut out, report, fit, style),
        None => out.strong(&format!("vramscope: {}", tally(report))),
    }
    out.finish()
}

pub fn finding_text(finding: &Finding, style: &Style) -> String {
    let mut out = Writer::new(style);
    finding::write(&mut out, finding);
    out.finish()
}

/// Such as "2 problems found". It never reads as an all-clear for a job that failed, has not ended, or
/// was not recorded whole.
pub fn tally(report: &Report) -> String {
    let alarms = report.findings.iter().filter(|finding| finding.is_alarm());
    let (accepted, open): (Vec<_>, Vec<_>) = alarms.partition(|finding| finding.accepted);
    let failure = report.job.as_ref().and_then(Job::failure);
    let found = match open.len() {
        0 if report.log_shows_crash => {
            "the log shows a failure, which was not recognised as a lack of memory".into()
        }
        0 if report.findings.is_empty() && report.processes.is_empty() && report.devices.is_empty() => {
            "nothing to diagnose".into()
        }
        0 if failure.is_some() => "the recording shows no cause".into(),
        0 if report.approximate => {
            "inconclusive: the recording has gaps, and what is left shows no problem".into()
        }
        0 if report.job.as_ref().is_some_and(|job| job.exit_status.is_none()) => "no problems so far".into(),
        0 => "no problems found".into(),
        1 => "1 problem found".into(),
        count => format!("{count} problems found"),
    };
    let found = if accepted.is_empty() { found } else { format!("{found}, {} accepted", accepted.len()) };
    failure.map_or(found.clone(), |failure| format!("the job {failure}; {found}"))
}
