//! Works out why an allocation failed, and folds the failure into its cause if another finding names that.

use vramscope_report::{Device, Finding, Kind, Severity};
use vramscope_wire::Space;

use crate::case::{Case, counted, distinct};
use crate::kinds::{
    fragmentation, grad_in_eval, oom_capacity, oom_giant_request, oom_host, oom_memory_cap,
    oom_other_processes, outside_allocator, undetermined,
};
use crate::occupancy::Cause;
use crate::scene::Scene;

/// A note can be a failure's cause if it is one part in this many of what was live.
const LARGE_PART: u64 = 4;

pub fn explain(case: &Case, findings: &mut Vec<Finding>) {
    let mut scenes: Vec<Scene> =
        case.ledger.processes.iter().filter_map(|process| Scene::new(case, process)).collect();
    scenes.sort_by_key(|scene| (!scene.was_fatal(case), scene.failure.time));
    for scene in &scenes {
        let severity = if scene.was_fatal(case) { Severity::Error } else { Severity::Note };
        match (0..findings.len())
            .filter(|&index| is_caused_by(scene, &findings[index]))
            .max_by_key(|&index| findings[index].bytes)
        {
            Some(cause) if findings[cause].figures.is_some() => (),
            Some(cause) => fold_into(scene, case, &mut findings[cause], severity),
            None if severity == Severity::Note
                && findings.iter().any(|finding| finding.figures.is_some()) => {}
            None => {
                let mut finding = classify(scene, case);
                // Ranks fail alike, and the first failure says it all.
                if let Some(first) =
                    findings.iter_mut().find(|first| first.kind == finding.kind && first.figures.is_some())
                {
                    first.pids.extend(finding.pids);
                    continue;
                }
                finding.severity = severity;
                finding.details.extend((severity == Severity::Note).then(|| recovery(scene)));
                findings.retain(|earlier| {
                    !(earlier.kind == finding.kind
                        && earlier.device == finding.device
                        && earlier.severity <= severity)
                });
                findings.push(finding);
            }
        }
    }
}

/// Whether the request would have fitted without the memory that `finding` is about.
fn is_caused_by(scene: &Scene, finding: &Finding) -> bool {
    let bytes = finding.bytes.unwrap_or(0);
    let counts_towards_cap = match finding.kind {
        Kind::StrayContext | Kind::OutsideAllocator | Kind::IpcProducerExit => false,
        Kind::GraphRetained | Kind::TensorAccumulation | Kind::ReferenceCycle | Kind::ViewPinsStorage => true,
        Kind::ExceptionPinsFrames | Kind::StaleReference | Kind::IpcHeld | Kind::HostGrowth => true,
        _ => return false,
    };
    let is_own = scene.process.about.pid.is_none_or(|pid| finding.pids.contains(&pid));
    let was_in_the_way = !scene.is_capped || (is_own && counts_towards_cap);
    // A failure settles the doubt that made it a note, if it is a large part of what was there.
    // On the host it has nowhere to be moved to, so there a request as large as all of it is the trouble.
    let is_outweighed = scene.device == Device::Cpu && scene.failure.oom.requested >= bytes;
    let is_credible = finding.is_alarm()
        || (bytes * LARGE_PART >= scene.failure.live && finding.saves_bytes.is_some() && !is_outweighed);
    // The need is only a projection, so a cause has to cover no more than half of what it lacks.
    let lacking = scene.shortfall().max(scene.needs().saturating_sub(scene.room()) / 2);
    finding.device == Some(scene.device) && was_in_the_way && is_credible && bytes >= lacking
}

fn fold_into(scene: &Scene, case: &Case, cause: &mut Finding, severity: Severity) {
    cause.severity = cause.severity.max(severity);
    cause.summary += &format!(", and {}", scene.headline(case));
    cause.details.push(scene.arithmetic());
    cause.figures = Some(scene.figures());
    cause.locations =
        distinct(std::mem::take(&mut cause.locations).into_iter().map(Some).chain([scene.location(case)]));
}

fn classify(scene: &Scene, case: &Case) -> Finding {
    if !matches!(scene.failure.oom.space, Space::Gpu(_)) {
        return oom_host::finding(case, scene);
    }
    let occupancy = scene.occupancy();
    let unless_evaluating = |finding: fn(&Case, &Scene) -> Finding| {
        grad_in_eval::at_failure(case, scene).unwrap_or_else(|| finding(case, scene))
    };
    match occupancy.cause() {
        Cause::GiantRequest => oom_giant_request::finding(case, scene, occupancy.whole()),
        Cause::OtherProcesses | Cause::StrayContexts | Cause::Foreign => {
            oom_other_processes::finding(case, scene)
        }
        Cause::OutsideAllocator => outside_allocator::at_failure(case, scene),
        Cause::Fragmentation | Cause::GraphPools => fragmentation::at_failure(case, scene),
        Cause::RoomLeft => undetermined::finding(case, scene),
        Cause::Cap => unless_evaluating(oom_memory_cap::finding),
        Cause::Capacity | Cause::TooFewFigures => unless_evaluating(oom_capacity::finding),
    }
}

fn recovery(scene: &Scene) -> String {
    format!("the job caught this and went on ({} in all)", counted(scene.process.failure_count, "failure"))
}
