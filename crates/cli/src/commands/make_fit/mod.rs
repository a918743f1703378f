//! `vramscope fit --fix`: finds the edits that make a job fit, proves them in simulation, and only then makes them.

mod search;
mod trials;

use std::ffi::OsString;
use std::io;

use vramscope_capacity::edits::Project;
use vramscope_fit::Plan;
use vramscope_report::{Applicability, Finding, FitPlan, Kind, PlannedChange, Verdict};
use vramscope_wording::capacity::plan as words;

use self::trials::{Simulate, Trials};
use super::fit::Answer;
use crate::output::style_for;
use crate::say;

#[derive(clap::Args)]
pub struct Options {
    /// If the job does not fit, find the fastest changes that make it fit, prove them, and edit its files
    #[arg(long, conflicts_with_all = ["search", "writes"])]
    pub fix: bool,

    /// With --fix, also allow changes of the results, such as a lower precision
    #[arg(long = "unsafe", requires = "fix")]
    allow_unsafe: bool,

    /// With --fix, print the patch and change nothing
    #[arg(long, requires = "fix")]
    pub diff: bool,
}

/// A simulated job, with the edits and changes that it was run with.
struct Version {
    answer: Answer,
    project: Project,
    plan: FitPlan,
}

/// Returns the answer for the changed job, or the original's where no change was needed or found.
pub fn run(
    options: &Options,
    plan: &Plan,
    command: &[OsString],
    original: Answer,
    simulate: Simulate,
) -> anyhow::Result<Answer> {
    if original.fit.verdict.has_room() {
        return Ok(original);
    }
    say(words::looking(&original.fit));
    let mut trials = Trials::new(plan, command, original.trial.audit().clone(), simulate);
    let ledger = original.recording.ledgers.first();
    let mut project = ledger.map_or_else(Project::default, |it| Project::new(&it.code, trials.words.clone()));
    project.has_short_batch = original.trial.audit().has_short_batch();
    project.missing_packages = original.trial.audit().missing_packages.clone();
    let unchanged =
        Version { answer: original, project, plan: FitPlan { slowdown: Some(1.0), ..FitPlan::default() } };
    let mended = mend_findings(options, &mut trials, &unchanged)?;
    let found = match mended {
        Some(mended) if mended.answer.fit.verdict.has_room() => Ok(mended),
        _ => search::run(options.allow_unsafe, &mut trials, mended.as_ref().unwrap_or(&unchanged))?,
    };
    match found {
        Ok(version) => finish(options, &trials, &unchanged.answer, version),
        Err(reasons) => {
            let mut answer = unchanged.answer;
            answer.closing_lines = reasons;
            Ok(answer)
        }
    }
}

/// A leak, or a graph that nothing uses, is cured before anything is given up for room.
fn mend_findings(options: &Options, trials: &mut Trials, base: &Version) -> anyhow::Result<Option<Version>> {
    // The trial shows that no backward pass needed the graph, which is all that keeping the results takes.
    let keeps_results =
        |it: &Finding| it.applicability == Some(Applicability::Safe) || it.kind == Kind::GradInEval;
    let is_wanted =
        |it: &&Finding| it.is_alarm() && !it.edits.is_empty() && (keeps_results(it) || options.allow_unsafe);
    let findings: Vec<&Finding> = base.answer.report.findings.iter().filter(is_wanted).collect();
    let edits: Vec<_> = findings.iter().flat_map(|finding| finding.edits.clone()).collect();
    let Some(project) = base.project.with_edits(&edits) else { return Ok(None) };
    let change =
        |it: &&Finding| PlannedChange { name: it.kind.to_string(), how: it.fix.clone().unwrap_or_default() };
    let changes_results = !findings.iter().all(|finding| keeps_results(finding));
    let plan =
        FitPlan { changes: findings.iter().map(change).collect(), changes_results, ..base.plan.clone() };
    let tried = trials.run(&project, &plan)?.ok().filter(|tried| tried.mismatch.is_none());
    Ok(tried.map(|tried| Version { answer: tried.answer, project, plan }))
}

fn finish(options: &Options, trials: &Trials, original: &Answer, version: Version) -> anyhow::Result<Answer> {
    let Version { mut answer, project, plan } = version;
    let (style, files) = (style_for(&io::stderr()), Trials::files(&project)?.unwrap_or_default());
    let plan = FitPlan { edits: project.edits(), command: project.command.clone(), ..plan };
    say(words::found(&original.fit, &plan));
    let is_written = !options.diff && answer.fit.verdict == Verdict::Fits;
    if options.diff { files.print(&style, io::stdout()) } else { files.print(&style, io::stderr()) }?;
    if is_written {
        files.write()?;
    }
    let paths: Vec<String> =
        files.contents().iter().map(|(path, _)| style.shorten(&path.to_string_lossy()).into()).collect();
    answer.closing_lines.push(words::outcome(&answer.fit, &plan, is_written.then_some(&paths)));
    answer.closing_lines.extend((plan.command != trials.words).then(|| words::new_command(&plan.command)));
    answer.fit.plan = Some(plan);
    Ok(answer)
}
