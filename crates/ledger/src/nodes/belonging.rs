//! Whether parts are of one job: before a node starts, and when a report joins them.

use std::collections::BTreeSet;

use crate::Ledger;
use vramscope_recording::{Entry, Job, Part, Record, Segment};

use crate::nodes::{ranks_of, started, world_size};

/// The environment variable by which a user names a job that no launcher identifies.
pub const JOB_VARIABLE: &str = "VRAMSCOPE_JOB";
/// How the identity of a Slurm step begins. No other identity is sure to differ from run to run.
pub const SLURM_STEP: &str = "Slurm step";

/// Why a node may not record beside the parts in a folder. Each completes "... already holds a recording".
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Conflict {
    #[error("")]
    Ended,
    #[error(" (if this is another node of that job, set {JOB_VARIABLE} to one name on every node)")]
    Unnamed,
    #[error(" of another job")]
    OtherJob,
    #[error(" of node {0} of this job")]
    SameNode(u32),
    #[error(" of an earlier run of this job")]
    EarlierRun,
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

/// Whether `job` may add its part to these.
pub fn admit(job: &Job, parts: &[Part]) -> Result<(), Conflict> {
    let is_open = |part: &Part| Ledger::load(part).ledger.exit_status.is_none();
    let Some(first) = parts.first() else { return Ok(()) };
    if job.shared_id.is_none() {
        return Err(if is_open(first) { Conflict::Unnamed } else { Conflict::Ended });
    }
    // A part that names no job yet is a node's that is starting at this moment.
    for other in parts.iter().filter_map(job_of) {
        match other.node {
            _ if other.shared_id != job.shared_id => return Err(Conflict::OtherJob),
            Some(node) if job.node == Some(node) => return Err(Conflict::SameNode(node)),
            _ => (),
        }
    }
    if is_unique(job) || parts.iter().any(is_open) { Ok(()) } else { Err(Conflict::EarlierRun) }
}

/// Reads no more than it must, since every node asks this of every other.
fn job_of(part: &Part) -> Option<Job> {
    let (mut segment, mut entries) = (Segment::open(part.segments.first()?).ok()?, Vec::new());
    segment.next_block(&mut entries).ok()?;
    match entries.first() {
        Some(Entry::Record(_, record)) if segment.is_first() => match &**record {
            Record::Job(job) => Some(job.clone()),
            _ => None,
        },
        _ => Ledger::load(part).ledger.job,
    }
}

/// Refuses ledgers of different jobs. Where they may be of one, but something is in doubt, it says what.
pub fn check(ledgers: &[Ledger]) -> Result<Option<String>, Mismatch> {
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
    if !is_unique(first) && !are_simultaneous(ledgers) {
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
fn are_simultaneous(ledgers: &[Ledger]) -> bool {
    let end = |ledger: &Ledger| {
        ledger.exit_status.map_or(f64::INFINITY, |_| started(ledger) + ledger.now.seconds())
    };
    let mut spans: Vec<(f64, f64)> = ledgers.iter().map(|ledger| (started(ledger), end(ledger))).collect();
    spans.sort_by(|one, other| one.0.total_cmp(&other.0));
    let mut reach = spans[0].1;
    spans.into_iter().all(|(start, end)| {
        let overlaps = start <= reach;
        reach = reach.max(end);
        overlaps
    })
}

/// A launch script hides torchrun's arguments, but the ranks that it started still fit together.
fn complete_each_other(ledgers: &[Ledger]) -> Result<String, Mismatch> {
    let size = world_size(&ledgers[0]);
    if size.is_none() || ledgers.iter().any(|ledger| world_size(ledger) != size) {
        return Err(Mismatch(format!(
            "they share neither a launcher nor a process group (if they are nodes of one job, record them \
             with {JOB_VARIABLE} set to one name)"
        )));
    }
    match repeated(ledgers.iter().flat_map(ranks_of)) {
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
