//! Runs an edited job in the sandbox, where alone the edits exist, and compares it with the original.

use std::ffi::OsString;

use vramscope_capacity::edits::Project;
use vramscope_fit::{Audit, Plan};
use vramscope_report::{FitPlan, Mismatch};
use vramscope_wording::capacity::plan::{self as words, Failure};

use crate::commands::fit::Answer;
use crate::files::{Files, with_changed_words};
use crate::say;

pub type Simulate<'s> = &'s dyn Fn(&mut Plan, &[OsString]) -> anyhow::Result<Answer>;

pub struct Trials<'t> {
    plan: Plan,
    command: &'t [OsString],
    /// The command as text.
    pub words: Vec<String>,
    /// Of the job before any edit.
    pub audit: Audit,
    simulate: Simulate<'t>,
}

pub struct Tried {
    pub answer: Answer,
    pub mismatch: Option<Mismatch>,
}

impl<'t> Trials<'t> {
    pub fn new(plan: &Plan, command: &'t [OsString], audit: Audit, simulate: Simulate<'t>) -> Self {
        let words = command.iter().map(|word| word.to_string_lossy().into()).collect();
        Trials { plan: plan.clone(), command, words, audit, simulate }
    }

    /// `None` where the edits would copy bytes that are not text.
    pub fn files(project: &Project) -> anyhow::Result<Option<Files>> {
        let mut files = Files::default();
        Ok(files.add(&project.edits(), |name| project.original(name))?.then_some(files))
    }

    /// The outer error ends the search. The inner one says only that these edits are no good.
    pub fn run(&mut self, project: &Project, plan: &FitPlan) -> anyhow::Result<Result<Tried, Failure>> {
        let tried = match Trials::files(project) {
            Ok(Some(files)) => {
                let mut edited = Plan { edited: Some(files.contents()), ..self.plan.clone() };
                let answer = (self.simulate)(
                    &mut edited,
                    &with_changed_words(self.command, &self.words, &project.command),
                );
                anyhow::ensure!(vramscope_fit::interruption().is_none(), "interrupted");
                answer.map_err(|error| Failure::NoAnswer(format!("{error:#}")))
            }
            Ok(None) => Err(Failure::NotText),
            Err(error) => Err(Failure::NotEditable(format!("{error:#}"))),
        };
        let tried =
            tried.map(|answer| Tried { mismatch: self.audit.compare(answer.trial.audit()).err(), answer });
        say(words::tried(plan, tried.as_ref().map(|it| (&it.answer.fit, it.mismatch))));
        Ok(tried)
    }
}
