//! Starts a job or attaches to one, and records it.

mod alerts;
mod backlog;
mod deaths;
mod destination;
mod journal;
mod launch;
mod launcher;
mod members;
mod node;
mod operators;
mod pids;
mod recorder;
mod requests;
mod sampler;
mod secrets;
mod signals;
mod sources;
mod symbols;
mod wakeup;
mod watch;

use std::ffi::OsString;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{ExitCode, ExitStatus};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Context;
pub use destination::{Destination, Storage};
pub use launch::{Installation, library_folder};
pub use signals::pass_on;
use vramscope_ledger::Ledger;
use vramscope_recording::Job;
use vramscope_report::printable;
use vramscope_wire::handshake;
pub use watch::{Reach, Watch, candidates};

pub enum Outcome {
    NotStarted(ExitCode),
    Finished(Finished),
}

pub struct Finished {
    pub status: ExitStatus,
    /// Absent if the supervisor itself failed.
    pub ledger: Option<Box<Ledger>>,
    pub destination: Option<Destination>,
}

fn describe(command: &[OsString], job: Job) -> Job {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Job {
        command: secrets::masked(command),
        host: rustix::system::uname().nodename().to_string_lossy().into(),
        started_unix_micros: now.as_micros() as u64,
        recorder_version: env!("CARGO_PKG_VERSION").into(),
        ..job
    }
}

pub fn supervise(command: &[OsString], storage: &Storage) -> anyhow::Result<Outcome> {
    start_and_record(command, storage, &[], false)
}

/// The job gets these environment variables too.
pub fn supervise_with(
    command: &[OsString],
    storage: &Storage,
    variables: &[(&str, OsString)],
) -> anyhow::Result<Outcome> {
    start_and_record(command, storage, variables, false)
}

/// Failed allocations are not announced. A simulated GPU refuses only a workspace, which the job does without.
pub fn supervise_simulated(command: &[OsString], storage: &Storage) -> anyhow::Result<Outcome> {
    start_and_record(command, storage, &[], true)
}

fn start_and_record(
    command: &[OsString],
    storage: &Storage,
    variables: &[(&str, OsString)],
    is_simulated: bool,
) -> anyhow::Result<Outcome> {
    let node = node::identify(command);
    let job = Job { is_simulated, ..describe(command, node.job) };
    let start = vramscope_wire::now();
    let run = format!("{}-{start:x}", std::process::id());
    let installation = Installation::find()?.preloadable()?;
    let signals = signals::Relay::prepare(command.len()).context("cannot prepare to pass signals on")?;
    let rings = handshake::Listener::bind(&run).context("cannot listen for the job's processes")?;
    let conflict =
        storage.folder.map_or(Ok(None), |folder| destination::check(folder, &job, node.has_launcher))?;
    let (destination, writer) = destination::create(storage, &job);
    // Before the job starts, so that the recording opens at every moment of the job's life.
    let mut journal = journal::Journal::new(job, start, Some(writer));
    conflict.into_iter().for_each(say);
    if let Some(notice) = node.out_of_reach {
        say(&notice);
        journal.notice(notice);
    }
    let mut child = match launch::start(command, variables, &installation, &run, &signals) {
        Ok(child) => child,
        Err(error) => {
            drop(journal);
            if let Some(destination) = destination {
                destination.discard();
            }
            return Ok(Outcome::NotStarted(launch::explain_failure(&command[0], &error)));
        }
    };
    signals.relay_to(child.id());
    let record = || {
        let mut recorder = recorder::Recorder::new(journal, rings, &run, child.id());
        if is_simulated {
            recorder.alerts.ignore_oom();
        }
        recorder.record(&mut child, &command[0])
    };
    // A bug here must not cost the job its exit status, or leave it without its parent.
    let ledger = catch_unwind(AssertUnwindSafe(record)).ok().map(Box::new);
    if ledger.is_none() {
        say("recording has stopped because of the bug above; the job is not affected");
    }
    let status = child.wait().context("cannot wait for the job")?;
    Ok(Outcome::Finished(Finished { status, ledger, destination }))
}

/// One line on stderr. Unlike `eprintln!` it survives a closed stderr.
pub fn say(message: impl std::fmt::Display) {
    let line = format!("vramscope: {}\n", printable(&message.to_string()));
    let _ = std::io::stderr().write_all(line.as_bytes());
}
