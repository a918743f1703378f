//! `vramscope explain`: a verdict from what a job has already left behind.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use vramscope_import::{Input, Visitor};
use vramscope_ledger::Ledger;
use vramscope_recording::Entry;
use vramscope_report::printable;
use vramscope_timeline::page::{Machine, trace};
use vramscope_timeline::{History, Timeline};
use vramscope_wording::logs::{self, Log, Replayed, Skipped};

use crate::output::Output;

/// Work that is done sooner than this shows no progress bar.
const QUIET_TIME: Duration = Duration::from_millis(700);

#[derive(clap::Args)]
pub struct Args {
    /// Logs, nvidia-smi output, memory summaries or snapshots: plain, gzip or zstd, or in a folder, tar or zip. `-` is stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.output.check_destinations(None)?;
    let mut gathered = Gathered {
        logs: Vec::new(),
        snapshots: Vec::new(),
        skipped: Vec::new(),
        traces: args.output.wants_page().then(Vec::new),
        files_given: args.files.len(),
        progress: Progress::new(),
    };
    for path in &args.files {
        if path == Path::new("-") {
            vramscope_import::read_stream("stdin", &mut io::stdin().lock(), &mut gathered)
                .context("cannot read stdin")?;
        } else {
            vramscope_import::read_path(path, &mut gathered)
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
    }
    let Gathered { logs, snapshots, skipped, traces, progress, .. } = gathered;
    let report = logs::report(&logs, snapshots, &skipped);
    drop(progress);
    let mut traces = traces.unwrap_or_default();
    let machines =
        traces.iter_mut().map(|(timelines, ledger)| Machine { ledger, timelines: std::mem::take(timelines) });
    args.output.emit(report, || machines.collect(), io::stdout())
}

/// What is kept of each file. A snapshot is large, so each is replayed and dropped before the next is read.
struct Gathered {
    logs: Vec<Log>,
    snapshots: Vec<Replayed>,
    skipped: Vec<Skipped>,
    /// Only if a page is wanted.
    traces: Option<Vec<(Vec<Timeline>, Ledger)>>,
    files_given: usize,
    progress: Progress,
}

impl Visitor for Gathered {
    fn begin(&mut self, name: &str, length: Option<u64>) {
        self.progress.begin("reading", name, length);
    }

    fn advance(&mut self, bytes: u64) {
        self.progress.advance(bytes);
    }

    fn found(&mut self, name: String, input: Input) {
        let snapshot = match input {
            Input::Text(text) => return self.logs.push(Log { name, text }),
            Input::Snapshot(snapshot) => snapshot,
        };
        self.progress.begin("replaying", &name, Some(snapshot.events() as u64));
        self.snapshots.push(Replayed::new(name, &snapshot, |events| self.progress.advance(events)));
        if let Some(traces) = &mut self.traces {
            let history = |each: &mut dyn FnMut(&Entry)| snapshot.replay(each);
            let ledger = history.replay(Default::default(), &mut Ledger::apply_all);
            // The page's room is shared between snapshots, and an archive does not say how many are to come.
            let sharers = self.files_given.max(self.snapshots.len());
            traces.push((trace(&ledger, &history, sharers), ledger));
        }
    }

    fn skipped(&mut self, name: String, reason: vramscope_import::Error) {
        self.skipped.push(Skipped { name, reason });
    }
}

/// A bar on a terminal's stderr that stays hidden while the work may still be quick.
struct Progress {
    bar: ProgressBar,
    show_at: Option<Instant>,
}

impl Progress {
    fn new() -> Self {
        let bar = ProgressBar::hidden().with_finish(ProgressFinish::AndClear);
        Progress { bar, show_at: Some(Instant::now() + QUIET_TIME) }
    }

    fn begin(&self, verb: &str, name: &str, length: Option<u64>) {
        let template = if length.is_some() { "{msg} {wide_bar} {percent}%" } else { "{msg} {bytes}" };
        self.bar.set_style(ProgressStyle::with_template(template).expect("a valid template"));
        self.bar.set_message(format!("{verb} {}", printable(name)));
        self.bar.set_length(length.unwrap_or(0));
        self.bar.set_position(0);
    }

    fn advance(&mut self, amount: u64) {
        if self.show_at.take_if(|time| *time <= Instant::now()).is_some() {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.inc(amount);
    }
}
