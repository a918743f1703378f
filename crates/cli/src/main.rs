//! The `vramscope` command: arguments in, an exit status out.

mod accept;
mod commands;
mod files;
mod output;
mod recordings;
mod settings;

use std::process::ExitCode;

use clap::Parser;
use vramscope_supervisor::say;

const BAD_INPUT: u8 = 2;

/// Says what holds a PyTorch job's GPU memory, which line did it, and the edit that cures it.
#[derive(Parser)]
#[command(name = "vramscope", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    Cli::parse().command.run().unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::from(BAD_INPUT)
    })
}
