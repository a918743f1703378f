use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::ExitCode;

use vramscope_ledger::Ledger;
use vramscope_recording::{Part, Readers};
use vramscope_supervisor::{Destination, Finished, Outcome, Storage};
use vramscope_timeline::page::{Machine, trace};

use crate::output::Output;
use crate::say;

pub const DEFAULT_MAX_SIZE: u32 = 1024;

#[derive(clap::Args)]
pub struct Args {
    /// The folder to record into [default: a new vramscope-N]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,

    /// The most that the recording may take on disk; past it, only the oldest raw events go
    #[arg(long, value_name = "MIB", default_value_t = DEFAULT_MAX_SIZE, value_parser = clap::value_parser!(u32).range(1..))]
    max_size: u32,

    /// Let other users read the recording, which holds your source code, as far as the umask allows
    #[arg(long)]
    share: bool,

    #[command(flatten)]
    verdict: Output,

    /// The command to run, after `--`
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.verdict.check_destinations(args.output.as_deref())?;
    let storage = Storage {
        folder: args.output.as_deref(),
        cap: u64::from(args.max_size) << 20,
        readers: if args.share { Readers::Anyone } else { Readers::Owner },
    };
    let Finished { status, ledger, destination } =
        match vramscope_supervisor::supervise(&args.command, &storage)? {
            Outcome::NotStarted(status) => return Ok(status),
            Outcome::Finished(finished) => finished,
        };
    // From here on no trouble of ours, not even a bug, may change the job's status.
    let emit = |mut ledger: Box<Ledger>| {
        crate::settings::read_into(&mut ledger);
        emit(&args.verdict, &ledger, destination.as_ref())
    };
    let verdict = catch_unwind(AssertUnwindSafe(|| ledger.map(emit))).ok().flatten();
    if let Some(destination) = destination {
        say(format_args!("recorded in {}", destination.folder.display()));
    }
    Ok(verdict.filter(|_| status.success()).unwrap_or_else(|| vramscope_supervisor::pass_on(status)))
}

pub fn emit(verdict: &Output, ledger: &Ledger, destination: Option<&Destination>) -> ExitCode {
    let mut report = vramscope_wording::report(std::slice::from_ref(ledger));
    // Many images set NODE_RANK for a job of one node, so a node that knows no count looks for the others.
    let is_one_of_several = |Destination { folder, .. }: &&Destination| {
        let job = ledger.job.as_ref().filter(|job| job.shared_id.is_some());
        job.is_some_and(|job| job.nodes.is_some() || Part::find(folder).is_ok_and(|parts| parts.len() > 1))
    };
    if let Some(folder) = destination.filter(is_one_of_several).map(|own| own.folder.display()) {
        report.notices.push(format!(
            "this verdict is of one node: `vramscope report {folder}` joins those recorded there"
        ));
    }
    let machines = || {
        // With no recording on disk, the ledger's summaries are the whole timeline.
        let part = destination.and_then(|own| Part::find(&own.part).ok()?.pop());
        let part = part.unwrap_or(Part { folder: PathBuf::new(), segments: Vec::new() });
        vec![Machine { ledger, timelines: trace(ledger, &part, 1) }]
    };
    let (report, status) = verdict.judge(report);
    if let Err(error) =
        verdict.write(&report, destination.map(|own| own.folder.as_path()), machines, std::io::stderr())
    {
        say(format_args!("{error:#}"));
    }
    status
}
