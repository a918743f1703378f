//! Where a job did not fit, finds what it held at that moment and had no need of. That cure comes before any other.

use vramscope_ledger::{Account, Failure, Process, Routine};
use vramscope_report::{Bytes, Finding, Kind, Location, Role};
use vramscope_source::{Future, Node, Use};
use vramscope_wire::Space;

use crate::case::{Case, inserted, listed};
use crate::edits::{Patch, load, release, with_fix};
use crate::unused::{self, Unused};

/// Less than one part in this many of what was live is not worth the user's first look.
const WORTH_NAMING: u64 = 10;

struct Needless<'a> {
    bytes: u64,
    holder: Option<String>,
    place: Option<Location>,
    fix: String,
    patch: Option<Patch<'a>>,
    /// Without it, the work that failed would not be done on the device at all.
    is_whole_cause: bool,
}

pub fn amend<'a>(case: &'a Case<'a>, finding: Finding) -> Finding {
    let has_failed = |process: &'a Process| {
        let is_its = process.about.pid.is_none_or(|pid| finding.pids.first() == Some(&pid));
        Some((process, process.failures.last().filter(|_| is_its)?))
    };
    let did_not_fit = matches!(finding.kind, Kind::OomCapacity | Kind::OomMemoryCap);
    let Some((process, failure)) = case.ledger.processes.iter().find_map(has_failed).filter(|_| did_not_fit)
    else {
        return finding;
    };
    let Some(needless) = second_copy(case, process, failure).or_else(|| old_value(case, process, failure))
    else {
        return finding;
    };
    let fix = match &finding.fix {
        Some(general) if !needless.is_whole_cause => {
            format!("{}. If that is not enough: {general}", needless.fix)
        }
        _ => needless.fix,
    };
    let finding = Finding {
        holder: needless.holder.or(finding.holder),
        locations: inserted(&finding.locations, 1, needless.place),
        saves_bytes: Some(needless.bytes),
        ..finding
    };
    with_fix(case, finding, fix, needless.patch)
}

/// A checkpoint that is read onto the device, beside the model that it is to be copied into.
fn second_copy<'a>(case: &'a Case, process: &Process, failure: &Failure) -> Option<Needless<'a>> {
    let sites = &process.heaps[failure.heap].sites;
    let is_loaded = |site: u32| sites[site as usize].call.is_some_and(|call| call.routine == Routine::Load);
    let (weights, others): (Vec<&Account>, Vec<&Account>) =
        failure.accounts.iter().partition(|account| account.role == Role::Parameter);
    let loaded: Vec<&Account> =
        others.into_iter().filter(|account| is_loaded(account.site) && account.role == Role::Other).collect();
    let bytes: u64 = loaded.iter().map(|account| account.bytes).sum();
    let is_loading = case.ledger.code.passes_through(failure.stack, "torch/serialization.py");
    let stack =
        loaded.iter().max_by_key(|account| account.bytes).map(|account| sites[account.site as usize].stack);
    let stack =
        if is_loading { failure.stack } else { stack.filter(|_| bytes * WORTH_NAMING >= failure.live)? };
    let call = load::call_on(case, stack);
    let is_restored_from = !case.calls("load_state_dict").is_empty();
    if failure.oom.space == Space::Cpu || weights.is_empty() || call.is_none() || !is_restored_from {
        return None;
    }
    let patch = call.and_then(load::onto_cpu);
    let how =
        patch.as_ref().and_then(Patch::quote).unwrap_or("pass map_location=\"cpu\" to torch.load".into());
    Some(Needless {
        bytes: bytes + if is_loading { failure.oom.requested } else { 0 },
        holder: None,
        place: call.map(|call| case.span(call.node, "the checkpoint is read onto the GPU here")),
        fix: format!(
            "the checkpoint is a second copy of the weights, beside the model. Read it onto the CPU, and load_state_dict copies it over: {how}"
        ),
        patch,
        is_whole_cause: is_loading,
    })
}

/// Variables whose values would not have been read again, such as last batch's output or the last model.
fn old_value<'a>(case: &'a Case, process: &'a Process, failure: &Failure) -> Option<Needless<'a>> {
    let is_at_failure = |unused: &Unused| unused.owned[0].at_failure && unused.owned[0].heap == failure.heap;
    let all = unused::find(case, process, |unused| {
        is_at_failure(unused) && (unused.future > Future::Needed || is_being_assigned(unused))
    });
    let old = all.into_iter().next().filter(|old| old.bytes() * WORTH_NAMING >= failure.live)?;
    let (now, names) = (old.now?, listed(old.names()));
    let edit = release::statement(&old.variables, None);
    let (holds, its) =
        if old.variables.len() == 1 { ("holds", "its old value") } else { ("hold", "their old values") };
    // The line has run before with no old value beside it, and it fitted. But step 1 had no optimizer state yet.
    let cures = now.is_simple() && old.future != Future::Unused && failure.backwards != 1;
    let patch = release::before(&old.variables, now, old.future > Future::Needed).filter(|_| cures);
    Some(Needless {
        bytes: old.bytes(),
        holder: old.holder(case),
        place: Some(case.span(now, format!("the old {names} is still alive while this runs"))),
        fix: format!(
            "{names} still {holds} {its} ({}) while line {} runs: put `{edit}` before that line",
            Bytes(old.bytes()),
            now.line()
        ),
        patch,
        is_whole_cause: false,
    })
}

/// Functions that read a global keep it from being proved unused, even while it is being given a new value.
fn is_being_assigned(unused: &Unused) -> bool {
    unused.now.filter(|now| now.is_simple()).is_some_and(|now| {
        unused.variables.iter().all(|variable| {
            let here: Vec<&Node> =
                variable.references.iter().filter(|reference| now.contains(**reference)).collect();
            !here.is_empty() && here.iter().all(|reference| matches!(reference.usage(), Use::Bound))
        })
    })
}
