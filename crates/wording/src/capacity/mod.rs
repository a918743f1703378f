//! A job that does not fit: what it needs, and the changes that would make it fit.

mod changes;
pub mod fit;
mod need;
pub mod plan;

use vramscope_capacity::changes::Change;
use vramscope_capacity::{Analysis, Assessment};
use vramscope_diagnose::kinds::oom_capacity::{Leak, OomCapacity};
use vramscope_diagnose::kinds::oom_giant_request::OomGiantRequest;
use vramscope_diagnose::kinds::oom_memory_cap::OomMemoryCap;
use vramscope_diagnose::scene::{self, Scene};
use vramscope_diagnose::{Finding, Label};
use vramscope_ledger::{Ledger, Process};
use vramscope_libraries::torch::{MEMORY_FRACTION, SET_MEMORY_FRACTION};
use vramscope_report::{Bytes, Capacity, Location, PartKind};

use crate::advice::CHECK_SHAPES;
use crate::finding::Words;
use crate::in_the_way::release;
use crate::{failure, labels, phases};

/// The need and the remedies of the process's heap of this index. After a failure they are the finding's.
pub fn of_heap(ledger: &Ledger, process: &Process, heap: usize) -> Capacity {
    let failure =
        process.failures.last().filter(|last| last.heap == heap && scene::was_fatal(ledger, process, last));
    match failure.and_then(|_| Scene::new(ledger, process)) {
        Some(scene) => need::report(scene.assessment()),
        None => need::report(&Analysis::new(ledger, process, heap, None).assess(None)),
    }
}

pub fn capacity(finding: &Finding, evidence: &OomCapacity) -> Words {
    let fix = need::fix(evidence.assessment());
    too_large(finding, evidence, &format!("{} has", evidence.scene.device), fix)
}

pub fn memory_cap(
    finding: &Finding,
    OomMemoryCap { capacity, variable, would_fit_without_cap }: &OomMemoryCap,
) -> Words {
    let how =
        variable.map_or(SET_MEMORY_FRACTION.into(), |variable| format!("{MEMORY_FRACTION} in {variable}"));
    let (device, free) = (capacity.scene.device, Bytes(capacity.scene.free.unwrap_or(0)));
    let raise = match would_fit_without_cap {
        true => format!("Or raise the cap ({how}): {device} had {free} free"),
        false => format!("Raising the cap ({how}) is not enough: {device} had only {free} free"),
    };
    let words = too_large(finding, capacity, "its memory cap allows", need::fix(capacity.assessment()));
    Words { fix: format!("{}. {raise}", words.fix), ..words }
}

pub fn giant_request(
    finding: &Finding,
    OomGiantRequest { scene, refused, is_meant }: &OomGiantRequest,
) -> Words {
    let assessment = scene.assessment();
    let is_in_chunks = |change: &Change| matches!(change, Change::ChunkedBroadcast(it) if !it.is_gathered);
    let fix = match (&scene.failure.oom.library, &assessment.plan) {
        (Some(library), _) => format!(
            "{library} asked for this itself, and not for a tensor: use a larger GPU, or a smaller input if this line has one"
        ),
        (None, Some(_)) if *is_meant => need::fix(assessment),
        (None, Some(plan)) if plan.changes.iter().any(is_in_chunks) => CHECK_SHAPES.into(),
        (None, Some(_)) => format!("{CHECK_SHAPES}, or {}", need::fix(assessment)),
        (None, None) if refused.is_some() && !is_meant => CHECK_SHAPES.into(),
        (None, None) => format!("{CHECK_SHAPES} (for attention, with scaled_dot_product_attention)"),
    };
    let mut words = failure::by_cause(finding.case, scene, "", fix);
    words.details.extend(refused.iter().map(|part| format!("the request was for {part}")));
    words
}

/// `limit` leads up to what the process could have, as in "GPU 0 has".
fn too_large<'a>(
    finding: &Finding<'a>,
    evidence: &OomCapacity<'a>,
    limit: &str,
    general_fix: String,
) -> Words {
    let assessment = evidence.assessment();
    let leak = match evidence.leak {
        Leak::RuledOut => ". Nothing leaks",
        Leak::NotSeen => ". No leak was seen",
        Leak::Unknown => "",
    };
    let general_fix = evidence.scene.remedy_for_saving(finding.case).map_or(general_fix, String::from);
    // Letting go of needless memory comes before any other cure.
    let fix = match &evidence.needless {
        Some(needless) if evidence.is_cured_by_release() => release(needless),
        Some(needless) => format!("{}. If that is not enough: {general_fix}", release(needless)),
        None => general_fix,
    };
    // These two are why a model that fits alone, or for one step, can fail afterwards.
    let has_buckets = assessment.parts.iter().any(|part| part.name == Some(PartKind::Buckets));
    let overhead = match (evidence.state_came_late, has_buckets) {
        (true, true) => ". Step 1 had DDP's buckets, but not yet the optimizer's state",
        (true, false) => ". Step 1 did not yet have the optimizer's state",
        (false, _) => "",
    };
    let why = format!(". It {}{overhead}{leak}", need::sentence(assessment, limit));
    let mut words = failure::words(finding.case, &evidence.scene, &why, fix);
    words.details.extend(phases::at_failure(finding.case, &evidence.scene));
    words.details.extend(need::projection(&assessment.projection));
    Words {
        table: Some(need::table(assessment, evidence.state_came_late)),
        locations: Some(locations(finding, assessment)),
        saves_bytes: need::saved_bytes(assessment),
        need: Some(assessment.need),
        untried: assessment
            .edit
            .clone()
            .filter(|_| finding.patch.is_none() && !evidence.is_cured_by_release()),
        ..words
    }
}

/// The finding's own lines, and then those that make the largest parts.
fn locations(finding: &Finding, assessment: &Assessment) -> Vec<Location> {
    let own = finding.lines.iter().filter(|line| !matches!(line.labels[..], [Label::Caller]));
    let own = own.map(|line| labels::location(finding.case, line)).collect();
    let mut locations = need::with_largest_lines(own, assessment);
    locations.sort_by_key(|at| !finding.case.ledger.code.is_users_file(&at.file));
    locations
}
