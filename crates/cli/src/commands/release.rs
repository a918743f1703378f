//! `vramscope release`: processes give back what they no longer use.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use vramscope_supervisor::{Reach, Watch};
use vramscope_top::Observer;
use vramscope_top::release::{Target, release, unrecorded};

use crate::output;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct Args {
    /// Ask this process
    #[arg(long, group = "target")]
    pid: Option<u32>,

    /// Ask every process on this GPU, numbered as in nvidia-smi
    #[arg(long, value_name = "N", group = "target")]
    gpu: Option<u32>,

    /// Attach to a process that is not recorded, for as long as it takes to ask it
    #[arg(long)]
    attach: bool,

    /// Write the outcome as JSON too; `-` writes it to stdout in place of the text
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let target = args.pid.map(Target::Pid).or(args.gpu.map(Target::Gpu)).context("give --pid or --gpu")?;
    let mut observer = Observer::default();
    let mut watches = Vec::new();
    for pid in if args.attach { unrecorded(&mut observer, target) } else { Vec::new() } {
        let target = vramscope_attach::Target::find(pid).map_err(anyhow::Error::from);
        match target.and_then(|target| Watch::begin(target, Reach::Process, None)) {
            Ok(watch) => watches.push(watch),
            Err(error) if args.pid.is_some() => return Err(error),
            Err(error) => crate::say(error),
        }
    }
    watches.iter_mut().for_each(Watch::take_census);
    let outcome = std::thread::scope(|scope| {
        let asking = scope.spawn(|| release(&mut observer, target));
        while !watches.is_empty() && !asking.is_finished() {
            watches.iter_mut().for_each(Watch::turn);
        }
        asking.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    watches.into_iter().for_each(|watch| drop(watch.end()));
    let outcome = outcome?;
    if !output::replaces_text(args.json.as_deref()) {
        output::print(io::stdout(), &outcome.text())?;
    }
    if let Some(path) = &args.json {
        output::write_json(path, &outcome)?;
    }
    Ok(ExitCode::SUCCESS)
}
