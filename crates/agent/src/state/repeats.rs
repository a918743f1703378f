//! The short path: recognises an allocation that the job has made before.
//!
//! Between two steps PyTorch pushes any table out of the processor's caches, and a look-up then waits for main
//! memory. But each step allocates in the same order. So each thread keeps a history of the entries that it has
//! used, expects that history to repeat, and fetches the next entry early. Where it is wrong, it goes on from the
//! latest use of the right entry.
//!
//! The history is only a hint. An entry is used only if its key matches, and the key covers every frame of the stack.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

use vramscope_wire::{StackId, prefetch};

use super::memo::{LARGEST_ID, Memo, Zeroable, zeroed};
use super::shapes::{SHAPES_SENT, SentShapes};

/// 4 MiB. A step of an 80-layer model needs about a quarter of them. When all are in use, the oldest makes way.
const ENTRIES: usize = 1 << 16;
/// In allocations. A thread with a longer step is never predicted.
const HISTORY: usize = 1 << 16;
/// Any more threads share histories, which only spoils their predictions.
const HISTORIES: usize = 16;
/// A cache line of a history.
const AHEAD: u16 = 32;

#[repr(C, align(64))]
struct Entry {
    /// The key, XORed with the id, so that an entry that is being replaced matches no key.
    check: AtomicU64,
    /// The id, below the count of its stack's frames.
    id: AtomicU32,
    latest_use: AtomicU32,
    shapes: [AtomicU64; SHAPES_SENT],
}

// SAFETY: it has only atomic integers.
unsafe impl Zeroable for Entry {}

/// A position in one of the histories, each of which is a circle.
#[derive(Clone, Copy)]
struct Position(u32);

impl Position {
    #[inline(always)]
    fn plus(self, count: u16) -> Position {
        Position(self.0 & !0xffff | u32::from((self.0 as u16).wrapping_add(count)))
    }
}

/// Where a thread is in the histories.
pub struct Place {
    /// Where its next allocation will be written.
    end: Cell<Position>,
    /// The earlier allocation that it is expected to repeat, and that one's entry.
    model: Cell<Position>,
    expected: Cell<u16>,
    has_history: Cell<bool>,
}

impl Place {
    pub const fn new() -> Place {
        Place {
            end: Cell::new(Position(0)),
            model: Cell::new(Position(0)),
            expected: Cell::new(0),
            has_history: Cell::new(false),
        }
    }
}

pub struct Repeats {
    entries: &'static [Entry; ENTRIES],
    histories: &'static [AtomicU16; HISTORIES * HISTORY],
    added: AtomicUsize,
    threads: AtomicUsize,
    /// From keys to entries, for an allocation that was not the expected one.
    index: Memo<{ 1 << 15 }>,
    is_on: bool,
}

impl Repeats {
    /// Unless it `is_on`, it remembers nothing.
    pub fn new(is_on: bool) -> Repeats {
        let (added, threads, index) = Default::default();
        Repeats { entries: zeroed(), histories: zeroed(), added, threads, index, is_on }
    }

    /// How many frames the expected allocation has.
    #[inline(always)]
    pub fn expected_frames(&self, place: &Place) -> usize {
        (self.entry(place.expected.get()).id.load(Relaxed) >> 24) as usize
    }

    /// The id of the allocation with this key, unless it is new, or its tensor of so many `bytes` has a new shape.
    #[inline(always)]
    pub fn find(&self, place: &Place, key: u64, bytes: u64) -> Option<StackId> {
        let id = self.id_in(place.expected.get(), key).or_else(|| self.search(place, key))?;
        let shapes = &self.entry(place.expected.get()).shapes;
        let (first, largest) = (shapes[0].load(Relaxed), shapes[SHAPES_SENT - 1].load(Relaxed));
        let is_sent = (bytes == first) | (bytes <= largest) || covers(shapes, bytes);
        is_sent.then(|| self.advance(place))?;
        Some(id)
    }

    pub fn remember(&self, place: &Place, key: u64, id: StackId, frames: usize, sent: SentShapes) {
        if !self.is_on {
            return;
        }
        if self.id_in(place.expected.get(), key).or_else(|| self.search(place, key)).is_none() {
            self.add(place, key, id, frames);
        }
        let shapes = &self.entry(place.expected.get()).shapes;
        shapes.iter().zip(sent.0).for_each(|(word, bytes)| word.store(bytes, Relaxed));
        self.advance(place);
    }

    /// Adds the expected entry to the history, and expects the one that followed it before.
    #[inline(always)]
    fn advance(&self, place: &Place) {
        let (used, end, model) = (place.expected.get(), place.end.get(), place.model.get().plus(1));
        self.at(end).store(used, Relaxed);
        self.entry(used).latest_use.store(end.0, Relaxed);
        let expected = self.at(model).load(Relaxed);
        place.end.set(end.plus(1));
        place.model.set(model);
        place.expected.set(expected);
        prefetch(self.entry(expected));
        prefetch(self.at(end.plus(AHEAD)));
        prefetch(self.at(model.plus(AHEAD)));
    }

    /// Makes the entry with this key the expected one, if there is one.
    #[cold]
    #[inline(never)]
    fn search(&self, place: &Place, key: u64) -> Option<StackId> {
        if !place.has_history.replace(true) {
            place.end.set(Position((self.threads.fetch_add(1, Relaxed) % HISTORIES * HISTORY) as u32));
        }
        let entry = self.index.get(key)? as u16;
        let id = self.id_in(entry, key)?;
        place.expected.set(entry);
        place.model.set(Position(self.entry(entry).latest_use.load(Relaxed)));
        Some(id)
    }

    /// Makes a new entry the expected one.
    fn add(&self, place: &Place, key: u64, id: StackId, frames: usize) {
        let number = (self.added.fetch_add(1, Relaxed) % ENTRIES) as u16;
        let (entry, id) = (self.entry(number), (frames as u32) << 24 | id);
        entry.shapes.iter().for_each(|word| word.store(0, Relaxed));
        entry.id.store(id, Release);
        entry.check.store(key ^ u64::from(id), Release);
        self.index.insert(key, number.into());
        place.expected.set(number);
    }

    #[inline(always)]
    fn id_in(&self, entry: u16, key: u64) -> Option<StackId> {
        let (id, check) = (self.entry(entry).id.load(Acquire), self.entry(entry).check.load(Acquire));
        (check == key ^ u64::from(id)).then_some(id & LARGEST_ID)
    }

    #[inline(always)]
    fn entry(&self, number: u16) -> &Entry {
        &self.entries[usize::from(number)]
    }

    #[inline(always)]
    fn at(&self, position: Position) -> &AtomicU16 {
        &self.histories[position.0 as usize % (HISTORIES * HISTORY)]
    }
}

#[cold]
#[inline(never)]
fn covers(shapes: &[AtomicU64; SHAPES_SENT], bytes: u64) -> bool {
    SentShapes(std::array::from_fn(|at| shapes[at].load(Relaxed))).cover(bytes)
}

#[cfg(test)]
mod tests {
    use super::super::memo::mix;
    use super::*;

    fn key(id: StackId) -> u64 {
        mix(1, id.into())
    }

    /// Makes these allocations, and returns how many of them were not expected.
    fn surprises(repeats: &Repeats, place: &Place, ids: &[StackId]) -> usize {
        let is_surprise = |&&id: &&StackId| {
            let is_surprise = repeats.expected_frames(place) != id as usize;
            match repeats.find(place, key(id), 0) {
                Some(found) => assert_eq!(found, id),
                None => repeats.remember(place, key(id), id, id as usize, SentShapes::default()),
            }
            is_surprise
        };
        ids.iter().filter(is_surprise).count()
    }

    #[test]
    fn a_step_is_predicted_though_an_allocation_has_several_successors() {
        let (repeats, place) = (Repeats::new(true), Place::new());
        for step in [&[1, 2, 9, 3, 9, 9, 9, 4, 9, 5][..], &[1, 9, 9, 5, 9, 2, 6]] {
            assert!(surprises(&repeats, &place, &step.repeat(3)) > 0);
            assert_eq!(surprises(&repeats, &place, &step.repeat(HISTORY / 4)), 0);
        }
    }

    #[test]
    fn a_replaced_entry_is_forgotten() {
        let (repeats, place, last) = (Repeats::new(true), Place::new(), ENTRIES as StackId + 1);
        (1..=last).for_each(|id| repeats.remember(&place, key(id), id, 0, SentShapes::default()));
        assert_eq!([1, last].map(|id| repeats.find(&place, key(id), 0)), [None, Some(last)]);
    }
}
