//! A job that does not fit: what it needs, and the changes that would make it fit.

use vramscope_capacity::{ATTENTION, Analysis, LOGITS, Saving};
use vramscope_diagnose::in_the_way::Needless;
use vramscope_diagnose::kinds::oom_capacity::OomCapacity;
use vramscope_diagnose::kinds::oom_giant_request::OomGiantRequest;
use vramscope_diagnose::kinds::oom_memory_cap::OomMemoryCap;
use vramscope_diagnose::scene::Scene;
use vramscope_diagnose::thresholds::is_most;
use vramscope_diagnose::{Finding, Label};
use vramscope_report::{Bytes, Location, Part, PartGroup, Role};

use crate::advice::CHECK_SHAPES;
use crate::finding::Words;
use crate::phrases::listed;
use crate::{failure, labels};

/// Optimizer state explains nothing if it is less than a fiftieth of what was live.
const LEAST_STATE: u64 = 50;
const CHOICES_IN_FIX: usize = 3;

pub fn capacity(finding: &Finding, OomCapacity { scene, needless }: &OomCapacity) -> Words {
    let words = breakdown(finding, scene, &format!("{} has room for", scene.device));
    Words { fix: cure(needless.as_ref(), words.fix), ..words }
}

pub fn memory_cap(finding: &Finding, evidence: &OomMemoryCap) -> Words {
    let OomMemoryCap { scene, needless, variable, would_fit_without_cap } = evidence;
    let how = variable.map_or("set_per_process_memory_fraction".into(), |it| {
        format!("per_process_memory_fraction in {it}")
    });
    let (device, free) = (scene.device, Bytes(scene.free.unwrap_or(0)));
    let raise = match would_fit_without_cap {
        true => format!("Or raise the cap ({how}): {device} had {free} free"),
        false => format!("Raising the cap ({how}) is not enough: {device} had only {free} free"),
    };
    let words = breakdown(finding, scene, "its memory cap allows");
    Words { fix: cure(needless.as_ref(), format!("{}. {raise}", words.fix)), ..words }
}

pub fn giant_request(finding: &Finding, OomGiantRequest { scene }: &OomGiantRequest) -> Words {
    if let Some(library) = &scene.failure.oom.library {
        let fix = format!(
            "{library} asked for this itself, and not for a tensor: use a larger GPU, or a smaller input \
                           if this line has one"
        );
        return failure::by_cause(finding.case, scene, "", fix);
    }
    let refused = scene.analysis.refused().filter(|part| part.shape.is_some());
    // An attention matrix or a row of logits for each token is no accident.
    let is_meant =
        refused.as_ref().is_some_and(|part| matches!(part.name.as_deref(), Some(ATTENTION | LOGITS)));
    let advice =
        scene.analysis.plan(scene.room()).map(|_| Advice::new(scene, &scene.analysis.savings(), &[]).fix);
    let fix = match advice {
        Some(advice) if is_meant => advice,
        Some(advice) => format!("{CHECK_SHAPES}, or {advice}"),
        None => format!("{CHECK_SHAPES} (for attention, with scaled_dot_product_attention)"),
    };
    let mut words = failure::by_cause(finding.case, scene, "", fix);
    words.details.extend(refused.map(|part| format!("the request was for {part}")));
    words
}

/// Letting go of needless memory comes before any other cure.
fn cure(needless: Option<&Needless>, otherwise: String) -> String {
    let (fix, is_whole_cause) = match needless {
        None => return otherwise,
        Some(Needless::Checkpoint { edited, failed_while_loading }) => {
            let how = edited.as_deref().unwrap_or("pass map_location=\"cpu\" to torch.load");
            let fix = format!(
                "the checkpoint is a second copy of the weights, beside the model. Read it onto the CPU, \
                               and load_state_dict copies it over: {how}"
            );
            (fix, *failed_while_loading)
        }
        Some(Needless::OldValues { names, bytes, line, release }) => {
            let holds = if names.len() == 1 { "holds its old value" } else { "hold their old values" };
            let (names, bytes) = (listed(names.iter().map(|&name| name.into())), Bytes(*bytes));
            (
                format!(
                    "{names} still {holds} ({bytes}) while line {line} runs: put `{release}` before that line"
                ),
                false,
            )
        }
    };
    if is_whole_cause { fix } else { format!("{fix}. If that is not enough: {otherwise}") }
}

/// `limit` leads up to the room that there was, as in "its cap is".
fn breakdown(finding: &Finding, scene: &Scene, limit: &str) -> Words {
    let (analysis, room) = (&scene.analysis, scene.room());
    let work = if analysis.trains() { "The step" } else { "The work" };
    let needs = match () {
        // Nothing was guessed, so this is a true bound.
        _ if analysis.projected.added.is_empty() && !analysis.projected.missing.is_empty() => {
            format!("at least {}", Bytes(scene.needs()))
        }
        _ => format!("about {}{}", Bytes(scene.needs()), or_more(analysis)),
    };
    let sizes = match scene.needs() > room {
        true => format!("{work} needs {needs} of tensors, and {limit} {}", Bytes(room)),
        false => format!(
            "{work} needs {needs} of tensors, which leaves the allocator too little slack: {limit} {}",
            Bytes(room)
        ),
    };
    let leaks = match () {
        _ if scene.process.dropped > 0 => "",
        _ if scene.failure.backwards > 1 && scene.process.repeats_backward() => ". Nothing leaks",
        _ => ". No leak was seen",
    };
    let (savings, parts) = (analysis.savings(), analysis.needed_parts());
    let advice = Advice::new(scene, &savings, &parts);
    let groups = PartGroup::all(&parts);
    let cause = advice.cause.clone().or_else(|| second_step(scene).and_then(|_| overhead(&groups)));
    let cause = cause.map_or(String::new(), |cause| format!(": {cause}"));
    let words = failure::words(finding.case, scene, &format!(". {sizes}{cause}{leaks}"), &advice.fix);
    let own = finding.lines.iter().filter(|line| !matches!(line.labels[..], [Label::Caller]));
    let mut locations: Vec<Location> = own.map(|line| labels::location(finding.case, line)).collect();
    for new in groups.iter().take(3).filter_map(largest_line) {
        if locations.iter().all(|old| (&old.file, old.line) != (&new.file, new.line)) {
            locations.push(new);
        }
    }
    locations.sort_by_key(|at| !finding.case.ledger.code.is_users_file(&at.file));
    let on = Some(analysis.already_on()).filter(|on| !on.is_empty());
    let alone = savings
        .iter()
        .filter(|saving| !advice.remedies.contains(&saving.remedy.name))
        .map(|saving| format!("also possible: {}", offer(scene, saving)));
    let details = (words.details.iter().cloned())
        .chain(second_step(scene))
        .chain(projection(analysis))
        .chain(on.map(|on| format!("already on: {}", on.join(", "))))
        .chain(alone);
    Words {
        table: Some(PartGroup::table(&parts)),
        locations: Some(locations),
        details: details.collect(),
        saves_bytes: advice.peak.map(|peak| scene.needs().saturating_sub(peak)),
        ..words
    }
}

/// The line that makes more of a group than any other does.
fn largest_line(group: &PartGroup) -> Option<Location> {
    let from = |at: &Location| -> u64 {
        let is_there = |other: &Location| (&other.file, other.line) == (&at.file, at.line);
        group
            .parts
            .iter()
            .filter(|part| part.location.as_ref().is_some_and(is_there))
            .map(|part| part.bytes)
            .sum()
    };
    let lines = group.parts.iter().rev().filter_map(|part| part.location.as_ref());
    let (bytes, at) = lines.map(|at| (from(at), at)).max_by_key(|&(bytes, _)| bytes)?;
    let (share, whole) = (Bytes(bytes).to_string(), Bytes(group.bytes).to_string());
    let size = if share == whole { format!("all {whole}") } else { format!("{share} of the {whole}") };
    Some(Location { label: Some(format!("{}: {size} from here", group.what)), ..at.clone() })
}

/// What to do, and the peak that its first choice leaves.
pub struct Advice {
    pub fix: String,
    /// The names of those that the fix spells out.
    remedies: Vec<String>,
    pub peak: Option<u64>,
    pub cause: Option<String>,
}

impl Advice {
    pub fn new(scene: &Scene, savings: &[Saving], parts: &[Part]) -> Advice {
        let room = scene.room();
        let Some(plan) = scene.analysis.plan(room) else {
            return Advice::short_of_fitting(scene, savings, parts);
        };
        let cause = plan.savings.iter().find_map(|saving| saving.cause.clone());
        let changes_results = plan.savings.iter().any(|saving| saving.remedy.changes_results);
        // Those that do as well as the plan, by themselves.
        let mut choices: Vec<&Saving> =
            savings.iter().filter(|saving| saving.leaves_slack_in(room)).collect();
        choices.retain(|saving| changes_results || !saving.remedy.changes_results || saving.cause.is_some());
        choices.sort_by_key(|saving| saving.cause.is_none());
        if choices.is_empty() || (cause.is_some() && choices[0].cause.is_none()) {
            let steps: Vec<&str> = plan.savings.iter().map(|saving| saving.remedy.how.as_str()).collect();
            let together = if steps.len() > 1 { "together, " } else { "" };
            let fix = format!(
                "{} ({together}{})",
                steps.join("; and "),
                outcome(scene, Some(plan.peak), changes_results)
            );
            return Advice { fix, remedies: names(&plan.savings), peak: Some(plan.peak), cause };
        }
        let offers: Vec<String> =
            choices.iter().take(CHOICES_IN_FIX).map(|saving| offer(scene, saving)).collect();
        Advice {
            fix: offers.join(". Or "),
            remedies: names(choices.iter().copied().take(CHOICES_IN_FIX)),
            peak: choices[0].remedy.peak_allocated_bytes,
            cause: choices[0].cause.clone(),
        }
    }

    fn short_of_fitting(scene: &Scene, savings: &[Saving], parts: &[Part]) -> Advice {
        let bytes = |roles: &[Role]| {
            parts.iter().filter(|part| roles.contains(&part.role)).map(|part| part.bytes).sum::<u64>()
        };
        let all: u64 = parts.iter().map(|part| part.bytes).sum();
        let last_resort = match is_most(bytes(&[Role::Parameter, Role::Gradient, Role::OptimizerState]), all)
        {
            true => {
                "the weights and their state are most of it: quantise them, shard them across GPUs, or use a larger GPU"
            }
            false => "make the inputs smaller, or do this line's work in pieces",
        };
        let fix = match savings.first() {
            Some(best) => format!("{}. If that is not enough, {last_resort}", offer(scene, best)),
            None => last_resort.into(),
        };
        Advice {
            fix,
            remedies: names(savings.first()),
            peak: None,
            cause: savings.iter().find_map(|saving| saving.cause.clone()),
        }
    }
}

fn names<'a>(savings: impl IntoIterator<Item = &'a Saving>) -> Vec<String> {
    savings.into_iter().map(|saving| saving.remedy.name.clone()).collect()
}

fn offer(scene: &Scene, Saving { remedy, .. }: &Saving) -> String {
    format!("{} ({})", remedy.how, outcome(scene, remedy.peak_allocated_bytes, remedy.changes_results))
}

fn outcome(scene: &Scene, peak: Option<u64>, changes_results: bool) -> String {
    let rest = or_more(&scene.analysis);
    let about = if rest.is_empty() { "" } else { "about " };
    let peak = peak
        .map_or("its saving is not known".into(), |peak| format!("a peak of {about}{}{rest}", Bytes(peak)));
    if changes_results { peak + "; it changes the results" } else { peak }
}

/// A projection that leaves something out is still an estimate, and so no lower bound.
fn or_more(analysis: &Analysis) -> &'static str {
    if analysis.projected.missing.is_empty() { "" } else { " or more" }
}

fn projection(analysis: &Analysis) -> Option<String> {
    let (added, missing) = (&analysis.projected.added, &analysis.projected.missing);
    let adds = (!added.is_empty()).then(|| format!("adds {}", listed(added.iter().cloned())));
    let lacks = (!missing.is_empty()).then(|| format!("leaves out {}", listed(missing.iter().cloned())));
    let clauses: Vec<String> = adds.into_iter().chain(lacks).collect();
    (!clauses.is_empty()).then(|| format!("the need is a projection: it {}", clauses.join(". It ")))
}

/// What training keeps beside the model. It is why a model that fits can fail in its second step.
fn overhead(groups: &[PartGroup]) -> Option<String> {
    let is_kept =
        |group: &&PartGroup| matches!(group.parts[0].role, Role::OptimizerState | Role::Communication);
    let kept: Vec<String> = groups
        .iter()
        .filter(is_kept)
        .map(|group| format!("{} of {}", Bytes(group.bytes), group.what))
        .collect();
    (!kept.is_empty()).then(|| format!("the need includes {}", listed(kept)))
}

/// A job that dies soon after its optimizer's first step does so because of what that step made.
fn second_step(scene: &Scene) -> Option<String> {
    let state = scene.live_as(Role::OptimizerState);
    let had_none = !scene.heap.first_step.iter().any(|account| account.role == Role::OptimizerState);
    let is_next_pass = scene.failure.backwards == 1 + u64::from(scene.failure.oom.in_backward);
    (had_none
        && is_next_pass
        && scene.analysis.projected.has_stepped
        && state * LEAST_STATE >= scene.failure.live)
        .then(|| format!("step 1 fitted because its peak came before {} of optimizer state", Bytes(state)))
}
