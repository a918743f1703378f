//! Applies a recording's edits, and on request proves them by running the job again.

mod plan;
mod probe;
mod rerun;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use vramscope_report::render::Style;
use vramscope_report::{Applicability, Finding};

use self::plan::Plan;
use self::rerun::{Before, Rerun, rerun};
use crate::files::with_changed_words;
use crate::output::style_for;
use crate::recordings::Recording;
use crate::say;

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

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let recording = Recording::open(&args.folders)?.with_settings();
    let (report, style) = (recording.report(), style_for(&io::stderr()));
    let mut plan = Plan::default();
    for finding in report.findings.iter().filter(|finding| finding.is_alarm()) {
        let why_not = match (finding.applicability, &finding.unsafe_because) {
            (None, _) => "there is no edit for it".into(),
            (Some(Applicability::Unsafe), reason) if !args.allow_unsafe => {
                format!(
                    "its edit needs --unsafe, because {}",
                    reason.as_deref().unwrap_or("it may change the results")
                )
            }
            _ if plan.add(finding, &recording)? => continue,
            _ => "its edit cannot be made here: run again after the others, or make it yourself".into(),
        };
        let words = finding.fix.as_ref().map_or(String::new(), |fix| format!(". The fix: {fix}"));
        say(format_args!("{}: {why_not}{words}", name(finding, &style)));
    }
    if plan.findings.is_empty() {
        say("nothing to edit");
        return Ok(ExitCode::SUCCESS);
    }
    if args.diff {
        return plan.files.print(&style, io::stdout()).map(|()| ExitCode::SUCCESS);
    }
    plan.files.write()?;
    // From here on status 2 would be untrue, since it says that no file was edited.
    let before = Before { ledgers: &recording.ledgers, report: &report };
    let is_done =
        finish(&plan, &before, &args.command, &style).inspect_err(|error| say(format_args!("{error:#}")));
    Ok(if matches!(is_done, Ok(true)) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Says what was edited, and runs the command if there is one. Returns whether all went well.
fn finish(plan: &Plan, before: &Before, command: &[OsString], style: &Style) -> anyhow::Result<bool> {
    plan.findings.iter().for_each(|finding| say(format_args!("{}: edited", name(finding, style))));
    plan.files.print(style, io::stdout())?;
    let mut command = command.to_vec();
    for new in plan.findings.iter().filter_map(|finding| finding.command.as_ref()) {
        let recorded = before.report.job.as_ref().map_or(&[][..], |job| &job.command);
        say(vramscope_wording::capacity::plan::new_command(new));
        if command.len() == recorded.len() {
            command = with_changed_words(&command, recorded, new);
        }
    }
    if command.is_empty() {
        return Ok(true);
    }
    match rerun(plan, before, &command, style).unwrap_or_else(|error| Rerun::Failed(format!("{error:#}"))) {
        Rerun::Cured => Ok(true),
        Rerun::Unproved => Ok(false),
        Rerun::Failed(reason) => {
            plan.files.undo()?;
            say(format_args!("{reason}, so the edits were undone"));
            Ok(false)
        }
    }
}

fn name(finding: &Finding, style: &Style) -> String {
    let place = finding.locations.first().map(|at| format!(" at {}:{}", style.shorten(&at.file), at.line));
    format!("{}{}", finding.kind, place.unwrap_or_default())
}
