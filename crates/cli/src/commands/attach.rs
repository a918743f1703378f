//! `vramscope attach`: the verdict on a job that was started without vramscope.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};
use vramscope_attach::Target;
use vramscope_recording::Readers;
use vramscope_report::Report;
use vramscope_supervisor::{Reach, Storage, Watch, candidates};
use vramscope_top::control::Supervisor;

use super::run::{DEFAULT_MAX_SIZE, emit};
use crate::output::Output;
use crate::say;

const DEFAULT_SECONDS: &str = "20";

#[derive(clap::Parser)]
pub struct Args {
    /// The job's first process, or any one of them; its descendants are taken in too
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pid: u32,

    /// How long to watch; Ctrl-C ends it sooner. A leak needs five steps or more to show
    #[arg(long = "for", value_name = "SECONDS", default_value = DEFAULT_SECONDS, value_parser = seconds)]
    length: Duration,

    /// The folder to record into [default: a new vramscope-N]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,

    #[command(flatten)]
    verdict: Output,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let length = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    length.ok_or("give a number of seconds, such as 30")
}

/// As `vramscope attach PID`, with no options.
pub fn with_defaults(pid: u32) -> anyhow::Result<ExitCode> {
    run(<Args as clap::Parser>::try_parse_from(["attach", &pid.to_string()])?)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.verdict.check_destinations(args.output.as_deref())?;
    let target = Target::find(args.pid)?;
    if let Some(report) = ask_its_supervisor(&target) {
        anyhow::ensure!(
            args.output.is_none() && !args.verdict.wants_page(),
            "`vramscope run` is recording this job already: give its recording to `vramscope report`, or leave out --output and --html"
        );
        say("`vramscope run` is recording this job already, and this is its verdict so far");
        return args.verdict.emit(report, Vec::new, io::stderr());
    }
    let cap = u64::from(DEFAULT_MAX_SIZE) << 20;
    let storage = Storage { folder: args.output.as_deref(), cap, readers: Readers::Owner };
    let mut watch = Watch::begin(target, Reach::Descendants, Some(&storage))?;
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // A second one ends the command at once, which the job does not mind.
        signal_hook::flag::register_conditional_default(signal, is_interrupted.clone())?;
        signal_hook::flag::register(signal, is_interrupted.clone())?;
    }
    say(announcement(&watch, args.length));
    let began = Instant::now();
    watch.until(|watch| {
        began.elapsed() >= args.length || is_interrupted.load(Ordering::Relaxed) || watch.has_ended()
    });
    watch.take_census();
    let (ledger, destination) = watch.end();
    let status = emit(&args.verdict, &ledger, destination.as_ref());
    destination.inspect(|destination| say(format_args!("recorded in {}", destination.folder.display())));
    Ok(status)
}

fn announcement(watch: &Watch, length: Duration) -> String {
    let who = match watch.count() {
        1 => "1 process".into(),
        count => format!("{count} processes"),
    };
    let methods: Vec<String> = watch.methods.iter().map(ToString::to_string).collect();
    let by =
        if methods.is_empty() { String::new() } else { format!(", reached by {}", methods.join(" and ")) };
    format!("watching {who} for {} s{by}; Ctrl-C gives the verdict sooner", length.as_secs_f64())
}

/// An agent that is there already is the gentlest way in.
fn ask_its_supervisor(target: &Target) -> Option<Report> {
    let pids = candidates(target, Reach::Descendants);
    let run =
        |&pid: &u32| vramscope_monitor::process::environment(pid)?.get(vramscope_wire::SUPERVISOR_VARIABLE);
    pids.iter().filter_map(run).find_map(|run| Supervisor::of_run(&run).report().ok())
}
