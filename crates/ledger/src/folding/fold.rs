//! Follows a process through steps like one that was learned, and afterwards brings its statistics up to date.

use vramscope_recording::{Entry, Time};
use vramscope_wire::{Alloc, Detail, Event};

use super::counters::Counters;
use super::step::{Expected, Seen, Source, Step};
use crate::{Books, Ledger, Process};

/// The first replayed step meets stale times and numbers, and the second overwrites what it made of them.
const REPLAYED: u64 = 2;
/// The open step, the replayed ones, and the one whose blocks the first of those frees.
const KEPT: u64 = REPLAYED + 2;

pub struct Fold {
    step: Step,
    /// The process as of the end of the learned step, which is step 0.
    counters: Counters,
    ticks: u64,
    live: Vec<u64>,
    /// The events of the latest steps.
    seen: Vec<Seen>,
    /// The number of the open step, and the index of its next event.
    open: u64,
    next: usize,
    /// For each event that frees a block, the longest that the block has lived.
    longest_lives: Vec<u64>,
}

impl Fold {
    pub fn new(step: Step, ledger: &mut Ledger) -> Fold {
        let process = &mut ledger.processes[step.process as usize];
        Fold {
            counters: Counters::of(process),
            ticks: process.clock.ticks,
            live: process.heaps.iter().map(|heap| heap.live).collect(),
            seen: step.seen.repeat(KEPT as usize),
            open: 1,
            next: 0,
            longest_lives: vec![0; step.events.len()],
            step,
        }
    }

    pub fn passes(&self) -> usize {
        self.step.passes
    }

    #[inline]
    fn index(&self, step: u64, event: usize) -> usize {
        (step % KEPT) as usize * self.step.events.len() + event
    }

    /// Takes the leading entries that are the expected ones and set no peak, up to the end of the open step.
    /// Returns how many it took. Only totals and clocks are kept up.
    pub fn follow(&mut self, ledger: &mut Ledger, entries: &[Entry]) -> usize {
        let (open, last) = (self.index(self.open, 0), self.index(self.open - 1, 0));
        let index_of =
            |source: Source| if source.is_of_last_step { last } else { open } + source.event as usize;
        let (id, seen, longest_lives) = (self.step.process, &mut self.seen[..], &mut self.longest_lives[..]);
        let (process, devices) = (&mut ledger.processes[id as usize], &mut ledger.devices[..]);
        let (mut next, mut sequence, mut now) = (self.next, ledger.sequence, ledger.now);
        for (expected, entry) in self.step.events[next..].iter().zip(entries) {
            let (time, event) = match entry {
                Entry::Event(time, of, event) if *of == id => (now.max(*time), event),
                _ => break,
            };
            let address = match (expected, event) {
                (&Expected::Alloc { alloc: expected, heap }, Event::Alloc(alloc)) => {
                    let heap = &mut process.heaps[usize::from(heap)];
                    let (device, size) = (&mut devices[heap.device], alloc.size);
                    if expected != (Alloc { address: 0, ..*alloc })
                        || heap.is_tensors() && device.would_peak_with(size)
                    {
                        break;
                    }
                    heap.live += size;
                    device.live += if heap.is_tensors() { size } else { 0 };
                    process.tick(time);
                    alloc.address
                }
                (&Expected::Free { source, size, heap, .. }, &Event::Free { address }) => {
                    let allocation = &seen[index_of(source)];
                    if allocation.address != address {
                        break;
                    }
                    let heap = &mut process.heaps[usize::from(heap)];
                    heap.live -= size;
                    devices[heap.device].live -= if heap.is_tensors() { size } else { 0 };
                    longest_lives[next] = longest_lives[next].max(sequence + 1 - allocation.sequence);
                    address
                }
                (&Expected::Saved(source), &Event::Saved { address })
                    if seen[index_of(source)].address == address =>
                {
                    address
                }
                (&Expected::SavedLasting { address: lasting }, &Event::Saved { address })
                    if lasting == address =>
                {
                    address
                }
                (Expected::Backward(expected), Event::Detail(detail)) if matches!(**detail, Detail::Backward(backward) if backward == *expected) =>
                {
                    process.backwards += 1;
                    0
                }
                (Expected::BackwardEnd, Event::Detail(detail)) if matches!(**detail, Detail::BackwardEnd) => {
                    0
                }
                _ => break,
            };
            (sequence, now) = (sequence + 1, time);
            seen[open + next] = Seen { address, sequence, now };
            next += 1;
        }
        let taken = next - self.next;
        (ledger.sequence, ledger.now, self.next) = (sequence, now, next);
        if next == self.step.events.len() {
            (self.open, self.next) = (self.open + 1, 0);
        }
        taken
    }

    /// Returns how many steps were skipped. The fold is of no use afterwards.
    pub fn catch_up(&self, ledger: &mut Ledger) -> u64 {
        let skipped = (self.open - 1).saturating_sub(REPLAYED);
        let process = &mut ledger.processes[self.step.process as usize];
        // Back to the start of the first step that is replayed.
        process.heaps.iter_mut().zip(&self.live).for_each(|(heap, &live)| heap.live = live);
        process.clock.rewind(self.ticks + skipped * self.step.allocations);
        self.counters.project(&self.step.rise, skipped, process);
        if skipped > 0 {
            self.move_blocks(process, skipped);
            self.fill_series(process);
        }
        // The devices' totals are current already, and their peaks have not moved.
        let mut devices = ledger.devices.clone();
        devices.iter_mut().for_each(|device| device.peak.live = u64::MAX);
        let books = &mut Books {
            code: &ledger.code,
            devices: &mut devices,
            sequence: 0,
            now: Time(0),
            skips: Default::default(),
        };
        for step in skipped + 1..self.open {
            self.replay(step, self.step.events.len(), process, books);
            self.counters.project(&self.step.rise, step, process);
        }
        self.replay(self.open, self.next, process, books);
        for (event, &life) in self.step.events.iter().zip(&self.longest_lives) {
            if let &Expected::Free { heap, site, .. } = event {
                let site = &mut process.heaps[usize::from(heap)].sites[site as usize];
                site.longest_life = site.longest_life.max(life);
            }
        }
        if let ([first, .., last], 1..) = (&self.step.seen[..], skipped) {
            let turns = process.heaps.iter_mut().map(|heap| &mut heap.phases.turns);
            turns.for_each(|turns| turns.note_skipped_steps(first.sequence..=last.sequence));
        }
        skipped
    }

    /// The blocks that the learned step left become those that the last skipped step left.
    fn move_blocks(&self, process: &mut Process, skipped: u64) {
        let passes = (skipped * self.step.passes as u64) as u32;
        let take = |event: &Expected| match *event {
            Expected::Free { source: Source { event, is_of_last_step: true }, .. } => {
                let Seen { address, sequence, .. } = self.seen[self.index(skipped, event as usize)];
                let mut block = process.blocks.remove(&self.step.seen[event as usize].address)?;
                (block.born, block.step) = (sequence, block.step.wrapping_add(passes));
                block.saved_in = block.saved_in.map(|step| step.wrapping_add(passes));
                Some((address, block))
            }
            _ => None,
        };
        let moved: Vec<_> = self.step.events.iter().filter_map(take).collect();
        process.blocks.extend(moved);
    }

    /// Each bucket that a skipped step touches holds a whole step, and so all of a step's levels.
    fn fill_series(&self, process: &mut Process) {
        let buckets = process.clock.bucket_of(self.ticks)..=process.clock.current();
        for (&(heap, site), level) in &self.step.levels {
            let heap = &mut process.heaps[usize::from(heap)];
            let (series, live) = match site.map(|site| &mut heap.sites[site as usize]) {
                Some(site) => (&mut site.series, site.live),
                None => (&mut heap.series, heap.live),
            };
            for bucket in buckets.clone() {
                [level.low, level.high, live].into_iter().for_each(|bytes| series.note(bucket, bytes));
            }
        }
    }

    /// Applies the first so many events of a step.
    fn replay(&self, step: u64, events: usize, process: &mut Process, books: &mut Books) {
        let seen = &self.seen[self.index(step, 0)..][..events];
        for (event, &Seen { address, sequence, now }) in self.step.events.iter().zip(seen) {
            (books.sequence, books.now) = (sequence, now);
            match event {
                Expected::Alloc { alloc, .. } => process.allocate(&Alloc { address, ..*alloc }, books),
                Expected::Free { .. } => _ = process.free(address, books),
                Expected::Saved(_) | Expected::SavedLasting { .. } => process.save(address, books),
                Expected::Backward(backward) => process.begin_backward(backward, books),
                Expected::BackwardEnd => process.end_backward(books),
            }
        }
    }
}
