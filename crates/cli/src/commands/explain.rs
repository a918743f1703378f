//! `vramscope explain`: a verdict from what a job has already left behind.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use vramscope_diagnose::postmortem::{self, Log, Replayed};
use vramscope_import::Input;
use vramscope_ledger::Ledger;
use vramscope_recording::Entry;
use vramscope_report::printable;
use vramscope_timeline::History;
use vramscope_timeline::page::{Machine, trace};

use crate::output::Output;

/// Work that is done sooner than this shows no progress bar.
const QUIET_TIME: Duration = Duration::from_millis(700);

#[derive(clap::Args)]
pub struct Args {
    /// Logs, nvidia-smi output, memory summaries or snapshots; plain, gzip or zstd. `-` is stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.output.check_destinations(None)?;
    let (mut texts, mut snapshots, mut traces) = (Vec::new(), Vec::new(), Vec::new());
    let mut progress = Progress::new();
    for path in &args.files {
        let name = if path == Path::new("-") { "stdin".into() } else { path.display().to_string() };
        match read(path, &name, &mut progress).with_context(|| format!("cannot read {name}"))? {
            Input::Text(text) => texts.push(Log { name, text }),
            Input::Snapshot(snapshot) => {
                progress.begin("replaying", &name, Some(snapshot.events() as u64));
                snapshots.push(Replayed::new(name, &snapshot, |events| progress.advance(events)));
                if args.output.wants_page() {
                    let history = |each: &mut dyn FnMut(&Entry)| snapshot.replay(each);
                    let ledger = history.replay(&mut Ledger::apply);
                    traces.push((trace(&ledger, &history, args.files.len()), ledger));
                }
            }
        }
    }
    let report = postmortem::report(&texts, snapshots);
    drop(progress);
    let machines =
        traces.iter_mut().map(|(timelines, ledger)| Machine { ledger, timelines: std::mem::take(timelines) });
    args.output.emit(report, || machines.collect(), io::stdout())
}

fn read(path: &Path, name: &str, progress: &mut Progress) -> anyhow::Result<Input> {
    if path == Path::new("-") {
        progress.begin("reading", name, None);
        return Ok(vramscope_import::read(Watched(io::stdin().lock(), progress))?);
    }
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        bail!("it is a folder; name the files in it, or use `vramscope report` if it is a recording");
    }
    progress.begin("reading", name, metadata.is_file().then_some(metadata.len()));
    Ok(vramscope_import::read(Watched(file, progress))?)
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

struct Watched<'a, R>(R, &'a mut Progress);

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&length| self.1.advance(length as u64))
    }
}
