//! Whether parts are of one job: before a node starts, and when a report joins them.

use std::collections::BTreeSet;

use crate::Ledger;
use vramscope_recording::{Entry, Job, Part, Record, Segment};

use crate::nodes::{ranks_of, started, world_size};

/// The environment variable by which a user names a job that no launcher identifies.
pub const JOB_VARIABLE: &str = "VRAMSCOPE_JOB";
/// How the identity of a Slurm step begins. No other identity is sure to differ from run to run.
pub const SLURM_STEP: &str = "Slurm step";

/// Numbered nodes are of one run even with this long between them: clocks differ, and a task may be brief.
const SLACK_SECONDS: f64 = 60.0;

/// What a folder holds, other than the rest of this job. Each completes "... already holds".
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Conflict {
    #[error("a finished recording")]
    Ended,
    #[error(
        "a recording with no end (if that is another node of this job, set {JOB_VARIABLE} to one name on each)"
    )]
    Unnamed,
    #[error("a recording of another job")]
    OtherJob,
    #[error("a recording of node {0} of this job")]
    SameNode(u32),
}

/// Why parts cannot be reported together.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "these recordings are not of one job: {0}. Report each by itself, or compare two with `vramscope diff`"
)]
pub struct Mismatch(String);

fn is_unique(job: &Job) -> bool {
    job.shared_id.as_ref().is_some_and(|id| id.starts_with(SLURM_STEP))
}

/// `None` if these parts are all fellow nodes of `job`.
pub fn conflict(job: &Job, parts: &[Part]) -> Option<Conflict> {
    let have_ended = || parts.iter().all(|part| Ledger::load(part).ledger.exit_status.is_some());
    parts.first()?;
    if job.shared_id.is_none() {
        return Some(if have_ended() { Conflict::Ended } else { Conflict::Unnamed });
    }
    // A part that names no job yet is a node's that is starting at this moment.
    let stranger = parts.iter().filter_map(job_of).find_map(|other| match other.node {
        _ if other.shared_id != job.shared_id => Some(Conflict::OtherJob),
        node => node.filter(|_| node == job.node).map(Conflict::SameNode),
    });
    stranger.or_else(|| (job.node.is_none() && have_ended()).then_some(Conflict::Ended))
}

/// Sorts the parts of one folder into runs, oldest first. A restart makes a new run, and so does another job.
pub fn runs<T>(mut parts: Vec<T>, ledger: impl Fn(&T) -> &Ledger) -> Vec<Vec<T>> {
    parts.sort_by(|one, other| started(ledger(one)).total_cmp(&started(ledger(other))));
    if check(parts.iter().map(&ledger)).is_ok() {
        return vec![parts];
    }
    let mut runs: Vec<Vec<T>> = Vec::new();
    for part in parts {
        match runs.iter_mut().rev().find(|run| check(run.iter().chain([&part]).map(&ledger)).is_ok()) {
            Some(run) => run.push(part),
            None => runs.push(vec![part]),
        }
    }
    runs
}

/// Reads no more than it must, since every node asks this of every other.
fn job_of(part: &Part) -> Option<Job> {
    let (mut segment, mut entries) = (Segment::open(part.segments.first()?).ok()?, Vec::new());
    segment.next_batch(&mut entries).ok()?;
    match entries.first() {
        Some(Entry::Record(_, record)) if segment.is_first() => match &**record {
            Record::Job(job) => Some(job.clone()),
            _ => None,
        },
        _ => Ledger::load(part).ledger.job,
    }
}

/// Refuses ledgers of different jobs. Where they may be of one, but something is in doubt, it says what.
pub fn check<'a>(ledgers: impl IntoIterator<Item = &'a Ledger>) -> Result<Option<String>, Mismatch> {
    let ledgers = &ledgers.into_iter().collect::<Vec<_>>();
    let jobs: Vec<&Job> = ledgers.iter().filter_map(|ledger| ledger.job.as_ref()).collect();
    let [first, _, ..] = jobs[..] else { return Ok(None) };
    let name = |job: &Job| match &job.shared_id {
        Some(id) => format!("\"{id}\""),
        None => "a job of one node".into(),
    };
    if let Some(other) = jobs.iter().find(|job| job.shared_id != first.shared_id) {
        return Err(Mismatch(format!("one is of {}, and another of {}", name(first), name(other))));
    }
    if let Some(node) = repeated(jobs.iter().filter_map(|job| job.node)) {
        return Err(Mismatch(format!("two of them are node {node}")));
    }
    let slack = if first.node.is_some() { SLACK_SECONDS } else { 0.0 };
    if !is_unique(first) && !are_simultaneous(ledgers, slack) {
        return Err(Mismatch("by their clocks, they did not run at the same time".into()));
    }
    if first.shared_id.is_none() {
        return complete_each_other(ledgers).map(Some);
    }
    let other = jobs
        .iter()
        .find(|job| !is_unique(job) && job.node.is_some() && !are_alike(&job.command, &first.command));
    Ok(other.map(|other| {
        let (one, another) = (first.command.join(" "), other.command.join(" "));
        format!("the nodes are joined though their commands differ: `{one}` and `{another}`")
    }))
}

fn repeated(numbers: impl Iterator<Item = u32>) -> Option<u32> {
    let mut seen = BTreeSet::new();
    numbers.into_iter().find(|&number| !seen.insert(number))
}

/// Whether some node was running at every moment from the first start to the last.
fn are_simultaneous(ledgers: &[&Ledger], slack: f64) -> bool {
    let end = |ledger: &Ledger| {
        ledger.exit_status.map_or(f64::INFINITY, |_| started(ledger) + ledger.now.seconds())
    };
    let mut spans: Vec<(f64, f64)> = ledgers.iter().map(|ledger| (started(ledger), end(ledger))).collect();
    spans.sort_by(|one, other| one.0.total_cmp(&other.0));
    let mut reach = spans[0].1;
    spans.into_iter().all(|(start, end)| {
        let overlaps = start <= reach + slack;
        reach = reach.max(end);
        overlaps
    })
}

/// A launch script hides torchrun's arguments, but the ranks that it started still fit together.
fn complete_each_other(ledgers: &[&Ledger]) -> Result<String, Mismatch> {
    let size = world_size(ledgers[0]);
    if size.is_none() || ledgers.iter().any(|ledger| world_size(ledger) != size) {
        return Err(Mismatch(format!(
            "they share neither a launcher nor a process group (if they are nodes of one job, record them \
             with {JOB_VARIABLE} set to one name)"
        )));
    }
    match repeated(ledgers.iter().copied().flat_map(ranks_of)) {
        Some(rank) => Err(Mismatch(format!("two of them have a rank {rank}"))),
        None => {
            Ok("these recordings are taken for one job, since they ran together and their ranks fit together"
                .into())
        }
    }
}

/// Nodes' commands differ in their node's number, and the first may call itself localhost.
fn are_alike(one: &[String], other: &[String]) -> bool {
    let is_local = |word: &str| word.contains("localhost") || word.contains("127.0.0.1");
    let is_node_flag = |word: &str| {
        ["node-rank", "node_rank", "machine_rank", "machine-rank", "local-addr", "local_addr"]
            .iter()
            .any(|flag| word.contains(flag))
    };
    let words =
        |command: &[String]| command.join(" ").split_whitespace().map(str::to_owned).collect::<Vec<_>>();
    let (one, other) = (words(one), words(other));
    let may_differ = |at: usize| {
        is_local(&one[at])
            || is_local(&other[at])
            || is_node_flag(&one[at])
            || (at > 0 && is_node_flag(&one[at - 1]) && !one[at - 1].contains('='))
    };
    one.len() == other.len() && (0..one.len()).all(|at| one[at] == other[at] || may_differ(at))
}
