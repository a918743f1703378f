//! One need in words: its size, its largest parts, and its fix. `run` and `fit` share them.

use std::collections::BTreeMap;

use vramscope_capacity::changes::{Change, Results};
use vramscope_capacity::{Added, Assessment, Missing, Plan, Projection, Saving};
use vramscope_diagnose::thresholds::is_most;
use vramscope_report::{Basis, Capacity, Location, Outcome, PartGroup, PartKind, Remedy, Role, Table};

use super::changes;
use crate::phrases::{counted, listed};

const GROUPS_SHOWN: usize = 5;
const GROUPS_WITH_A_LINE: usize = 3;

pub fn report(assessment: &Assessment) -> Capacity {
    let Assessment { need, parts, peak_parts, plan, remedies, already_on, .. } = assessment;
    Capacity {
        need: Some(*need),
        needs_allocated_bytes: Some(need.tensor_bytes),
        peak_parts: peak_parts.clone(),
        projected_parts: if need.basis == Basis::Measured { Vec::new() } else { parts.clone() },
        cure: plan.as_ref().map(|plan| remedy(assessment, plan)),
        remedies: remedies.iter().map(|plan| remedy(assessment, plan)).collect(),
        already_on: already_on.iter().map(|&it| saving(it).into()).collect(),
    }
}

fn remedy(assessment: &Assessment, plan: &Plan) -> Remedy {
    Remedy {
        name: plan.changes.iter().map(|change| change.name()).collect::<Vec<_>>().join("+"),
        need: assessment.need_with(plan),
        peak_allocated_bytes: plan.peak,
        slowdown: plan.slowdown().map(|ratio| (ratio * 100.0).round() / 100.0),
        host_bytes: plan.cost.map(|cost| cost.host_bytes),
        how: plan.changes.iter().map(changes::how).collect::<Vec<_>>().join("; and "),
        changes_results: plan.results() != Results::Kept,
        caveat: changes::caveat(plan.results()).map(str::to_owned),
    }
}

/// Such as "needs about 16.25 GiB, and GPU 0 has 16.00 GiB", with the mistake behind that if there is one.
pub fn sentence(assessment: &Assessment, limit: &str) -> String {
    let need = assessment.need;
    let (size, available) = (need.text(need.unit()), need.unit().show(need.available_bytes.unwrap_or(0)));
    let figures = match need.outcome {
        Some(Outcome::TooLarge) => format!("needs {size}, and {limit} {available}"),
        _ => format!("needs {size}, which leaves the allocator too little slack: {limit} {available}"),
    };
    match offered(assessment).and_then(Plan::mistake).and_then(changes::mistake) {
        Some(mistake) => format!("{figures}: {mistake}"),
        None => figures,
    }
}

/// The plan that fits, or else the change that is most worth making all the same.
fn offered(Assessment { plan, remedies, .. }: &Assessment) -> Option<&Plan> {
    let lowest =
        remedies.iter().min_by_key(|it| (it.results() != Results::Kept, it.peak.unwrap_or(u64::MAX)));
    plan.as_ref().or_else(|| remedies.iter().find(|plan| plan.mistake().is_some())).or(lowest)
}

pub fn fix(assessment: &Assessment) -> String {
    let Some(plan) = offered(assessment) else { return last_resort(assessment).into() };
    let remedy = remedy(assessment, plan);
    let cost = remedy.cost_text().map_or(String::new(), |cost| format!(", and {cost}"));
    let Remedy { how, need, caveat, .. } = remedy;
    let outcome = match need.map(|need| (need.text(assessment.need.unit()), need.outcome)) {
        None => "How much that saves is not known".into(),
        Some((size, Some(Outcome::TooLarge))) => format!("It then still needs {size}"),
        Some((size, Some(Outcome::Tight))) => format!("It then needs {size}, with little to spare"),
        Some((size, _)) => format!("It then needs {size}"),
    };
    let rest = match need {
        _ if assessment.plan.is_some() => loss_in_chunks(assessment, plan),
        Some(_) => Some(format!("No change that vramscope knows of is enough: {}", last_resort(assessment))),
        None => Some(format!("If it is not enough, {}", last_resort(assessment))),
    };
    [how, outcome + &cost].into_iter().chain(caveat).chain(rest).collect::<Vec<_>>().join(". ")
}

/// A fix that only shrinks the logits leaves them the largest part, so the change that removes them is named too.
fn loss_in_chunks(assessment: &Assessment, fix: &Plan) -> Option<String> {
    let is_chunked = |plan: &Plan| plan.changes.iter().any(|change| matches!(change, Change::ChunkedLoss(_)));
    let logits = assessment.parts.iter().filter(|part| part.name == Some(PartKind::Logits));
    let are_most = is_most(logits.map(|part| part.bytes).sum(), assessment.need.tensor_bytes);
    let need = assessment.need_with(assessment.remedies.iter().find(|plan| is_chunked(plan))?)?;
    (are_most && !is_chunked(fix) && need.outcome == Some(Outcome::Fits)).then(|| {
        format!(
            "Or compute the logits and the loss in chunks, which needs {}",
            need.text(assessment.need.unit())
        )
    })
}

fn last_resort(Assessment { parts, need, .. }: &Assessment) -> &'static str {
    let lasting =
        parts.iter().filter(|it| matches!(it.role, Role::Parameter | Role::Gradient | Role::OptimizerState));
    match is_most(lasting.map(|part| part.bytes).sum(), need.tensor_bytes) {
        true => {
            "the weights and their state are most of it, so quantise them, shard them across GPUs, or use a larger GPU"
        }
        false => "make the inputs smaller, or do this line's work in pieces",
    }
}

pub fn saved_bytes(assessment: &Assessment) -> Option<u64> {
    Some(assessment.need.tensor_bytes.saturating_sub(assessment.plan.as_ref()?.peak?))
}

/// The few largest parts, and what they leave of the need.
pub fn table(Assessment { need, parts, .. }: &Assessment, state_came_late: bool) -> Table {
    let mut groups = PartGroup::all(parts);
    groups.truncate(GROUPS_SHOWN);
    let row = |group: &PartGroup| {
        let remark = match (group.kind, group.role, group.telling_parts().next()) {
            (None, Role::OptimizerState, _) if state_came_late => ", made only at the end of step 1".into(),
            (Some(PartKind::StaleGradients), ..) => ", not used again".into(),
            (.., Some(part)) if part.bytes == group.bytes => format!(": {part}"),
            (.., Some(part)) if is_most(part.bytes, group.bytes) => format!(": mostly {part}"),
            (.., Some(part)) => format!(": largest is {part}"),
            (.., None) => String::new(),
        };
        vec![need.unit().show(group.bytes), group.title(need.unit()) + &remark]
    };
    need.table(groups.iter().map(row).collect(), groups.iter().map(|group| group.bytes).sum())
}

/// Adds the line that makes most of each large part, unless it is there already.
pub fn with_largest_lines(
    mut locations: Vec<Location>,
    Assessment { need, parts, .. }: &Assessment,
) -> Vec<Location> {
    for group in PartGroup::all(parts).iter().take(GROUPS_WITH_A_LINE) {
        let mut by_line = BTreeMap::<_, (u64, &Location)>::new();
        for (part, at) in group.parts.iter().filter_map(|part| Some((part, part.location.as_ref()?))) {
            by_line.entry((&at.file, at.line)).or_insert((0, at)).0 += part.bytes;
        }
        let Some((bytes, at)) = by_line.into_values().max_by_key(|&(bytes, _)| bytes) else { continue };
        if locations.iter().all(|old| (&old.file, old.line) != (&at.file, at.line)) {
            let [share, whole] = [bytes, group.bytes].map(|bytes| need.unit().show(bytes));
            let size =
                if share == whole { format!("all {whole}") } else { format!("{share} of the {whole}") };
            locations.push(Location { label: Some(format!("{group}: {size} from here")), ..at.clone() });
        }
    }
    locations
}

pub fn projection(Projection { added, missing, .. }: &Projection) -> Option<String> {
    let adds = (!added.is_empty()).then(|| format!("adds {}", listed(added.iter().map(addition))));
    let lacks = (!missing.is_empty()).then(|| format!("leaves out {}", listed(missing.iter().map(omission))));
    let clauses: Vec<String> = adds.into_iter().chain(lacks).collect();
    (!clauses.is_empty()).then(|| format!("the need is a projection: it {}", clauses.join(". It ")))
}

fn addition(added: &Added) -> String {
    match added {
        Added::RestOfStep => "the rest of the step, as an earlier one ran".into(),
        Added::RestOfPhase => "the rest of the phase, as it ran the last time".into(),
        Added::Blocks(count) => counted(*count as u64, "more block"),
        Added::Convolutions(count) => counted(*count as u64, "more convolution"),
        Added::OutputLayer => "the output layer".into(),
        Added::Loss => "the loss".into(),
        Added::Backward => "the backward pass".into(),
        Added::RestOfBackward => "the rest of the backward pass".into(),
        Added::OptimizerState(class) => format!("{class}'s state"),
        Added::RestOfOptimizerStep(class) => format!("the rest of {class}'s step"),
    }
}

fn omission(missing: &Missing) -> String {
    match missing {
        Missing::CompiledForward => "the rest of the compiled forward pass".into(),
        Missing::BlocksOf(module) => format!("the blocks of {module}"),
        Missing::RestOfEachBlock => "the part of each block that the first one did not reach".into(),
        Missing::RestOfLoop => "the later iterations of the loop around this line".into(),
        Missing::RestOfModel => "the rest of the model".into(),
        Missing::LaterLines => "what comes after this line".into(),
        Missing::LaterTokens => "the KV cache of the tokens still to be generated".into(),
        Missing::OptimizerState(class) => format!("{class}'s state"),
    }
}

fn saving(saving: Saving) -> &'static str {
    match saving {
        Saving::Checkpointing => "activation checkpointing",
        Saving::FusedAttention => "fused attention",
        Saving::HalfWeights(dtype) => dtype.name(),
        Saving::MixedPrecision => "mixed precision",
        Saving::FusedOptimizer => "a fused optimizer",
        Saving::FrozenWeights => "frozen weights",
        Saving::ShardedOptimizer => "a sharded optimizer",
        Saving::ShardedModel => "FSDP",
    }
}
