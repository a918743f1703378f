//! Of all the failures in a log, the one that began it.
//!
//! When one rank dies the others fail too, and the launcher repeats what it saw. So the first failure leads,
//! unless the job survived it, or a message close behind it says more about the same trouble.

use std::mem::discriminant;

use vramscope_import::text::{Failure, Message, Refusal, Text};
use vramscope_report::{Count, Finding, Kind, Severity};

use crate::logs::advice::Advice;
use crate::logs::messages;
use crate::logs::words::{listed, locations, who};

/// A text and the name of its file.
#[derive(Clone, Debug)]
pub struct Log {
    pub name: String,
    pub text: Text,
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
        | Message::Server(..)
        | Message::WeightsOffloaded
        | Message::NvmlAssertion
        | Message::Driver
        | Message::Nccl { .. }
        | Message::Library { .. } => Sort::Device,
        Message::Host { .. }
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
        Message::Exception { .. } | Message::Exited => Sort::Unknown,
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
        Message::OomKill { victim: Some(_), .. }
        | Message::SharedMemory { certain: true }
        | Message::Host { .. } => 4,
        Message::OomKill { .. } | Message::SharedMemory { .. } => 3,
        Message::Allocator(message) => 1 + u8::from(message.requested.is_some()),
        Message::Nccl { requested, .. } => 1 + u8::from(requested.is_some()),
        Message::Killed { loader_worker } => 1 + u8::from(*loader_worker),
        Message::OutsidePool => 2,
        Message::Driver | Message::NvmlAssertion => 1,
        _ => 0,
    }
}

pub(super) fn findings(source: &Log, name_file: bool) -> Vec<Finding> {
    let all = &source.text.failures;
    let crashes: Vec<&Failure> =
        all.iter().filter(|failure| !matches!(sort(failure), Sort::Warning | Sort::Unknown)).collect();
    let mut findings = Vec::new();
    if let Some((start, lead)) = choose(&crashes) {
        let mut finding = describe(lead, &crashes[start..], source, name_file);
        finding.details.extend(aftermath(lead, &crashes[start..]));
        if matches!(lead.message, Message::Killed { loader_worker: false } | Message::WorkerExited) {
            finding.details.extend(all.iter().take_while(|other| other.line < lead.line).find_map(|other| {
                match &other.message {
                    Message::Exception { class } if lead.line - other.line <= INCIDENT_LINES => {
                        Some(format!("{class} was raised shortly before, and may be the cause"))
                    }
                    _ => None,
                }
            }));
        }
        if let Some(earlier) = crashes[..start].first() {
            let summary = messages::finding(earlier).summary;
            finding.details.push(format!(
                "the job seems to have survived an earlier failure, at line {}: {summary}",
                Count(earlier.line)
            ));
        }
        if lead.handled && crashes[start..].iter().all(|failure| failure.handled) {
            finding.severity = finding.severity.min(Severity::Warning);
            finding.details.push("the log reads as if the job caught this error and went on".into());
        }
        findings.push(finding);
    }
    warnings(source, name_file, &mut findings);
    findings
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

fn describe(lead: &Failure, incident: &[&Failure], source: &Log, name_file: bool) -> Finding {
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
    let told = Failure { rank, frames: traced.frames.clone(), ..lead.clone() };
    let mut finding = messages::finding(&told);
    finding.locations = locations(&told.frames);
    if name_file || lead.line > LONG_LOG_LINES {
        finding.details.push(format!("from line {} of {}", Count(lead.line), source.name));
    }
    finding
}

/// Sentences on the incident's other failures.
fn aftermath(lead: &Failure, incident: &[&Failure]) -> Vec<String> {
    let mut details = Vec::new();
    let kind = messages::finding(lead).kind;
    let is_alike = |other: &Failure| {
        discriminant(&other.message) == discriminant(&lead.message) && messages::finding(other).kind == kind
    };
    let (alike, unlike): (Vec<&Failure>, Vec<&Failure>) = incident.iter().partition(|other| is_alike(other));
    let ranks: Vec<u32> = alike.iter().filter_map(|other| other.rank).collect();
    if ranks.iter().any(|&rank| rank != ranks[0]) {
        details.push(format!("{} failed in this way", listed("rank", ranks)));
    }
    let says_more = |other: &&&Failure| sort(lead) != Sort::Host || sort(other) != Sort::Host;
    if let Some(other) = unlike.iter().filter(says_more).find(|other| other.line != lead.line) {
        let when =
            if other.line < lead.line { "just before it" } else { "after it, and perhaps because of it" };
        details.push(format!("{when}: {}", messages::finding(other).summary));
    }
    details
}

/// Warnings are findings of their own, unless a crash accounts for them.
fn warnings(source: &Log, name_file: bool, findings: &mut Vec<Finding>) {
    let all = &source.text.failures;
    let first = |wanted: fn(&Message) -> bool| all.iter().find(|failure| wanted(&failure.message));
    let alone = |failure| {
        describe(&Failure { frames: Vec::new(), ..Failure::clone(failure) }, &[], source, name_file)
    };
    if let Some(exit) = first(|message| *message == Message::ProducerExited) {
        let exception = all
            .iter()
            .find(|other| sort(other) == Sort::Unknown && other.line.abs_diff(exit.line) <= INCIDENT_LINES);
        if findings.is_empty() {
            findings.extend(exception.map(|exception| describe(exception, &[], source, name_file)));
        }
        match findings.first_mut() {
            Some(crash) => crash.details.push(
                "the warning that a producer process has been terminated follows from the crash".into(),
            ),
            None => findings.push(alone(exit)),
        }
    }
    if findings.is_empty() {
        let retry = first(|message| matches!(message, Message::AllocatorRetry { .. }));
        findings.extend(hidden_failure(source, name_file).or_else(|| retry.map(alone)));
    }
    if let Some(limbo) = first(|message| *message == Message::ProducerLimbo) {
        let mut held = alone(limbo);
        if findings.first().is_some_and(|crash| crash.kind == Kind::OomCapacity) {
            held.details.push("that may be what filled the card".into());
        }
        findings.push(held);
    }
}

/// An extension can turn the allocator's error into one of its own, which leaves only the warning before it.
fn hidden_failure(source: &Log, name_file: bool) -> Option<Finding> {
    let all = &source.text.failures;
    let (index, exception) =
        all.iter().enumerate().find(|(_, failure)| matches!(failure.message, Message::Exception { .. }))?;
    let is_just_before = |warning: &&Failure| {
        let traceback_lines = 4 * (exception.frames.len() as u64 + 2);
        matches!(warning.message, Message::AllocatorRetry { .. })
            && warning.rank.zip(exception.rank).is_none_or(|(one, other)| one == other)
            && exception.line - warning.line <= traceback_lines
    };
    let (warning, Message::Exception { class }) =
        (all[..index].iter().rfind(is_just_before)?, &exception.message)
    else {
        return None;
    };
    let told = Failure { message: warning.message.clone(), line: warning.line, ..exception.clone() };
    let finding = describe(&told, &[], source, name_file);
    let advice = Advice(told.setting);
    Some(Finding {
        severity: Severity::Error,
        summary: format!(
            "{} raised {class} just after the driver had refused it memory, so it most likely ran out",
            who(&told)
        ),
        details: ["the error itself does not mention memory: an extension can hide the allocator's".into()]
            .into_iter()
            .chain(finding.details)
            .collect(),
        fix: Some(format!("{}. To see what fills the card, {}", advice.need_less(), advice.record(""))),
        ..finding
    })
}

/// Whether something died in a text, be it of a lack of memory or not.
pub(super) fn shows_crash(text: &Text) -> bool {
    text.failures.iter().any(|failure| sort(failure) != Sort::Warning && !failure.handled)
}

/// A sentence for a log that ends in some other error.
pub(super) fn other_failure(text: &Text) -> Option<String> {
    let exception = text.failures.iter().find_map(|failure| match &failure.message {
        Message::Exception { class } => {
            Some(format!("Its first exception, {class}, is no memory failure that vramscope knows"))
        }
        _ => None,
    });
    let exit = text.failures.iter().find(|failure| failure.message == Message::Exited);
    exception.or(exit.map(|exit| {
        format!("A process failed at line {}, and no lack of memory shows before that", Count(exit.line))
    }))
}
