//! Runs the edited job, and says of each finding whether it is gone.
//!
//! A finding is also absent from a job that crashed, stopped early or took another path. So it is "gone" only if
//! no process died, its edited statements ran, and the job got at least as far as the recorded one.

use std::collections::BTreeMap;
use std::ffi::OsString;

use vramscope_ledger::{Ledger, Process};
use vramscope_recording::Readers;
use vramscope_report::diff::{Status, compare};
use vramscope_report::render::Style;
use vramscope_report::{Count, Finding, Report};
use vramscope_supervisor::{Finished, Outcome, Storage};

use super::name;
use super::plan::Plan;
use super::probe::{Probe, Statement};
use crate::say;

const RECORDING_CAP: u64 = 1 << 30;

pub enum Rerun {
    Cured,
    /// The job ran, but a finding remains or was not put to the test.
    Unproved,
    /// The edits may have broken the job, for this reason.
    Failed(String),
}

/// The job as it was recorded.
pub struct Before<'a> {
    pub ledgers: &'a [Ledger],
    pub report: &'a Report,
}

pub fn rerun(plan: &Plan, before: &Before, command: &[OsString], style: &Style) -> anyhow::Result<Rerun> {
    let (owners, statements): (Vec<&Finding>, Vec<Statement>) = plan.statements().unzip();
    let probe = Probe::new(&statements)?;
    let storage = Storage { folder: None, cap: RECORDING_CAP, readers: Readers::Owner };
    let Finished { status, ledger, destination } =
        match vramscope_supervisor::supervise_with(command, &storage, &[probe.variable()])? {
            Outcome::NotStarted(_) => return Ok(Rerun::Failed("the job did not start".into())),
            Outcome::Finished(finished) => finished,
        };
    if !status.success() {
        return Ok(Rerun::Failed(format!("the edited job failed ({status})")));
    }
    let Some(ledger) = ledger else {
        say("the job ran, but was not recorded, so the edits are unproved");
        return Ok(Rerun::Unproved);
    };
    if let Some(dead) = ledger.processes.iter().find(|process| process.has_died()) {
        let pid = dead.about.pid.map_or(String::new(), |pid| format!(" ({pid})"));
        return Ok(Rerun::Failed(format!("a process of the edited job{pid} failed")));
    }
    let after = vramscope_wording::report(std::slice::from_ref(&*ledger));
    let mut result = Rerun::Cured;
    for change in compare(before.report, &after, Default::default()).findings {
        let now = change.after.filter(Finding::is_alarm);
        match (change.before.filter(|old| plan.findings.contains(&old)), now) {
            (Some(old), None) => {
                let mut own = (0..statements.len()).filter(|&index| *owners[index] == old);
                let skipped = own.find(|&index| !probe.has_run(index, &ledger)).map(|index| {
                    let Statement { path, lines } = &statements[index];
                    format!(
                        "{}:{} was not seen to run",
                        style.shorten(&path.to_string_lossy()),
                        lines.start()
                    )
                });
                let gaps = || after.approximate.then(|| "the new recording has gaps".into());
                match skipped.or_else(|| shortfall(plan, &old, before.ledgers, &ledger)).or_else(gaps) {
                    None => say(format_args!("{}: gone", name(&old, style))),
                    Some(reason) => {
                        result = Rerun::Unproved;
                        say(format_args!(
                            "{}: unproved: {reason}. Give the command that was recorded",
                            name(&old, style)
                        ));
                    }
                }
            }
            (Some(_), Some(now)) => {
                result = Rerun::Unproved;
                say(format_args!("{}: still there: {}", name(&now, style), now.summary));
            }
            (None, Some(new)) if change.status == Status::New => {
                say(format_args!("{}: new: {}", name(&new, style), new.summary))
            }
            (None, _) => (),
        }
    }
    if let Some(destination) = destination {
        say(format_args!("recorded in {}", destination.folder.display()));
    }
    Ok(result)
}

/// How the new run fell short of the old one, in its processes, its backward passes, or how often it ran a line.
/// The lines are the finding's own and the one that ran most often.
fn shortfall(plan: &Plan, finding: &Finding, old: &[Ledger], new: &Ledger) -> Option<String> {
    // The command starts one machine's part of the job.
    let old = old
        .iter()
        .find(|ledger| ledger.job.as_ref().map(|job| &job.host) == new.job.as_ref().map(|job| &job.host))
        .or(old.first())?;
    let both =
        |count: fn(&Process) -> u64| [old, new].map(|ledger| ledger.processes.iter().map(count).sum::<u64>());
    let (before, after) = (runs_by_line(old), runs_by_line(new));
    let busiest = before.iter().max_by_key(|&(_, runs)| runs).map(|(&place, _)| place);
    let lines = finding.locations.first().map(|at| (at.file.as_str(), at.line)).into_iter().chain(busiest);
    let runs = lines.map(|(file, line)| {
        let now = plan.lines_after(file, line).into_iter().filter_map(|line| after.get(&(file, line))).max();
        let counts = [before.get(&(file, line)), now];
        (counts.map(|count| count.copied().unwrap_or(0)), format!("runs of line {line}"))
    });
    let totals = [
        (both(|process| u64::from(has_tensors(process))), "processes with tensors".to_owned()),
        (both(|process| process.backwards), "backward passes".to_owned()),
    ];
    let ([then, now], what) = totals.into_iter().chain(runs).find(|([then, now], _)| now < then)?;
    Some(format!(
        "the job did not get as far: {} {what}, where the recording has {}",
        Count(now),
        Count(then)
    ))
}

fn has_tensors(process: &Process) -> bool {
    process.heaps.iter().any(|heap| heap.is_tensors() && heap.allocations > 0)
}

/// How often each of the user's lines ran, in the process where it ran most, as far as its allocations show.
fn runs_by_line(ledger: &Ledger) -> BTreeMap<(&str, u32), u64> {
    let heaps = ledger.processes.iter().flat_map(|process| &process.heaps).filter(|heap| heap.is_tensors());
    let mut lines = BTreeMap::new();
    for site in heaps.flat_map(|heap| &heap.sites).filter(|site| !site.in_backward) {
        // A model allocates more often with gradients than without, so its calls are counted instead.
        let runs = if site.call.is_some() { site.retention.calls } else { site.retention.iterations };
        for place in ledger.code.places(site.stack).filter(|place| place.is_users) {
            let most: &mut u64 = lines.entry((place.file, place.line)).or_default();
            *most = runs.max(*most);
        }
    }
    lines
}
