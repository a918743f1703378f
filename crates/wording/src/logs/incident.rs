//! A log's leading failure, with its lines and what surrounds it.

use vramscope_diagnose::postmortem::explained::Explained;
use vramscope_diagnose::postmortem::incident::{Incident, Remark};
use vramscope_import::text::Frame;
use vramscope_libraries::Purpose;
use vramscope_report::{Count, Finding, Location};

use super::phrases::{numbered, record, who};
use super::{messages, remedies};

pub fn finding(incident: &Incident) -> Finding {
    let lead = &incident.lead;
    let mut finding = Finding { locations: locations(lead), ..messages::finding(lead) };
    if let Some(class) = &incident.hidden_by {
        finding.summary = format!(
            "{} raised {class} just after the driver had refused it memory, so it most likely ran out",
            who(lead)
        );
        finding
            .details
            .push("the error itself does not mention memory: an extension can hide the allocator's".into());
        finding.fix = Some(format!(
            "{}. To see what fills the card, {}",
            remedies::need_less(lead),
            record(lead.context.system, "")
        ));
    }
    if lead.context.activity == Some(Purpose::Save) {
        finding
            .details
            .push("a checkpoint that was being written may be broken, even if the job went on".into());
    }
    finding
        .details
        .extend(incident.log.iter().map(|name| format!("from line {} of {name}", Count(lead.failure.line))));
    finding.details.extend(incident.remarks.iter().map(remark));
    finding
}

fn remark(remark: &Remark) -> String {
    let summary = |other: &Explained| messages::finding(other).summary;
    match remark {
        Remark::RanksFailedAlike(ranks) => {
            format!("{} failed in this way", numbered("rank", ranks.iter().copied()))
        }
        Remark::JustBefore(other) => format!("just before it: {}", summary(other)),
        Remark::After(other) => format!("after it, and perhaps because of it: {}", summary(other)),
        Remark::RaisedBefore(class) => format!("{class} was raised shortly before, and may be the cause"),
        Remark::SurvivedEarlier(other) => format!(
            "the job seems to have survived an earlier failure, at line {}: {}",
            Count(other.failure.line),
            summary(other)
        ),
        Remark::Caught => "the log reads as if the job caught this error and went on".into(),
        Remark::RaisedLater { class, line } => format!(
            "{class} was raised later, at line {}, and may be what ended the job. It was not recognised as a memory failure",
            Count(*line)
        ),
        Remark::ProducerExitFollows => {
            "the warning that a producer process has been terminated follows from the crash".into()
        }
        Remark::MayHaveFilledCard => "that may be what filled the card".into(),
    }
}

/// The user's innermost line and its caller. Where no line is the user's, the innermost of all.
fn locations(explained: &Explained) -> Vec<Location> {
    let location = |frame: &Frame, label: &str| Location {
        file: frame.file.clone(),
        line: frame.line,
        function: frame.function.clone(),
        source: frame.source.clone(),
        label: Some(label.into()),
        ..Location::default()
    };
    let Some((innermost, callers)) = explained.context.users_frames.split_first() else {
        return explained
            .failure
            .frames
            .iter()
            .take(1)
            .map(|frame| location(frame, "failed here, in a library"))
            .collect();
    };
    let caller = callers.iter().find(|frame| (&frame.file, frame.line) != (&innermost.file, innermost.line));
    [location(innermost, "failed here")]
        .into_iter()
        .chain(caller.map(|frame| Location { is_caller: true, ..location(frame, "called from here") }))
        .collect()
}
