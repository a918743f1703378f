use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use vramscope_ledger::Ledger;
use vramscope_recording::Part;
use vramscope_timeline::page::{Machine, trace};

use crate::output::Output;
use crate::say;
use crate::supervisor::{self, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// The folder to record into [default: a new vramscope-N]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,

    /// The most that the recording may take on disk; past it, only the oldest raw events go
    #[arg(long, value_name = "MIB", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    max_size: u32,

    #[command(flatten)]
    verdict: Output,

    /// The command to run, after `--`
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.verdict.check_destinations(args.output.as_deref())?;
    let finished =
        match supervisor::supervise(&args.command, args.output.as_deref(), u64::from(args.max_size) << 20)? {
            Outcome::NotStarted(status) => return Ok(status),
            Outcome::Finished(finished) => finished,
        };
    // From here on the job's own status matters more than any trouble of ours.
    let folder = finished.folder.as_deref();
    let verdict =
        finished.ledger.map_or(Ok(ExitCode::SUCCESS), |ledger| emit(&args.verdict, &ledger, folder));
    let verdict = verdict.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::from(crate::BAD_INPUT)
    });
    if let Some(folder) = finished.folder {
        say(format_args!("recorded in {}", folder.display()));
    }
    Ok(if finished.status.success() { verdict } else { supervisor::pass_on(finished.status) })
}

fn emit(verdict: &Output, ledger: &Ledger, folder: Option<&Path>) -> anyhow::Result<ExitCode> {
    let mut report = vramscope_diagnose::report(std::slice::from_ref(ledger));
    let own = folder.zip(ledger.job.as_ref());
    if let Some((folder, _)) = own.filter(|(_, job)| job.shared_id.is_some()) {
        let folder = folder.display();
        report.notices.push(format!(
            "this verdict is of one node: `vramscope report {folder}` joins those recorded there"
        ));
    }
    let machines = || {
        // With no recording on disk, the ledger's summaries are the whole timeline.
        let part =
            own.and_then(|(folder, job)| Part::find(&folder.join(supervisor::part_name(job))).ok()?.pop());
        let part = part.unwrap_or(Part { folder: PathBuf::new(), segments: Vec::new() });
        vec![Machine { ledger, timelines: trace(ledger, &part, 1) }]
    };
    verdict.emit(report, machines, std::io::stderr())
}
