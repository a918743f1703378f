//! Works out why an allocation failed. If another finding names the cause, the failure becomes a part of that one.

use std::rc::Rc;

use vramscope_report::{Device, Kind, Percent, Severity};
use vramscope_wire::Space;

use crate::case::Case;
use crate::finding::{Failed, Finding};
use crate::in_the_way;
use crate::kinds::*;
use crate::lines;
use crate::occupancy::Cause;
use crate::scene::Scene;

/// A note can be a failure's cause if it is this much of what was live.
const LARGE_PART: Percent = Percent(25.0);

pub fn explain<'a>(case: &'a Case<'a>, findings: &mut Vec<Finding<'a>>) {
    let scenes = case.ledger.processes.iter().filter_map(|process| Scene::new(case.ledger, process));
    let mut scenes: Vec<Rc<Scene>> = scenes.map(Rc::new).collect();
    scenes.sort_by_key(|scene| (!scene.was_fatal(case), scene.failure.time));
    for scene in &scenes {
        let severity = if scene.was_fatal(case) { Severity::Error } else { Severity::Note };
        let has_a_failure = findings.iter().any(|finding| finding.failure.is_some());
        match findings.iter_mut().filter(|it| is_caused_by(scene, it)).max_by_key(|cause| cause.bytes) {
            Some(cause) if cause.failure.is_some() => (),
            Some(cause) => {
                cause.severity = cause.severity.max(severity);
                cause.failure = Some(Failed { scene: scene.clone(), is_consequence: true });
                lines::insert(&mut cause.lines, usize::MAX, scene.line(case));
            }
            None if severity == Severity::Note && has_a_failure => (),
            None => add(findings, Finding { severity, ..classify(case, scene) }),
        }
    }
}

fn add<'a>(findings: &mut Vec<Finding<'a>>, new: Finding<'a>) {
    // Ranks fail alike, and the first failure says it all.
    if let Some(first) =
        findings.iter_mut().find(|first| first.kind() == new.kind() && first.failure.is_some())
    {
        return first.processes.extend(new.processes);
    }
    findings.retain(|old| {
        !(old.kind() == new.kind() && old.device == new.device && old.severity <= new.severity)
    });
    findings.push(new);
}

/// Whether the request would have fitted without the memory that `finding` is about.
fn is_caused_by(scene: &Scene, finding: &Finding) -> bool {
    let bytes = finding.bytes_on(scene.device);
    let counts_towards_cap = match finding.kind() {
        Kind::StrayContext | Kind::OutsideAllocator | Kind::IpcProducerExit => false,
        Kind::GraphRetained | Kind::TensorAccumulation | Kind::ReferenceCycle | Kind::ViewPinsStorage => true,
        Kind::ExceptionPinsFrames | Kind::StaleReference | Kind::IpcHeld | Kind::HostGrowth => true,
        // These are judged again at the moment of the failure, or describe one.
        Kind::GradInEval | Kind::Fragmentation | Kind::RankImbalance | Kind::Undetermined => return false,
        Kind::OomCapacity | Kind::OomOtherProcesses | Kind::OomGiantRequest => return false,
        Kind::OomMemoryCap | Kind::OomHost => return false,
    };
    let was_in_the_way = !scene.is_capped || (finding.concerns(scene.process) && counts_towards_cap);
    // Tensors on the host cannot be moved elsewhere. So a request that is as large as all of them is itself the fault.
    let is_outweighed = scene.device == Device::Cpu && scene.failure.oom.requested >= bytes;
    // A failure removes the doubt that made a finding a note, if that memory is a large part of what was live.
    let is_large = LARGE_PART.is_reached(bytes, scene.failure.live) && finding.saves_bytes.is_some();
    let is_credible = finding.is_alarm() || (is_large && !is_outweighed);
    // The need is only a projection, so a cause has to cover no more than half of what it lacks.
    let lacking = scene.shortfall().max(scene.needs().saturating_sub(scene.room()) / 2);
    was_in_the_way && is_credible && bytes >= lacking
}

fn classify<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>) -> Finding<'a> {
    if !matches!(scene.failure.oom.space, Space::Gpu(_)) {
        return oom_host::finding(case, scene);
    }
    let evaluating = || grad_in_eval::at_failure(case, scene);
    let cause = match scene.occupancy().cause() {
        Cause::Fragmentation if in_the_way::outweighs_cache(case, scene) => {
            if scene.is_capped {
                Cause::Cap
            } else {
                Cause::Capacity
            }
        }
        cause => cause,
    };
    match cause {
        Cause::GiantRequest => oom_giant_request::finding(case, scene),
        Cause::OtherProcesses | Cause::StrayContexts | Cause::Foreign => {
            oom_other_processes::finding(case, scene)
        }
        Cause::OutsideAllocator => outside_allocator::at_failure(case, scene),
        Cause::Fragmentation | Cause::GraphPools => fragmentation::at_failure(case, scene),
        Cause::RoomLeft => undetermined::finding(case, scene),
        Cause::Cap => evaluating().unwrap_or_else(|| oom_memory_cap::finding(case, scene)),
        Cause::Capacity | Cause::TooFewFigures => {
            evaluating().unwrap_or_else(|| oom_capacity::finding(case, scene))
        }
    }
}
