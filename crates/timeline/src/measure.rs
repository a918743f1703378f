//! The second replay: what was held at each chosen moment.
//!
//! A block is entered when it dies, into every moment that it lived through. Only then is its role known:
//! a tensor becomes an activation when it is saved, and a gradient when the backward pass ends.

use std::ops::Range;

use vramscope_ledger::{Block, Ledger, Process, Roles};
use vramscope_recording::{Entry, ProcessId, Record};
use vramscope_report::Role;
use vramscope_wire::driver::Driver;
use vramscope_wire::{Detail, Event};

use crate::choose::{Choice, device_of};
use crate::tracks::Draft;
use crate::{Moment, Owner, Replay, Side, What};

/// Tracks are out of the processor's cache, so blocks are entered this many at a time, several into each track.
const ENTERED_TOGETHER: usize = 1 << 15;

/// A block that has died, and the moments that it lived through.
struct Held {
    process: ProcessId,
    role: Role,
    site: u32,
    moments: Range<u32>,
    bytes: u64,
}

struct Meter<'a> {
    draft: &'a mut Draft,
    chosen: &'a [u64],
    /// The index of the first chosen moment among the draft's.
    first: usize,
    /// How many have passed.
    passed: usize,
    waiting: Vec<Held>,
}

pub(crate) fn fill(drafts: &mut [Draft], replay: &Replay, choice: &Choice) {
    let end = replay.end;
    let mut meters: Vec<Meter> = (drafts.iter_mut().zip(&choice.moments))
        .map(|(draft, chosen)| Meter {
            first: draft.moments.len(),
            draft,
            chosen,
            passed: 0,
            waiting: Vec::new(),
        })
        .collect();
    let mut due = 0;
    let last = replay.run(Roles::Followed, |ledger, entry, side| match side {
        Side::Before => enter_the_dying(&mut meters, ledger, entry),
        _ if ledger.sequence() >= due => {
            due = meters.iter_mut().map(|meter| meter.catch_up(ledger, end)).min().unwrap_or(u64::MAX)
        }
        _ => (),
    });
    last.processes.iter().for_each(|process| enter_all(&mut meters, process));
    meters.iter_mut().for_each(Meter::enter_waiting);
    for Meter { draft, chosen, first, passed, .. } in meters {
        let moment = |sequence: &u64| Some(first + chosen[..passed].binary_search(sequence).ok()?);
        draft.peak = moment(&end.devices[draft.device].peak.mark).unwrap_or(draft.peak);
        let device = draft.device;
        let failures = choice.failures.iter().filter(|(_, failure)| device_of(end, *failure) == device);
        draft.failures.extend(failures.filter_map(|(sequence, failure)| Some((moment(sequence)?, *failure))));
    }
}

#[inline(always)]
fn enter_the_dying(meters: &mut [Meter], ledger: &Ledger, entry: &Entry) {
    let process = |id: &ProcessId| ledger.processes.get(*id as usize);
    let (id, address) = match entry {
        Entry::Event(_, id, Event::Free { address }) => (id, *address),
        // It replaces a block whose free was not seen.
        Entry::Event(_, id, Event::Alloc(alloc)) => (id, alloc.address),
        Entry::Event(_, id, Event::Detail(detail)) => match **detail {
            // Memory from a pool may be freed the driver's way.
            Detail::Driver(Driver::Free { address })
                if process(id).is_some_and(|p| !p.driver.holds(address)) =>
            {
                (id, address)
            }
            Detail::Totals(_) | Detail::Census(_) => {
                let untraced = process(id)
                    .into_iter()
                    .flat_map(|it| it.untraced_blocks().map(move |(_, block)| (it, block)));
                return untraced.for_each(|(process, block)| enter(meters, process, block));
            }
            _ => return,
        },
        Entry::Record(_, record) => {
            match &**record {
                Record::Exit(id) => process(id).into_iter().for_each(|process| enter_all(meters, process)),
                Record::Dropped(id, _) => {
                    let Some(process) = process(id) else { return };
                    let gap = ledger.sequence() + 1;
                    let forgotten = process.blocks().filter(|(_, block)| !process.outlasts_gap(block, gap));
                    forgotten.for_each(|(_, block)| enter(meters, process, block));
                }
                _ => (),
            }
            return;
        }
        Entry::Event(_, _, Event::Saved { .. }) => return,
    };
    if let Some((process, block)) = process(id).and_then(|process| Some((process, process.block(address)?))) {
        enter(meters, process, block);
    }
}

fn enter_all(meters: &mut [Meter], process: &Process) {
    process.blocks().for_each(|(_, block)| enter(meters, process, block));
}

#[inline(always)]
fn enter(meters: &mut [Meter], process: &Process, block: &Block) {
    let heap = &process.heaps[usize::from(block.heap)];
    let Some(meter) = meters.get_mut(heap.device).filter(|_| heap.is_tensors()) else { return };
    if meter.chosen[..meter.passed].last().is_some_and(|&latest| block.born <= latest) {
        meter.enter(process.id, block);
    }
}

impl Meter<'_> {
    /// The block has lived through at least the latest moment.
    #[inline(never)]
    fn enter(&mut self, process: ProcessId, block: &Block) {
        let passed = &self.chosen[..self.passed];
        let before_birth = passed.partition_point(|&moment| moment < block.born);
        let moments = (self.first + before_birth) as u32..(self.first + passed.len()) as u32;
        self.waiting.push(Held { process, role: block.role, site: block.site, moments, bytes: block.size });
        if self.waiting.len() == ENTERED_TOGETHER {
            self.enter_waiting();
        }
    }

    fn enter_waiting(&mut self) {
        for Held { process, role, site, moments, bytes } in self.waiting.drain(..) {
            let what = What::Tensors { role, site: Some(site) };
            self.draft.hold(
                Owner::Recorded(process),
                what,
                moments.start as usize..moments.end as usize,
                bytes,
            );
        }
    }

    /// Takes the moments that have come, and returns when the next is due. Several come at once only where
    /// a running job's oldest segment went between the two replays.
    fn catch_up(&mut self, ledger: &Ledger, end: &Ledger) -> u64 {
        while self.chosen.get(self.passed).is_some_and(|&moment| moment <= ledger.sequence()) {
            let device = self.draft.device;
            let busiest = self.draft.busiest.and_then(|id| ledger.processes.get(id));
            let is_exact = self.chosen[self.passed] == ledger.sequence();
            self.draft.moments.push(Moment {
                time: ledger.now,
                sequence: Some(ledger.sequence()),
                backwards: busiest.map_or(0, |p| p.backwards),
                is_exact,
            });
            let live =
                |id: ProcessId| ledger.processes[id as usize].tensors_on(device).map_or(0, |heap| heap.live);
            if let Some(split) = end.split_in_hindsight(ledger, device) {
                self.draft.add_split(&split, live);
            }
            self.passed += 1;
        }
        self.chosen.get(self.passed).copied().unwrap_or(u64::MAX)
    }
}
