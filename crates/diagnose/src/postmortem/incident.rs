//! Of all the failures in a log, the one that began it.
//!
//! When one rank dies the others fail too, and the launcher repeats what it saw. So the first failure leads,
//! unless the job survived it, or a message close behind it says more about the same trouble.

use std::mem::discriminant;

use vramscope_import::text::{Failure, Frame, Message, Refusal, Text};
use vramscope_report::{Kind, Severity};

use super::Log;
use super::explained::Explained;

pub struct Incident {
    /// The most telling failure, with the best traceback that the log has for it.
    pub lead: Explained,
    pub severity: Severity,
    /// The class of the exception that took the place of the allocator's own, leaving only its warning.
    pub hidden_by: Option<String>,
    /// The log's name, where the reader needs to be told where to look.
    pub log: Option<String>,
    pub remarks: Vec<Remark>,
}

pub enum Remark {
    RanksFailedAlike(Vec<u32>),
    JustBefore(Explained),
    After(Explained),
    /// An exception of this class came shortly before a process died.
    RaisedBefore(String),
    SurvivedEarlier(Explained),
    Caught,
    /// The last exception of the same program, which comes later and says nothing of memory.
    RaisedLater {
        class: String,
        line: u64,
    },
    /// The warning that a producer has exited follows from the crash.
    ProducerExitFollows,
    /// What receivers keep may be what filled the card.
    MayHaveFilledCard,
}

/// Failures that are further apart than this many lines, with none between, are separate incidents.
const INCIDENT_LINES: u64 = 1000;
/// In a shorter text the reader needs no line number.
const LONG_LOG_LINES: u64 = 200;

/// What a message is about. A later message can only say more about an earlier one of its own sort.
#[derive(Clone, Copy, PartialEq)]
enum Sort {
    Device,
    Host,
    /// A crash that is known not to be about memory.
    Unrelated,
    /// Nothing died of it.
    Warning,
    /// An exception that was not recognised, which is as often an echo or a wrapper as a cause.
    Unknown,
}

fn sort(failure: &Failure) -> Sort {
    match failure.message {
        Message::Allocator(_)
        | Message::Pool(_)
        | Message::OutsidePool
        | Message::MetalBuffer { .. }
        | Message::AddressSpace
        | Message::CustomPool
        | Message::NativeAllocation
        | Message::Server(..)
        | Message::WeightsOffloaded
        | Message::NvmlAssertion
        | Message::Driver
        | Message::Nccl { .. }
        | Message::Library { .. } => Sort::Device,
        Message::Host { .. }
        | Message::HostTooSmall { .. }
        | Message::Mapping { .. }
        | Message::RemoteWorkerDied
        | Message::PagingFile
        | Message::SharedMemory { .. }
        | Message::OomKill { .. }
        | Message::Killed { .. }
        | Message::WorkerExited => Sort::Host,
        Message::DeviceAssertion
        | Message::KernelResources { .. }
        | Message::WorkerCrashed
        | Message::ForkedCuda
        | Message::AddressInUse => Sort::Unrelated,
        Message::AllocatorRetry { .. } | Message::ProducerExited | Message::ProducerLimbo => Sort::Warning,
        Message::Exception { .. } | Message::Unrecognised { .. } | Message::Exited => Sort::Unknown,
    }
}

/// How much a message says about its cause.
fn clarity(failure: &Failure) -> u8 {
    match &failure.message {
        Message::Allocator(message)
            if message.allocated.is_some() || message.overflowed || message.refused_by_limit =>
        {
            4
        }
        // The warm-up's message is raised from the allocator's, which has the figures.
        Message::Server(_, Refusal::WarmUp { .. }) => 3,
        // The allocator's warning comes before the exception, which has the traceback.
        Message::Pool(message) => {
            2 + u8::from(message.requested.is_some()) + u8::from(!failure.frames.is_empty())
        }
        Message::Server(..) | Message::WeightsOffloaded | Message::PagingFile => 4,
        Message::MetalBuffer { .. }
        | Message::AddressSpace
        | Message::HostTooSmall { .. }
        | Message::Mapping { .. } => 4,
        Message::OomKill { victim: Some(_), .. }
        | Message::SharedMemory { certain: true }
        | Message::Host { .. } => 4,
        Message::OomKill { .. } | Message::SharedMemory { .. } => 3,
        Message::Allocator(message) => 1 + u8::from(message.requested.is_some()),
        Message::Nccl { requested, .. } => 1 + u8::from(requested.is_some()),
        Message::Killed { loader_worker } => 1 + u8::from(*loader_worker),
        Message::OutsidePool | Message::CustomPool | Message::NativeAllocation => 2,
        Message::Driver | Message::NvmlAssertion => 1,
        _ => 0,
    }
}

/// `has_siblings` says that there are other logs, from which this one must be told apart.
pub(super) fn find(log: &Log, has_siblings: bool) -> Vec<Incident> {
    let all = &log.text.failures;
    let first = |wanted: fn(&Message) -> bool| all.iter().find(|failure| wanted(&failure.message));
    // A warning is printed wherever the process happens to be, so a traceback above it is not its own.
    let warning = |failure: &Failure| Incident::of(Failure { frames: Vec::new(), ..failure.clone() });

    let mut main = crash(all).or_else(|| hidden_failure(all)).or_else(|| unrecognised(all));
    if let Some(exit) = first(|message| *message == Message::ProducerExited) {
        let is_near = |other: &&Failure| {
            sort(other) == Sort::Unknown && other.line.abs_diff(exit.line) <= INCIDENT_LINES
        };
        main = main.or_else(|| all.iter().find(is_near).cloned().map(Incident::of));
        match &mut main {
            Some(crash) => crash.remarks.push(Remark::ProducerExitFollows),
            None => main = Some(warning(exit)),
        }
    }
    let main =
        main.or_else(|| first(|message| matches!(message, Message::AllocatorRetry { .. })).map(warning));
    let mut held = first(|message| *message == Message::ProducerLimbo).map(warning);
    if let Some(held) =
        held.as_mut().filter(|_| main.as_ref().is_some_and(|it| it.lead.kind == Kind::OomCapacity))
    {
        held.remarks.push(Remark::MayHaveFilledCard);
    }
    let cite = |incident: Incident| {
        let is_hard_to_find = has_siblings || incident.lead.failure.line > LONG_LOG_LINES;
        Incident { log: is_hard_to_find.then(|| log.name.clone()), ..incident }
    };
    main.into_iter().chain(held).map(cite).collect()
}

impl Incident {
    fn of(failure: Failure) -> Incident {
        let lead = Explained::new(failure);
        Incident { severity: lead.severity, lead, hidden_by: None, log: None, remarks: Vec::new() }
    }
}

fn crash(all: &[Failure]) -> Option<Incident> {
    let crashes: Vec<&Failure> =
        all.iter().filter(|failure| !matches!(sort(failure), Sort::Warning | Sort::Unknown)).collect();
    let (start, lead) = choose(&crashes)?;
    let (earlier, failures) = crashes.split_at(start);
    let mut incident = Incident::of(with_traceback(lead, failures));
    incident.remarks = aftermath(lead, failures);
    if matches!(lead.message, Message::Killed { loader_worker: false } | Message::WorkerExited) {
        let is_shortly_before =
            |other: &&Failure| other.line < lead.line && lead.line - other.line <= INCIDENT_LINES;
        let raised = all.iter().filter(is_shortly_before).find_map(|other| match &other.message {
            Message::Exception { class } => Some(Remark::RaisedBefore(class.clone())),
            _ => None,
        });
        incident.remarks.extend(raised);
    }
    incident
        .remarks
        .extend(earlier.first().map(|&earlier| Remark::SurvivedEarlier(Explained::new(earlier.clone()))));
    let is_caught = failures.iter().all(|failure| failure.handled);
    if is_caught {
        incident.severity = incident.severity.min(Severity::Warning);
        incident.remarks.push(Remark::Caught);
    }
    incident.remarks.extend(raised_later(&incident.lead, all, is_caught));
    Some(incident)
}

/// After a fatal failure, launchers and other ranks raise exceptions of their own, which are only echoes.
fn raised_later(lead: &Explained, all: &[Failure], is_caught: bool) -> Option<Remark> {
    let is_same_program = |later: &Failure| {
        let in_same_file = |frame: &Frame| lead.context.users_frames.iter().any(|own| own.file == frame.file);
        later.rank == lead.failure.rank && later.frames.iter().any(in_same_file)
    };
    let mut later = all.iter().rev().take_while(|later| later.line > lead.failure.line);
    later.find_map(|later| match &later.message {
        Message::Exception { class } if is_caught || is_same_program(later) => {
            Some(Remark::RaisedLater { class: class.clone(), line: later.line })
        }
        _ => None,
    })
}

/// Where the fatal incident starts among `crashes`, and its most telling failure.
fn choose<'a>(crashes: &[&'a Failure]) -> Option<(usize, &'a Failure)> {
    let fatal = crashes
        .iter()
        .position(|failure| !failure.handled && (!failure.frames.is_empty() || sort(failure) == Sort::Host));
    let mut start = fatal.or_else(|| crashes.iter().position(|failure| !failure.handled)).unwrap_or(0);
    // C++ and NCCL print their part before Python's traceback.
    while start > 0
        && !crashes[start - 1].handled
        && crashes[start].line - crashes[start - 1].line <= INCIDENT_LINES
    {
        start -= 1;
    }
    let first = *crashes.get(start)?;
    let close = || crashes[start..].iter().copied().filter(|later| later.line - first.line <= INCIDENT_LINES);
    // A kernel's assertion is printed at the next wait, which may be after a library has tripped on it.
    let assertion = close().find(|later| later.message == Message::DeviceAssertion);
    if let (Message::Library { .. }, Some(assertion)) = (&first.message, assertion) {
        return Some((start, assertion));
    }
    // A refusal at start-up is final, and what follows it is the engine's other processes being stopped.
    if matches!(first.message, Message::Server(..)) && clarity(first) == 4 {
        return Some((start, first));
    }
    // A port that is taken is often tried again, and never makes memory run out.
    let is_beside_the_point = matches!(first.message, Message::AddressInUse | Message::ForkedCuda);
    let rivals = crashes[start..].iter().copied().filter(|later| match sort(first) {
        Sort::Unrelated => clarity(later) >= if is_beside_the_point { 1 } else { 4 },
        Sort::Host => sort(later) == Sort::Host || clarity(first) < 2,
        _ => sort(later) == Sort::Device && later.line - first.line <= INCIDENT_LINES,
    });
    Some((start, rivals.fold(first, |best, later| if clarity(later) > clarity(best) { later } else { best })))
}

fn with_traceback(lead: &Failure, incident: &[&Failure]) -> Failure {
    // One error is often printed twice: by a library as it happens, and with a traceback as it is raised.
    let is_retelling = |other: &Failure| match (&lead.message, &other.message) {
        (Message::Allocator(one), Message::Allocator(other)) => {
            one.requested == other.requested && one.device == other.device
        }
        (Message::DeviceAssertion, Message::Library { .. }) => true,
        (one, told) => {
            discriminant(one) == discriminant(told) || (sort(lead) == Sort::Host && sort(other) == Sort::Host)
        }
    };
    let may_be_same_rank =
        |other: &Failure| lead.rank.zip(other.rank).is_none_or(|(one, other)| one == other);
    let mut retellings = incident.iter().filter(|other| is_retelling(other) && may_be_same_rank(other));
    let traced = if lead.frames.is_empty() {
        retellings.find(|other| !other.frames.is_empty()).unwrap_or(&lead)
    } else {
        lead
    };
    // NCCL names a device and not a rank, so the next traceback may be another rank's.
    let rank = match lead.message {
        Message::Nccl { device: Some(device), .. } => {
            lead.rank.or(traced.rank.filter(|&rank| rank == device))
        }
        _ => lead.rank.or(traced.rank),
    };
    Failure { rank, frames: traced.frames.clone(), ..lead.clone() }
}

/// Remarks on the incident's other failures.
fn aftermath(lead: &Failure, incident: &[&Failure]) -> Vec<Remark> {
    let explain = |failure: &Failure| Explained::new(failure.clone());
    let kind = explain(lead).kind;
    let is_alike = |other: &Failure| {
        discriminant(&other.message) == discriminant(&lead.message) && explain(other).kind == kind
    };
    let (alike, unlike): (Vec<&Failure>, Vec<&Failure>) = incident.iter().partition(|other| is_alike(other));
    let mut remarks = Vec::new();
    let ranks: Vec<u32> = alike.iter().filter_map(|other| other.rank).collect();
    if ranks.iter().any(|&rank| rank != ranks[0]) {
        remarks.push(Remark::RanksFailedAlike(ranks));
    }
    let says_more =
        |other: &&Failure| other.line != lead.line && (sort(lead) != Sort::Host || sort(other) != Sort::Host);
    remarks.extend(unlike.into_iter().find(says_more).map(|other| match other.line < lead.line {
        true => Remark::JustBefore(explain(other)),
        false => Remark::After(explain(other)),
    }));
    remarks
}

/// An extension can turn the allocator's error into one of its own, which leaves only the warning before it.
fn hidden_failure(all: &[Failure]) -> Option<Incident> {
    let (index, exception, class) =
        all.iter().enumerate().find_map(|(index, failure)| match &failure.message {
            Message::Exception { class } => Some((index, failure, class)),
            _ => None,
        })?;
    // A frame takes up to four lines, with its source and carets.
    let traceback_lines = 4 * (exception.frames.len() as u64 + 2);
    let warning = all[..index].iter().rfind(|warning| {
        matches!(warning.message, Message::AllocatorRetry { .. })
            && warning.rank.zip(exception.rank).is_none_or(|(one, other)| one == other)
            && exception.line - warning.line <= traceback_lines
    })?;
    let told = Failure { message: warning.message.clone(), line: warning.line, ..exception.clone() };
    Some(Incident { severity: Severity::Error, hidden_by: Some(class.clone()), ..Incident::of(told) })
}

/// An error that speaks of memory in words that are not known. One that ended a traceback comes first.
fn unrecognised(all: &[Failure]) -> Option<Incident> {
    let errors = all.iter().filter(|failure| matches!(failure.message, Message::Unrecognised { .. }));
    errors.min_by_key(|failure| failure.frames.is_empty()).cloned().map(Incident::of)
}

/// Whether something died in a text, be it of a lack of memory or not.
pub(super) fn shows_crash(text: &Text) -> bool {
    text.failures.iter().any(|failure| sort(failure) != Sort::Warning && !failure.handled)
}

/// The first exception that says nothing of memory, or else the first process that failed.
pub(super) fn other_failure(text: &Text) -> Option<&Failure> {
    let exception = text.failures.iter().find(|failure| matches!(failure.message, Message::Exception { .. }));
    exception.or_else(|| text.failures.iter().find(|failure| failure.message == Message::Exited))
}
