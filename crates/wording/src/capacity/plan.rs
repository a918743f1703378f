//! What `fit --fix` says as it searches, and at its end.

use vramscope_capacity::{Plan, Room};
use vramscope_report::render::fit_sentence;
use vramscope_report::{Bytes, Ending, Fit, FitPlan, Mismatch, PlannedChange, Unit, Verdict};

use super::changes;
use crate::phrases::listed;

pub const NO_REPLAY: &str = "nothing was edited: the job has no step that could be replayed with a change";
/// A smaller slowdown is within the estimate's own error.
const LEAST_SLOWDOWN: f64 = 1.05;

/// Why edits could not be tried.
pub enum Failure {
    NoAnswer(String),
    NotEditable(String),
    NotText,
}

/// What is known where no edits made the job fit. All its figures come from the replay.
pub struct Shortfall {
    pub room: Room,
    pub nearest: Option<Plan>,
    /// Changes that would fit, of which not all can be written as edits.
    pub in_words: Option<Plan>,
    pub with_unsafe: Option<Plan>,
    /// The smallest cards for the job as it is, and with the nearest changes.
    pub card: Option<&'static str>,
    pub card_with_changes: Option<&'static str>,
}

/// `earlier` with these changes added.
pub fn plan(earlier: &FitPlan, added: &Plan) -> FitPlan {
    let changes =
        added.changes.iter().map(|it| PlannedChange { name: it.name().into(), how: changes::how(it) });
    FitPlan {
        changes: earlier.changes.iter().cloned().chain(changes).collect(),
        slowdown: added.slowdown(),
        host_bytes: added.cost.map_or(0, |cost| cost.host_bytes),
        changes_results: earlier.changes_results || added.results().are_changed(),
        ..FitPlan::default()
    }
}

pub fn looking(original: &Fit) -> String {
    format!("the job {}. Looking for changes", fit_sentence(original))
}

pub fn tried(plan: &FitPlan, result: Result<(&Fit, Option<Mismatch>), &Failure>) -> String {
    let outcome = match result {
        Ok((_, Some(mismatch))) => difference(mismatch).into(),
        Ok((fit, None)) => format!("the job {}", fit_sentence(fit)),
        Err(Failure::NoAnswer(error)) => format!("the edited job failed: {error}"),
        Err(Failure::NotEditable(error)) => error.clone(),
        Err(Failure::NotText) => "a line that would change is not UTF-8".into(),
    };
    format!("with {}, {outcome}", listed(plan.changes.iter().map(|change| change.name.clone())))
}

fn difference(mismatch: Mismatch) -> &'static str {
    match mismatch {
        Mismatch::Samples => "the job would go through other samples",
        Mismatch::Steps => "each optimizer step would cover other samples",
        Mismatch::LastBatch => "the samples of an epoch's last, short batch would get other weights",
        Mismatch::LossWeights => "the samples would get other weights in the loss",
        Mismatch::LossUnknown => "the loss could not be shown to stay the same",
        Mismatch::SamplesMeet => {
            "the results would change, since an operator mixes the samples or rows that would be parted"
        }
        Mismatch::Collation => "the collate_fn could not be shown to treat each sample by itself",
        Mismatch::RunningStatistics => {
            "a buffer, such as batch norm's running statistics, would be updated more often"
        }
    }
}

/// The line before the patch.
pub fn found(original: &Fit, plan: &FitPlan) -> String {
    let need = match original.ending {
        Ending::RanOut => "it ran out of memory".into(),
        _ => format!("it needs {}", Bytes(original.least_bytes)),
    };
    match plan.changes_results {
        false => format!("{need}. The fastest change that keeps the results and fits:"),
        true => format!("{need}. The fastest change that fits, though it changes the results:"),
    }
}

/// `edited` has the names of the files, unless they were left alone.
pub fn outcome(fit: &Fit, plan: &FitPlan, edited: Option<&Vec<String>>) -> String {
    let unit = Unit::for_largest(fit.total_bytes);
    let need = unit.show(fit.fullest().map_or(0, |gpu| fit.need_on(gpu)));
    let room = format!("{} of {}", need.split(' ').next().unwrap_or_default(), unit.show(fit.total_bytes));
    let speed = match plan.slowdown {
        None => "its speed is not known".into(),
        Some(slowdown) if slowdown < LEAST_SLOWDOWN => "is about as fast".into(),
        Some(slowdown) => format!("is about {slowdown:.1} times slower"),
    };
    let host = match plan.host_bytes {
        0 => String::new(),
        bytes => format!(". It takes {} more of the host's memory", Bytes(bytes)),
    };
    let results = if plan.changes_results { ". Its results change" } else { "" };
    let start = match edited {
        _ if fit.verdict != Verdict::Fits => {
            return "nothing was edited, since the changed job is not proven to fit. --diff prints the patch"
                .into();
        }
        None => "nothing was edited. With this patch the job".into(),
        Some(names) if names.is_empty() => "no file has to change. With the command below, the job".into(),
        Some(names) => format!("edited {}. The job now", listed(names.iter().cloned())),
    };
    format!("{start} fits in {room}, and {speed}{host}{results}")
}

pub fn new_command(words: &[String]) -> String {
    let quoted = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_else(|_| words.join(" "));
    format!("run it as: {quoted}")
}

pub fn shortfall(shortfall: &Shortfall) -> Vec<String> {
    let Shortfall { room, nearest, in_words, with_unsafe, card, card_with_changes } = shortfall;
    let need = |plan: &Plan| Bytes(room.need(plan.peak.unwrap_or(0)).bytes);
    let names = |plan: &Plan| listed(plan.changes.iter().map(|change| change.name().to_owned()));
    let mut lines = vec![match nearest {
        Some(plan) => format!(
            "nothing was edited, since no edit was enough. The nearest is {}, which would leave about {}",
            names(plan),
            need(plan)
        ),
        None => "nothing was edited, since no change that would help can be written into this code".into(),
    }];
    lines.extend(in_words.iter().map(|plan| {
        let how = plan.changes.iter().map(changes::how).collect::<Vec<_>>().join("; and ");
        format!("by hand: {how}. It would then need about {} (not proved)", need(plan))
    }));
    lines.extend(with_unsafe.iter().map(|plan| {
        let enough = if plan.peak <= Some(room.with_slack()) { "" } else { ", which is still too much" };
        format!("--unsafe would try {}, for about {}{enough} (not proved)", names(plan), need(plan))
    }));
    lines.push(match (card, card_with_changes) {
        (Some(card), Some(smaller)) if card != smaller => {
            format!("the smallest card with room for the job is {card}, or {smaller} with --fix")
        }
        (Some(card), _) => format!("the smallest card with room for the job is {card}"),
        (None, Some(card)) => {
            format!("the smallest card with room for the job is {card}, and only with --fix")
        }
        (None, None) => "no single card that vramscope knows has room for the job".into(),
    });
    lines
}
