//! `vramscope diff`: what a change did to a job's memory.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use vramscope_report::diff::{Limit, Limits};
use vramscope_report::{Category, FORMAT, Report, Role};

use crate::accept::Accepted;
use crate::output::{FailOn, print, replaces_text, style_for, write_json};
use crate::recordings::Recording;

#[derive(clap::Args)]
pub struct Args {
    /// A recording's folder, or a file that --json wrote
    #[arg(value_name = "BEFORE")]
    before: PathBuf,

    /// The same, after the change
    #[arg(value_name = "AFTER")]
    after: PathBuf,

    /// Write the comparison as JSON too; `-` writes it to stdout in place of the text
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Exit with 1 if a device's peak rose by more than this, such as 5% or 200MiB
    #[arg(long, value_name = "LIMIT")]
    max_increase: Option<Limit>,

    /// Exit with 1 if a finding of this severity or worse is new
    #[arg(long, value_name = "SEVERITY")]
    fail_on: Option<FailOn>,

    /// A known finding that --fail-on ignores: KIND, KIND@FILE, KIND@FILE:LINE or KIND@FILE:FUNCTION
    #[arg(long, value_name = "FINDING")]
    accept: Vec<Accepted>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (before, mut after) = (load(&args.before)?, load(&args.after)?);
    for finding in &mut after.findings {
        finding.accepted |= args.accept.iter().any(|accepted| accepted.covers(finding));
    }
    let limits = Limits { increase: args.max_increase, new_findings: args.fail_on.map(Into::into) };
    let diff = vramscope_report::diff::compare(&before, &after, limits);
    if !replaces_text(args.json.as_deref()) {
        print(io::stdout(), &vramscope_report::render::diff_text(&diff, &style_for(&io::stdout())))?;
    }
    if let Some(path) = &args.json {
        write_json(path, &diff)?;
    }
    Ok(ExitCode::from(u8::from(!diff.failures.is_empty())))
}

fn load(path: &Path) -> anyhow::Result<Report> {
    let name = path.display();
    let report = if path.is_dir() {
        let recording = Recording::open(&[path.into()])?;
        let mut report = recording.report();
        name_every_line(&mut report, &recording);
        report
    } else {
        let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
        read_report(file).with_context(|| {
            format!("{name} is neither a recording's folder nor a report from --json (for a snapshot, `vramscope explain --json` makes one)")
        })?
    };
    // A build must not pass for want of anything to measure.
    ensure!(!report.devices.is_empty(), "{name} shows no memory in use, so there is nothing to compare");
    Ok(report)
}

fn read_report(file: File) -> anyhow::Result<Report> {
    let json: serde_json::Value = serde_json::from_reader(BufReader::new(file))?;
    let format = json["format"]
        .as_u64()
        .filter(|_| json["processes"].is_array())
        .context("it lacks a report's fields")?;
    ensure!(format <= FORMAT.into(), "it has format {format}, and this vramscope reads up to {FORMAT}");
    let mut report: Report = serde_json::from_value(json)?;
    report.findings.iter_mut().for_each(vramscope_report::Finding::migrate);
    Ok(report)
}

/// A report names only its largest lines, and a change may be spread over many small ones.
fn name_every_line(report: &mut Report, recording: &Recording) {
    let mut devices = report.devices.iter_mut();
    for ledger in &recording.ledgers {
        let used = ledger.devices.iter().filter(|device| device.was_used()).count();
        for device in devices.by_ref().take(used) {
            let Some(index) = ledger.devices.iter().position(|known| known.device == device.device) else {
                continue;
            };
            let mark = ledger.devices[index].peak.mark;
            let rows = &mut device.own_peak.as_mut().unwrap_or(&mut device.peak).rows;
            for row in rows.iter_mut().filter(|row| row.category == Category::Tensors) {
                let owner = ledger.processes.iter().find(|p| p.about.pid == row.pid && p.was_alive_at(mark));
                if let Some((process, heap)) =
                    owner.and_then(|process| Some((process, process.tensors_on(index)?)))
                {
                    let mut accounts = heap.accounts_at_device_peak(mark);
                    let shares = &ledger.devices[index].peak.split.shares;
                    if let Some(share) = shares.iter().find(|share| share.process == process.id) {
                        accounts = share.on_card(accounts);
                    }
                    accounts.retain(|account| account.role != Role::Sent);
                    row.lines = vramscope_wording::summary::lines(ledger, usize::MAX, heap, &accounts);
                }
            }
        }
    }
}
