//! A process's phases, and what lay unused through each.

use vramscope_diagnose::scene::Scene;
use vramscope_diagnose::{Case, idle};
use vramscope_ledger::Process;
use vramscope_report::{Bytes, Percent, Phase};

use crate::phrases::listed;

/// What lay unused at a failure is mentioned if it is this much of what was live.
const WORTH_MENTIONING: Percent = Percent(10.0);

/// Those of the process's heap of this index. A snapshot does not show when gradients were on, and so has none.
pub fn of_heap<'a>(case: &'a Case<'a>, process: &'a Process, heap: usize) -> Vec<Phase> {
    if case.ledger.job.is_none() {
        return Vec::new();
    }
    let (phases, _) = process.phases(heap, &case.ledger.code);
    let describe = |phase: &vramscope_ledger::Phase| {
        let unused = idle::in_phase(case, process, &process.heaps[heap], phase, &phases);
        Phase {
            name: phase.name.clone(),
            peak_allocated_bytes: phase.peak,
            unused_bytes: unused.iter().map(|part| part.bytes).sum(),
            unused,
        }
    };
    phases.iter().map(describe).collect()
}

/// What earlier phases had left in the way of a request that failed.
pub fn at_failure<'a>(case: &'a Case<'a>, scene: &Scene<'a>) -> Option<String> {
    let parts = idle::at_failure(case, scene);
    let bytes: u64 = parts.iter().map(|part| part.bytes).sum();
    (bytes > 0 && WORTH_MENTIONING.is_reached(bytes, scene.failure.live)).then(|| {
        let parts = listed(parts.iter().map(|part| format!("{} of {part}", Bytes(part.bytes))));
        format!("it failed in its {} phase, which has no use for {parts}", scene.failure.phase.name)
    })
}
