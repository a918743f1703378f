//! Applies a recording's edits, and on request proves them by running the job again.

mod file;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use similar::TextDiff;
use vramscope_recording::Readers;
use vramscope_report::diff::{Status, compare};
use vramscope_report::render::Style;
use vramscope_report::{Applicability, Finding, Report, printable};
use vramscope_supervisor::{Outcome, Storage};

use self::file::File;
use crate::output::style_for;
use crate::recordings::Recording;
use crate::say;

const RECORDING_CAP: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// Folders that `vramscope run` recorded into
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,

    /// Print the patch, and change nothing
    #[arg(long, conflicts_with = "command")]
    diff: bool,

    /// Also make the edits that may change the results
    #[arg(long = "unsafe")]
    allow_unsafe: bool,

    /// Run this afterwards to see whether the findings are gone, and undo the edits if it fails
    #[arg(value_name = "CMD", last = true)]
    command: Vec<OsString>,
}

/// The edits that will be made, and the findings that they are for.
#[derive(Default)]
struct Plan<'a> {
    files: BTreeMap<&'a str, File>,
    findings: Vec<&'a Finding>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let recording = Recording::open(&args.folders)?;
    let (report, style) = (recording.report(), style_for(&io::stderr()));
    let mut plan = Plan::default();
    for finding in report.findings.iter().filter(|finding| finding.is_alarm()) {
        let why_not = match finding.applicability {
            None => "no edit is sure",
            Some(Applicability::Unsafe) if !args.allow_unsafe => {
                "its edit may change the results, so it needs --unsafe"
            }
            Some(_) if plan.add(finding, &recording)? => continue,
            Some(_) => "its edit cannot be made here: run again after the others, or make it yourself",
        };
        let words = finding.fix.as_ref().map_or(String::new(), |fix| format!(". The fix: {fix}"));
        say(format_args!("{}: {why_not}{words}", name(finding, &style)));
    }
    if plan.findings.is_empty() {
        say("nothing to edit");
        return Ok(ExitCode::SUCCESS);
    }
    if args.diff {
        return plan.print(&style).map(|()| ExitCode::SUCCESS);
    }
    plan.write(File::edited)?;
    plan.print(&style)?;
    plan.findings.iter().for_each(|finding| say(format_args!("{}: edited", name(finding, &style))));
    if args.command.is_empty() { Ok(ExitCode::SUCCESS) } else { prove(&plan, &report, &args.command, &style) }
}

fn name(finding: &Finding, style: &Style) -> String {
    let place = finding.locations.first().map(|at| format!(" at {}:{}", style.shorten(&at.file), at.line));
    format!("{}{}", finding.kind, place.unwrap_or_default())
}

impl<'a> Plan<'a> {
    /// Takes all of a finding's edits or none, and says which.
    fn add(&mut self, finding: &'a Finding, recording: &Recording) -> anyhow::Result<bool> {
        let mut changes = BTreeMap::new();
        for name in finding.edits.iter().map(|edit| edit.file.as_str()) {
            if !self.files.contains_key(name) {
                let mut sources = recording.ledgers.iter().flat_map(|ledger| ledger.code.users_files());
                let (_, text) =
                    sources.find(|&(file, _)| file == name).context("the recording lacks the source")?;
                self.files.insert(name, File::open(name, text)?);
            }
            let Some(all) = self.files[name].with(finding.edits.iter().filter(|edit| edit.file == name))
            else {
                return Ok(false);
            };
            changes.insert(name, all);
        }
        for (name, file) in &mut self.files {
            changes.remove(name).into_iter().for_each(|all| file.set(all));
        }
        self.findings.push(finding);
        Ok(true)
    }

    fn changed(&self) -> impl Iterator<Item = &File> {
        self.files.values().filter(|file| file.edited() != file.original)
    }

    fn write(&self, contents: impl Fn(&File) -> Vec<u8>) -> anyhow::Result<()> {
        let staged: Vec<_> =
            self.changed().map(|file| file.stage(&contents(file))).collect::<Result<_, _>>()?;
        self.changed().zip(staged).try_for_each(|(file, staged)| {
            staged
                .persist(&file.path)
                .map(drop)
                .with_context(|| format!("cannot replace {}", file.path.display()))
        })
    }

    /// Exact bytes for `patch -p0`, and escaped ones for a terminal.
    fn print(&self, style: &Style) -> anyhow::Result<()> {
        let mut patch = Vec::new();
        for file in self.changed() {
            let (path, edited) = (file.path.to_string_lossy(), file.edited());
            let name = style.shorten(&path);
            TextDiff::from_lines(&file.original[..], &edited[..])
                .unified_diff()
                .header(name, name)
                .to_writer(&mut patch)?;
        }
        if io::stdout().is_terminal() {
            let lines = String::from_utf8_lossy(&patch)
                .lines()
                .map(|line| printable(line).into_owned() + "\n")
                .collect::<String>();
            patch = lines.into_bytes();
        }
        match io::stdout().write_all(&patch).and_then(|()| io::stdout().flush()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("cannot print"),
            _ => Ok(()),
        }
    }

    fn undo(&self) -> anyhow::Result<()> {
        for file in self.changed() {
            let is_as_left = std::fs::read(&file.path).is_ok_and(|now| now == file.edited());
            anyhow::ensure!(
                is_as_left,
                "{} changed while the job ran, so the edits were not undone",
                file.path.display()
            );
        }
        self.write(|file| file.original.clone())
    }
}

/// Succeeds only if the job does, and every finding that was edited for is gone.
fn prove(plan: &Plan, before: &Report, command: &[OsString], style: &Style) -> anyhow::Result<ExitCode> {
    let storage = Storage { folder: None, cap: RECORDING_CAP, readers: Readers::Owner };
    let finished = match vramscope_supervisor::supervise(command, &storage) {
        Ok(Outcome::Finished(finished)) if finished.status.success() => finished,
        outcome => {
            plan.undo()?;
            match outcome? {
                Outcome::Finished(finished) => {
                    say(format_args!("the edited job failed ({}), so the edits were undone", finished.status))
                }
                Outcome::NotStarted(_) => say("the job did not start, so the edits were undone"),
            }
            return Ok(ExitCode::FAILURE);
        }
    };
    let ledger = finished.ledger.context("the job ran, but was not recorded, so the edits are unproved")?;
    let after = vramscope_wording::report(std::slice::from_ref(&*ledger));
    let has_worked =
        after.processes.iter().flat_map(|process| &process.devices).any(|device| device.allocations > 0);
    anyhow::ensure!(
        has_worked,
        "the command made no tensor, so the edits are unproved: give the one that was recorded"
    );
    let mut is_cured = true;
    for change in compare(before, &after, Default::default()).findings {
        let now = change.after.filter(Finding::is_alarm);
        match (change.before.filter(|old| plan.findings.contains(&old)), now) {
            (Some(old), None) => say(format_args!("{}: gone", name(&old, style))),
            (Some(_), Some(now)) => {
                is_cured = false;
                say(format_args!("{}: still there: {}", name(&now, style), now.summary));
            }
            (None, Some(new)) if change.status == Status::New => {
                say(format_args!("{}: new: {}", name(&new, style), new.summary))
            }
            (None, _) => (),
        }
    }
    if let Some(destination) = finished.destination {
        say(format_args!("recorded in {}", destination.folder.display()));
    }
    Ok(if is_cured { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
