//! Learns what a process does in a step, apart from its addresses.

use std::collections::BTreeMap;

use vramscope_recording::{Entry, ProcessId, Time};
use vramscope_wire::{Alloc, Backward, Detail, Event, Space};

use super::counters::Counters;
use super::ends_a_pass;
use crate::{Block, HeapKind, Ledger, Level, Process};

/// In events. It keeps a process's fold under 20 MB.
const LONGEST_STEP: usize = 1 << 17;
/// A step is learned in three, unless something else comes between them.
const MOST_STEPS: u32 = 8;

/// A block, by the event that allocated it.
#[derive(Clone, Copy, PartialEq)]
pub struct Source {
    pub event: u32,
    pub is_of_last_step: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    /// Its address is 0.
    Alloc {
        alloc: Alloc,
        heap: u16,
    },
    Free {
        source: Source,
        size: u64,
        heap: u16,
        site: u32,
    },
    Saved(Source),
    /// A block that outlasts the steps, such as a weight.
    SavedLasting {
        address: u64,
    },
    Backward(Backward),
    BackwardEnd,
}

/// What differs from one step to the next about an event.
#[derive(Clone, Copy, Default)]
pub struct Seen {
    pub address: u64,
    pub sequence: u64,
    pub now: Time,
}

/// It begins just after a backward pass, and ends with one.
#[derive(Default)]
pub struct Step {
    pub process: ProcessId,
    pub passes: usize,
    pub events: Vec<Expected>,
    pub seen: Vec<Seen>,
    pub allocations: u64,
    /// What it adds to the counters.
    pub rise: Counters,
    /// The bytes that are live during it, by heap and site. A heap's own have no site.
    pub levels: BTreeMap<(u16, Option<u32>), Level>,
}

pub enum Progress {
    Unfinished,
    Failed,
    Learned(Box<Step>),
}

pub struct Learner {
    process: ProcessId,
    passes: usize,
    steps: u32,
    last: Step,
    open: Step,
    /// As of the open step's start. Absent until the next pass has ended.
    counters: Option<Counters>,
}

impl Learner {
    pub fn new(process: ProcessId, passes: usize) -> Learner {
        Learner { process, passes, steps: 0, last: Step::default(), open: Step::default(), counters: None }
    }

    /// Forgets the steps so far, and says whether there is time for more.
    pub fn start_again(&mut self) -> bool {
        let steps = self.steps + u32::from(self.counters.is_some());
        *self = Learner { steps, ..Learner::new(self.process, self.passes) };
        steps < MOST_STEPS
    }

    /// `event` is the one in `entry`.
    pub fn apply(&mut self, ledger: &mut Ledger, event: &Event, entry: &Entry) -> Progress {
        let address = match event {
            Event::Alloc(Alloc { address, .. }) | Event::Free { address } | Event::Saved { address } => {
                *address
            }
            Event::Detail(_) => 0,
        };
        let before = ledger.processes[self.process as usize].block(address).copied();
        ledger.apply(entry);
        let (seen, process) = (
            Seen { address, sequence: ledger.sequence, now: ledger.now },
            &mut ledger.processes[self.process as usize],
        );
        if self.counters.is_none() {
            self.counters = ends_a_pass(event).then(|| Counters::of(process));
            return Progress::Unfinished;
        }
        self.open.events.extend(self.describe(event, before, process));
        self.open.seen.push(seen);
        if let Event::Alloc(_) | Event::Free { .. } = event
            && let Some(block) = before.or_else(|| process.block(address).copied())
        {
            self.open.note_levels(process, &block);
        }
        self.open.allocations += u64::from(matches!(event, Event::Alloc(_)));
        self.open.passes += usize::from(ends_a_pass(event));
        match self.open.passes == self.passes {
            true => self.end_step(ledger),
            false if self.open.seen.len() < LONGEST_STEP => Progress::Unfinished,
            false => Progress::Failed,
        }
    }

    /// `None` if it cannot happen in every step. `before` is the block that was at its address.
    fn describe(&self, event: &Event, before: Option<Block>, process: &Process) -> Option<Expected> {
        Some(match (event, before) {
            (Event::Alloc(alloc), None) => {
                let block = process.block(alloc.address).filter(|block| block.size == alloc.size)?;
                Expected::Alloc { alloc: Alloc { address: 0, ..*alloc }, heap: block.heap }
            }
            (Event::Free { .. }, Some(block @ Block { size, heap, site, .. })) => {
                Expected::Free { source: self.source_of(&block)?, size, heap, site }
            }
            (&Event::Saved { address }, Some(block)) => {
                self.source_of(&block).map_or(Expected::SavedLasting { address }, Expected::Saved)
            }
            (Event::Detail(detail), _) => match **detail {
                Detail::Backward(backward) => Expected::Backward(backward),
                _ => Expected::BackwardEnd,
            },
            _ => return None,
        })
    }

    fn source_of(&self, block: &Block) -> Option<Source> {
        let within = |step: &Step, is_of_last_step| {
            let event = step.seen.binary_search_by_key(&block.born, |seen| seen.sequence).ok()?;
            Some(Source { event: event as u32, is_of_last_step })
        };
        within(&self.open, false).or_else(|| within(&self.last, true))
    }

    fn end_step(&mut self, ledger: &mut Ledger) -> Progress {
        let counters = Counters::of(&mut ledger.processes[self.process as usize]);
        let rise = self.counters.replace(counters.clone()).and_then(|start| counters.since(&start));
        let is_comparable = rise.is_some() && self.open.is_whole() && self.last.is_whole();
        let step =
            Step { process: self.process, rise: rise.unwrap_or_default(), ..std::mem::take(&mut self.open) };
        if is_comparable
            && step.events == self.last.events
            && step.rise == self.last.rise
            && step.can_fold(ledger)
        {
            return Progress::Learned(step.into());
        }
        (self.last, self.steps) = (step, self.steps + 1);
        if self.steps < MOST_STEPS { Progress::Unfinished } else { Progress::Failed }
    }
}

impl Step {
    fn note_levels(&mut self, process: &Process, block: &Block) {
        let heap = &process.heaps[usize::from(block.heap)];
        for (site, live) in [(None, heap.live), (Some(block.site), heap.sites[block.site as usize].live)] {
            let level = self.levels.entry((block.heap, site)).or_insert(Level { low: live, high: live });
            *level = Level { low: level.low.min(live), high: level.high.max(live) };
        }
    }

    /// Whether each event is described, it frees as many blocks as it allocates, and it ends as many passes
    /// as it begins.
    fn is_whole(&self) -> bool {
        let frees = self.events.iter().filter(|event| matches!(event, Expected::Free { .. })).count();
        let begun = self.events.iter().filter(|event| matches!(event, Expected::Backward(_))).count();
        self.events.len() == self.seen.len() && frees as u64 == self.allocations && begun == self.passes
    }

    /// Whether repeating it can change nothing in the process but its counters.
    fn can_fold(&self, ledger: &Ledger) -> bool {
        let process = &ledger.processes[self.process as usize];
        // After a gap or an attach, an allocation may reveal that the ledger has a block too many.
        let knows_all_blocks = process.dropped == 0 && process.earlier.is_none();
        // So each bucket holds a whole step, with its least and its most.
        let has_long_buckets = process.clock.start_of(1) >= 2 * self.allocations;
        let most_blocks = process.blocks.len() as u64 + self.allocations;
        let is_settled = |(&(heap, _), level): (&(u16, _), &Level)| {
            let heap = &process.heaps[usize::from(heap)];
            // A process's share of a GPU then does not depend on the moment of a sample.
            let is_in_cache =
                !matches!(heap.kind, HeapKind::Tensors(Space::Gpu(_))) || level.high <= heap.reserved;
            is_in_cache && heap.tape.has_put_off_nothing_since(self.seen[0].sequence, most_blocks)
        };
        // A block that lived through a peak can get its role in the next step, which must then be applied.
        let has_peak = ledger.devices.iter().any(|device| device.peak.mark >= self.seen[0].sequence);
        knows_all_blocks && has_long_buckets && !has_peak && self.levels.iter().all(is_settled)
    }
}
