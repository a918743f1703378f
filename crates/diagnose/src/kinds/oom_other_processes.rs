//! Other processes held the memory.
//!
//! The finding names the largest neighbour. If that is part of the job, it also says whether the
//! neighbour was using the memory or only caching it: PyTorch keeps freed blocks until
//! `torch.cuda.empty_cache()`, and one process cannot take from another's cache.
//!
//! ```python
//! train_round()
//! torch.cuda.empty_cache()  # before waiting for the next turn
//! ```
//!
//! For a job that is still running, `vramscope release --pid PID` does the same from outside.

use std::rc::Rc;

use vramscope_ledger::{Neighbour, Process};
use vramscope_report::Percent;

use super::Evidence;
use crate::case::Case;
use crate::edits::set_device;
use crate::finding::Finding;
use crate::lines::{Label, Line, in_order};
use crate::placement;
use crate::scene::Scene;

/// A neighbour is asked to empty its cache if this much of its memory is idle.
const MUCH_IDLE: Percent = Percent(25.0);

pub struct OomOtherProcesses<'a> {
    pub scene: Rc<Scene<'a>>,
    /// The neighbour that held most, and how much.
    pub largest: Occupant<'a>,
    pub bytes: u64,
}

pub enum Occupant<'a> {
    Recorded(&'a Process, State),
    Stranger {
        pid: u32,
        name: Option<&'a str>,
    },
    /// Processes that NVML does not list here.
    Hidden,
}

/// What a recorded neighbour was doing with its memory.
pub enum State {
    /// So much was idle in its cache, and the job's idle caches would have made room.
    Caching(u64),
    /// So much was live. Another GPU was empty.
    SharingNeedlessly(u64),
    Working(u64),
}

pub(crate) fn finding<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>) -> Finding<'a> {
    let split = &scene.failure.split;
    let stranger =
        split.others.iter().map(|other| (other, other.bytes.unwrap_or(0))).max_by_key(|&(_, bytes)| bytes);
    let (largest, bytes) = match stranger.filter(|&(_, bytes)| bytes >= split.hidden) {
        Some((other, bytes)) => (Occupant::Stranger { pid: other.pid, name: other.name.as_deref() }, bytes),
        None => (Occupant::Hidden, split.hidden),
    };
    match scene.failure.neighbours.iter().max_by_key(|neighbour| neighbour.share.total()) {
        Some(neighbour) if neighbour.share.total() >= bytes => recorded_neighbour(case, scene, neighbour),
        _ => {
            let evidence = OomOtherProcesses { scene: scene.clone(), largest, bytes };
            Finding::of_failure(case, scene, Evidence::OomOtherProcesses(evidence), scene.others())
        }
    }
}

fn recorded_neighbour<'a>(case: &'a Case<'a>, scene: &Rc<Scene<'a>>, neighbour: &Neighbour) -> Finding<'a> {
    let (process, bytes) =
        (&case.ledger.processes[neighbour.share.process as usize], neighbour.share.total());
    let idle = |neighbour: &Neighbour| neighbour.share.reserved.saturating_sub(neighbour.live);
    let all_idle: u64 = scene.failure.neighbours.iter().map(idle).sum();
    let saves_bytes = Some(all_idle).filter(|&idle| idle >= scene.shortfall());
    let state = match () {
        _ if saves_bytes.is_some() && MUCH_IDLE.is_reached(idle(neighbour), bytes) => {
            State::Caching(idle(neighbour))
        }
        _ if !placement::empty_gpus(case, scene).is_empty() => State::SharingNeedlessly(neighbour.live),
        _ => State::Working(neighbour.live),
    };
    let largest_stack = process.tensors_on(scene.heap.device).and_then(|heap| {
        let largest = heap.accounts_at_peak().into_iter().max_by_key(|account| account.bytes)?;
        Some(heap.sites[largest.site as usize].stack)
    });
    let patch = matches!(state, State::SharingNeedlessly(_))
        .then(|| set_device::for_each_rank(case, &[scene.process, process], scene.heap.device))
        .flatten();
    let evidence =
        OomOtherProcesses { scene: scene.clone(), largest: Occupant::Recorded(process, state), bytes };
    Finding {
        lines: in_order([
            largest_stack.and_then(|stack| Line::blamed(case, stack, Label::TakenBy(process))),
            largest_stack.and_then(|stack| Line::caller(case, stack)),
            scene.line(case),
        ]),
        saves_bytes,
        patch,
        processes: vec![scene.process, process],
        ..Finding::of_failure(case, scene, Evidence::OomOtherProcesses(evidence), scene.others())
    }
}
