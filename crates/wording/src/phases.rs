//! A process's phases, and what lay unused through each.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use vramscope_diagnose::holders::owner_of;
use vramscope_diagnose::scene::Scene;
use vramscope_diagnose::thresholds::Percent;
use vramscope_ledger::{Account, Heap, Ledger, Process};
use vramscope_report::{Bytes, Phase, UnusedPart};

use crate::phrases::listed;

/// What lay unused at a failure is mentioned if it is this much of what was live.
const WORTH_MENTIONING: Percent = Percent(10.0);

/// Those of the process's heap of this index. A snapshot does not show when gradients were on, and so has none.
pub fn of_heap(ledger: &Ledger, process: &Process, heap: usize) -> Vec<Phase> {
    if ledger.job.is_none() {
        return Vec::new();
    }
    let phases = process.phases(heap, &ledger.code);
    let describe = |phase: &vramscope_ledger::Phase| {
        let mut unused = parts(&process.heaps[heap], &phase.unused);
        unused.extend(process.idle_models(phase, &phases).into_iter().map(|(name, bytes)| UnusedPart {
            role: vramscope_report::Role::Parameter,
            holder: Some(name.to_owned()).filter(|name| !name.is_empty()),
            bytes,
        }));
        unused.sort_by_key(|part| Reverse(part.bytes));
        Phase {
            name: phase.name.clone(),
            peak_allocated_bytes: phase.peak,
            unused_bytes: unused.iter().map(|part| part.bytes).sum(),
            unused,
        }
    };
    phases.iter().map(describe).collect()
}

/// The accounts merged by role and holder, largest first.
fn parts(heap: &Heap, accounts: &[Account]) -> Vec<UnusedPart> {
    let mut merged = BTreeMap::<_, u64>::new();
    for account in accounts {
        let holder =
            owner_of(&heap.sites[account.site as usize], account.role).map(|path| path.expression().0);
        *merged.entry((account.role, holder)).or_default() += account.bytes;
    }
    let mut parts: Vec<UnusedPart> =
        merged.into_iter().map(|((role, holder), bytes)| UnusedPart { role, holder, bytes }).collect();
    parts.sort_by_key(|part| Reverse(part.bytes));
    parts
}

/// What earlier phases had left in the way of a request that failed.
pub fn at_failure(scene: &Scene) -> Option<String> {
    let phase = &scene.failure.phase;
    let parts = parts(scene.heap, &phase.unused);
    let bytes: u64 = parts.iter().map(|part| part.bytes).sum();
    (bytes > 0 && WORTH_MENTIONING.is_reached(bytes, scene.failure.live)).then(|| {
        let parts = listed(parts.iter().map(|part| format!("{} of {part}", Bytes(part.bytes))));
        format!("it failed in its {} phase, which has no use for {parts}", phase.name)
    })
}
