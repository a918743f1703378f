//! `vramscope top`: who holds what on each GPU, now.

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use vramscope_top::prometheus::{Exporter, parse_address};
use vramscope_top::{Observer, screen};

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Print one snapshot and exit, as it also does when stdout is no terminal
    #[arg(long)]
    once: bool,

    /// Write one snapshot as JSON too, and exit; `-` writes it to stdout in place of the text
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Serve metrics at /metrics in place of the screen: PORT (on loopback) or HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = parse_address, conflicts_with_all = ["once", "json"])]
    prometheus: Option<SocketAddr>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let style = output::style_for(&io::stdout());
    let has_screen = io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    if let Some(address) = args.prometheus {
        let exporter = Exporter::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        crate::say(format_args!("serving http://{}/metrics", exporter.address()?));
        exporter.serve();
    } else if has_screen && !args.once && args.json.is_none() {
        if let Some(pid) = screen::run(style.colour).context("cannot use this terminal; try --once")? {
            return super::attach::with_defaults(pid);
        }
    } else {
        let snapshot = Observer::default().snapshot();
        if !output::replaces_text(args.json.as_deref()) {
            output::print(io::stdout(), &vramscope_top::text(&snapshot, &style))?;
        }
        if let Some(path) = &args.json {
            output::write_json(path, &snapshot)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
