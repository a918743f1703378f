use std::path::PathBuf;
use std::process::ExitCode;

use crate::output::Output;
use crate::recordings::Recording;

#[derive(clap::Args)]
pub struct Args {
    /// Folders that `vramscope run` recorded into
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,

    /// Which run of a folder that holds several, counting from 1 [default: the latest]
    #[arg(long, value_name = "N")]
    run: Option<u32>,

    #[command(flatten)]
    verdict: Output,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.verdict.check_destinations(None)?;
    let recording = Recording::open_run(&args.folders, args.run)?.with_settings();
    args.verdict.emit(recording.report(), || recording.machines(), std::io::stdout())
}
