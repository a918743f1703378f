//! Rules for what a dead job left behind: its logs, the tables that people paste beside them, and its snapshots.

pub mod allocation;
pub mod card;
pub mod context;
pub mod explained;
pub mod incident;
pub mod smi;
pub mod snapshots;
pub mod summary;

use std::cmp::Reverse;
use std::mem::discriminant;

use vramscope_import::text::{Failure, Summary, Text};
use vramscope_report::{DeviceReport, DeviceUse, Kind, Severity};

use self::incident::Incident;
use self::smi::Observation;
pub use self::snapshots::Replayed;
use self::summary::Struggle;

/// A text and the name of its file.
#[derive(Clone, Debug)]
pub struct Log {
    pub name: String,
    pub text: Text,
}

/// A file of a folder or archive that could not be read.
pub struct Skipped {
    pub name: String,
    pub reason: vramscope_import::Error,
}

/// All that some logs show, taken as evidence about one job.
#[derive(Default)]
pub struct Postmortem<'a> {
    /// The most severe first.
    pub conclusions: Vec<Conclusion>,
    pub notices: Vec<Notice<'a>>,
    /// Something died, of a lack of memory or not.
    pub shows_crash: bool,
    /// The fullest table of a monitor.
    pub devices: Vec<DeviceReport>,
    /// The processes that it lists under no GPU.
    pub unplaced: Vec<(Option<u32>, Option<String>)>,
    /// What `memory_summary()` gave for each device.
    pub allocators: Vec<DeviceUse>,
}

/// One cause, and the other accounts of it.
pub struct Conclusion {
    pub lead: Diagnosis,
    pub others: Vec<Diagnosis>,
}

pub enum Diagnosis {
    Incident(Box<Incident>),
    Monitor(Observation),
    Summary(Struggle),
}

pub enum Notice<'a> {
    /// The log has no memory failure that is known. It may have tables, and some other failure.
    Unrecognised {
        log: &'a Log,
        has_tables: bool,
        failure: Option<&'a Failure>,
    },
    CutShort {
        log: &'a Log,
        reason: &'a str,
    },
    /// Not every repeat of a message was read.
    Skimmed(&'a Log),
    FullestOfSeveralTables,
    TableLacksFigures,
    /// It shows no failure, or one that a message has explained.
    Summary(&'a Summary),
}

impl Diagnosis {
    pub fn kind(&self) -> Kind {
        match self {
            Diagnosis::Incident(incident) => incident.lead.kind,
            Diagnosis::Monitor(observation) => observation.kind(),
            Diagnosis::Summary(struggle) => struggle.kind(),
        }
    }

    pub fn severity(&self) -> Severity {
        match self {
            Diagnosis::Incident(incident) => incident.severity,
            Diagnosis::Monitor(observation) => observation.severity(),
            Diagnosis::Summary(struggle) => struggle.severity(),
        }
    }

    /// Whether `other` has the same cause as this, or follows from it.
    fn accounts_for(&self, other: &Diagnosis) -> bool {
        let is_same_evidence = match (self, other) {
            (Diagnosis::Incident(one), Diagnosis::Incident(other)) => {
                discriminant(&one.lead.failure.message) == discriminant(&other.lead.failure.message)
            }
            _ => false,
        };
        let is_alike = self.kind() == other.kind() && (self.kind() != Kind::Undetermined || is_same_evidence);
        let may_be_consequence = other.kind() == Kind::IpcProducerExit
            || (other.kind() == Kind::Undetermined && other.severity() == Severity::Error);
        is_alike || (self.severity() == Severity::Error && may_be_consequence)
    }
}

pub fn examine(logs: &[Log]) -> Postmortem<'_> {
    let (mut postmortem, mut diagnoses) = (Postmortem::default(), Vec::new());
    for log in logs {
        let (incidents, text) = (incident::find(log, logs.len() > 1), &log.text);
        let has_tables = !text.smi.is_empty() || !text.summaries.is_empty();
        let failure = incident::other_failure(text);
        if incidents.is_empty() && (failure.is_some() || !has_tables) {
            postmortem.notices.push(Notice::Unrecognised { log, has_tables, failure });
        }
        postmortem.notices.extend(text.cut_short.as_deref().map(|reason| Notice::CutShort { log, reason }));
        postmortem.notices.extend((text.skimmed && !incidents.is_empty()).then_some(Notice::Skimmed(log)));
        postmortem.shows_crash |= incident::shows_crash(text);
        diagnoses.extend(incidents.into_iter().map(|incident| Diagnosis::Incident(Box::new(incident))));
    }
    // A message has better figures than a summary.
    let is_explained = diagnoses.iter().any(|diagnosis| diagnosis.severity() == Severity::Error);
    diagnoses.extend(smi::examine(logs, &mut postmortem).into_iter().map(Diagnosis::Monitor));
    for summary in summary::most_telling(logs) {
        postmortem.allocators.extend(summary::device_use(summary));
        match Struggle::shown_by(summary).filter(|_| !is_explained) {
            Some(struggle) => diagnoses.push(Diagnosis::Summary(struggle)),
            None => postmortem.notices.push(Notice::Summary(summary)),
        }
    }
    Postmortem { conclusions: one_for_each_cause(diagnoses), ..postmortem }
}

/// Each rank's file tells the same story, and a table may repeat what a message said.
fn one_for_each_cause(mut diagnoses: Vec<Diagnosis>) -> Vec<Conclusion> {
    diagnoses
        .sort_by_key(|diagnosis| (Reverse(diagnosis.severity()), diagnosis.kind() == Kind::Undetermined));
    let mut conclusions: Vec<Conclusion> = Vec::new();
    for diagnosis in diagnoses {
        match conclusions.iter_mut().find(|conclusion| conclusion.lead.accounts_for(&diagnosis)) {
            Some(conclusion) => conclusion.others.push(diagnosis),
            None => conclusions.push(Conclusion { lead: diagnosis, others: Vec::new() }),
        }
    }
    conclusions
}
