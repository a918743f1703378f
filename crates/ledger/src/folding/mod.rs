//! Folds the steps that a process repeats, so that a steady job costs its supervisor little.
//!
//! Once two steps in a row have done the same thing to the ledger, each later event is only compared with the one
//! that is expected. Addresses may differ, so long as the same blocks are freed in the same order. At any difference
//! the ledger catches up: it multiplies its counters, and replays the last two steps. It then equals a ledger that
//! applied every event, except that the short turns of phases within skipped steps are merged.

mod counters;
mod fold;
mod step;
#[cfg(test)]
mod tests;

use rustc_hash::FxHashMap;
use vramscope_recording::{Entry, ProcessId, Record, Sample};
use vramscope_wire::{Detail, Event};

use self::fold::Fold;
use self::step::{Learner, Progress};
use crate::{HeapKind, Ledger};

/// A step may have this many backward passes, as when gradients are accumulated.
const MOST_PASSES: usize = 16;

/// Applies entries to one ledger.
///
/// While it folds, that ledger's statistics by line and its live blocks are out of date, until [`Folding::catch_up`].
/// The rest is current.
#[derive(Default)]
pub struct Folding {
    /// By [`ProcessId`].
    states: Vec<State>,
    /// Those that are [`State::Folding`].
    folded: Vec<ProcessId>,
    /// Each GPU's latest sample, if only tensors have changed since.
    samples: FxHashMap<u32, Sample>,
    skipped_steps: u64,
}

enum State {
    /// A hash of each of its latest backward passes, and of what has come since the last.
    Watching(Vec<u64>, u64),
    Learning(Box<Learner>),
    Folding(Box<Fold>),
}

impl Default for State {
    fn default() -> State {
        State::Watching(Vec::new(), 0)
    }
}

impl Folding {
    pub fn apply(&mut self, ledger: &mut Ledger, mut entries: &[Entry]) {
        while let Some((entry, later)) = entries.split_first() {
            entries = match self.apply_usual(ledger, entries) {
                0 => {
                    self.apply_one(ledger, entry);
                    later
                }
                applied => &entries[applied..],
            };
        }
    }

    /// Applies the leading events of one process that leave its state as it is. Returns how many there were.
    fn apply_usual(&mut self, ledger: &mut Ledger, entries: &[Entry]) -> usize {
        let &[Entry::Event(_, id, _), ..] = entries else { return 0 };
        match self.states.get_mut(id as usize) {
            Some(State::Folding(fold)) => fold.follow(ledger, entries),
            Some(State::Watching(_, hash)) if self.folded.is_empty() => {
                let tensors = entries.iter().map_while(|entry| match entry {
                    Entry::Event(_, of, event) if *of == id && !matches!(event, Event::Detail(_)) => {
                        Some(event)
                    }
                    _ => None,
                });
                let count;
                (count, *hash) =
                    tensors.fold((0, *hash), |(count, hash), event| (count + 1, mix(hash, event)));
                ledger.apply_all(&entries[..count]);
                count
            }
            _ => 0,
        }
    }

    fn apply_one(&mut self, ledger: &mut Ledger, entry: &Entry) {
        match entry {
            Entry::Event(_, id, event) if is_part_of_a_step(event) && (*id as usize) < self.states.len() => {
                self.apply_to_step(ledger, *id, event, entry)
            }
            _ => self.apply_rare(ledger, entry),
        }
    }

    /// Brings the whole ledger up to date.
    pub fn catch_up(&mut self, ledger: &mut Ledger) {
        while let Some(&id) = self.folded.last() {
            self.unfold(ledger, id);
        }
    }

    /// Whether some process is only repeating its steps.
    pub fn is_folding(&self) -> bool {
        !self.folded.is_empty()
    }

    /// How many steps were never applied one by one, as of the latest catching up.
    pub fn skipped_steps(&self) -> u64 {
        self.skipped_steps
    }

    #[inline]
    fn apply_to_step(&mut self, ledger: &mut Ledger, id: ProcessId, event: &Event, entry: &Entry) {
        if !self.folded.is_empty() {
            match may_move_a_peak(ledger, id, event) {
                true => self.catch_up(ledger),
                false => self.unfold(ledger, id),
            }
        }
        let state = &mut self.states[id as usize];
        match state {
            State::Watching(passes, hash) => {
                ledger.apply(entry);
                *hash = mix(*hash, event);
                if ends_a_pass(event) {
                    passes.push(std::mem::take(hash));
                    if let Some(period) = take_period(passes) {
                        *state = State::Learning(Learner::new(id, period).into());
                    }
                }
            }
            State::Learning(learner) => match learner.apply(ledger, event, entry) {
                Progress::Unfinished => (),
                Progress::Failed => *state = State::default(),
                Progress::Learned(step) => {
                    *state = State::Folding(Fold::new(*step, ledger).into());
                    self.folded.push(id);
                }
            },
            State::Folding(_) => unreachable!("it has just been unfolded"),
        }
    }

    #[inline(never)]
    fn apply_rare(&mut self, ledger: &mut Ledger, entry: &Entry) {
        let record = if let Entry::Record(_, record) = entry { Some(&**record) } else { None };
        match record {
            Some(Record::HostMemory(..)) => (),
            Some(Record::Sample(sample)) => {
                let is_news = self.samples.insert(sample.gpu, sample.clone()).as_ref() != Some(sample);
                if is_news || ledger.devices.iter().any(|device| !device.has_current_peaks()) {
                    self.catch_up(ledger);
                }
            }
            _ => {
                self.catch_up(ledger);
                self.samples.clear();
                // A census changes roles, and a mark the phase. So no step that it lies in is like the others.
                if let Entry::Event(_, id, _) = entry
                    && let Some(State::Learning(learner)) = self.states.get_mut(*id as usize)
                    && !learner.start_again()
                {
                    self.states[*id as usize] = State::default();
                }
            }
        }
        ledger.apply(entry);
        self.states.resize_with(ledger.processes.len(), State::default);
        if let Some(Record::Exit(id)) = record
            && let Some(state) = self.states.get_mut(*id as usize)
        {
            *state = State::default();
        }
    }

    /// Does nothing unless that process is being folded.
    fn unfold(&mut self, ledger: &mut Ledger, id: ProcessId) {
        let state = &mut self.states[id as usize];
        let State::Folding(fold) = state else { return };
        let (skipped, passes) = (fold.catch_up(ledger), fold.passes());
        self.skipped_steps += skipped;
        self.folded.retain(|&other| other != id);
        // Learning costs more than watching, so it is repeated only if it was repaid.
        *state =
            if skipped > 0 { State::Learning(Learner::new(id, passes).into()) } else { State::default() };
    }
}

#[inline]
fn is_part_of_a_step(event: &Event) -> bool {
    match event {
        Event::Detail(detail) => matches!(**detail, Detail::Backward(_) | Detail::BackwardEnd),
        _ => true,
    }
}

#[inline]
fn ends_a_pass(event: &Event) -> bool {
    matches!(event, Event::Detail(detail) if matches!(**detail, Detail::BackwardEnd))
}

/// Adds to a hash what an event has in common with the same event of another step.
#[inline]
fn mix(hash: u64, event: &Event) -> u64 {
    let outline = match event {
        Event::Alloc(alloc) => alloc.size ^ u64::from(alloc.stack) << 40,
        _ => 1,
    };
    (hash.rotate_left(5) ^ outline).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The fewest passes after which the latest ones repeat. It forgets the oldest.
fn take_period(passes: &mut Vec<u64>) -> Option<usize> {
    if passes.len() < 2 * MOST_PASSES {
        return None;
    }
    let period = (1..=MOST_PASSES).find(|&period| passes[period..] == passes[..passes.len() - period]);
    passes.remove(0);
    period
}

/// A device's peak names what each line of every process held at that moment.
fn may_move_a_peak(ledger: &Ledger, id: ProcessId, event: &Event) -> bool {
    let process = &ledger.processes[id as usize];
    match event {
        Event::Alloc(alloc) => process
            .heap(HeapKind::Tensors(alloc.space))
            .is_none_or(|heap| heap.is_tensors() && ledger.device_of(heap).would_peak_with(alloc.size)),
        Event::Free { address } => process.driver.holds(*address),
        Event::Saved { .. } | Event::Detail(_) => false,
    }
}
