//! Recognises an allocation that the job has made before.
//!
//! Between two steps PyTorch pushes any table out of the processor's caches, and a look-up then waits for main
//! memory. But each step allocates in the same order. So each thread keeps a history of the entries that it has
//! used, expects that history to repeat, and fetches the next entry early. Where it is wrong, it goes on from the
//! latest use of the right entry.
//!
//! The history is only a hint. An entry is used only if its key matches, and the key covers every frame of the stack.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

use vramscope_wire::{StackId, cold_path, prefetch};

use super::memo::{Memo, Zeroable, zeroed};
use super::shapes::{self, SHAPES_SENT, SentShapes, Signature};

/// 4 MiB. A step of an 80-layer model needs about a quarter of them. When all are in use, the oldest makes way.
const ENTRIES: usize = 1 << 16;
/// In allocations. A thread with a longer step is never predicted.
const HISTORY: usize = 1 << 16;
/// Any more threads share histories, which only spoils their predictions.
const HISTORIES: usize = 16;

#[repr(C, align(64))]
struct Entry {
    /// The key, XORed with the id, so that an entry that is being replaced matches no key.
    check: AtomicU64,
    id: AtomicU32,
    latest_use: AtomicU16,
    frames: AtomicU8,
    shapes: [AtomicU64; SHAPES_SENT],
}

// SAFETY: it has only atomic integers.
unsafe impl Zeroable for Entry {}

/// Where a thread is in its history, which is a circle.
#[repr(C)]
pub struct Place {
    /// Where its next allocation will be written.
    end: Cell<u16>,
    expected: Cell<u16>,
    /// The earlier allocation that it is expected to repeat, whose entry is `expected`.
    model: Cell<u16>,
    history: Cell<u8>,
    has_history: Cell<bool>,
}

impl Place {
    pub const fn new() -> Place {
        Place {
            end: Cell::new(0),
            expected: Cell::new(0),
            model: Cell::new(0),
            history: Cell::new(0),
            has_history: Cell::new(false),
        }
    }
}

#[repr(C)]
pub struct Repeats {
    entries: [Entry; ENTRIES],
    histories: [[AtomicU16; HISTORY]; HISTORIES],
    /// From keys to entries, for an allocation that was not the expected one.
    index: Memo<{ 1 << 15 }>,
    added: AtomicUsize,
    threads: AtomicUsize,
}

// SAFETY: it has only atomic integers.
unsafe impl Zeroable for Repeats {}

impl Repeats {
    pub fn new() -> &'static Repeats {
        zeroed()
    }

    /// How many frames the expected allocation has.
    #[inline(always)]
    pub fn expected_frames(&self, place: &Place) -> u8 {
        self.entry(place.expected.get()).frames.load(Relaxed)
    }

    /// The id of the allocation with this key, if it is the expected one and its shape is not new.
    #[inline(always)]
    pub fn expected(&self, place: &Place, key: u64, shape: Signature) -> Option<StackId> {
        let id = self.id_in(place.expected.get(), key)?;
        let sent = &self.entry(place.expected.get()).shapes;
        if (shape != Signature::NONE) & (shape.0 != sent[0].load(Relaxed)) {
            cold_path();
            shapes::covers(sent.iter().map(|word| Signature(word.load(Relaxed))), shape).then_some(())?;
        }
        self.advance(place);
        Some(id)
    }

    /// The same for any allocation that has been made before.
    pub fn find(&self, place: &Place, key: u64, shape: Signature) -> Option<StackId> {
        self.expect(place, key).then(|| self.expected(place, key, shape))?
    }

    pub fn remember(&self, place: &Place, key: u64, id: StackId, frames: u8, sent: SentShapes) {
        if !self.expect(place, key) {
            self.add(place, key, id);
        }
        let entry = self.entry(place.expected.get());
        entry.frames.store(frames, Relaxed);
        entry.shapes.iter().zip(sent.0).for_each(|(word, shape)| word.store(shape.0, Relaxed));
        self.advance(place);
    }

    /// Adds the expected entry to the history, and expects the one that followed it before.
    #[inline(always)]
    fn advance(&self, place: &Place) {
        let (used, end, model) = (place.expected.get(), place.end.get(), place.model.get().wrapping_add(1));
        self.at(place, end).store(used, Relaxed);
        self.entry(used).latest_use.store(end, Relaxed);
        let expected = self.at(place, model).load(Relaxed);
        place.end.set(end.wrapping_add(1));
        place.model.set(model);
        place.expected.set(expected);
        prefetch(self.entry(expected));
    }

    /// Makes the entry with this key the expected one, and says whether there is one.
    fn expect(&self, place: &Place, key: u64) -> bool {
        if !place.has_history.replace(true) {
            place.history.set(self.threads.fetch_add(1, Relaxed) as u8);
        }
        if self.id_in(place.expected.get(), key).is_some() {
            return true;
        }
        let indexed = self.index.get(key).map(|entry| entry as u16);
        let Some(entry) = indexed.filter(|&entry| self.id_in(entry, key).is_some()) else { return false };
        place.expected.set(entry);
        place.model.set(self.entry(entry).latest_use.load(Relaxed));
        true
    }

    /// Makes a new entry the expected one.
    fn add(&self, place: &Place, key: u64, id: StackId) {
        let number = (self.added.fetch_add(1, Relaxed) % ENTRIES) as u16;
        let entry = self.entry(number);
        entry.shapes.iter().for_each(|word| word.store(0, Relaxed));
        entry.id.store(id, Release);
        entry.check.store(key ^ u64::from(id), Release);
        self.index.insert(key, number.into());
        place.expected.set(number);
    }

    #[inline(always)]
    fn id_in(&self, entry: u16, key: u64) -> Option<StackId> {
        let (id, check) = (self.entry(entry).id.load(Acquire), self.entry(entry).check.load(Acquire));
        (check == key ^ u64::from(id)).then_some(id)
    }

    #[inline(always)]
    fn entry(&self, number: u16) -> &Entry {
        &self.entries[usize::from(number)]
    }

    #[inline(always)]
    fn at(&self, place: &Place, position: u16) -> &AtomicU16 {
        &self.histories[usize::from(place.history.get()) % HISTORIES][usize::from(position)]
    }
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
            let expected = repeats.expected(place, key(id), Signature::NONE);
            match expected.or_else(|| repeats.find(place, key(id), Signature::NONE)) {
                Some(found) => assert_eq!(found, id),
                None => repeats.remember(place, key(id), id, 0, SentShapes::default()),
            }
            expected.is_none()
        };
        ids.iter().filter(is_surprise).count()
    }

    #[test]
    fn a_step_is_predicted_though_an_allocation_has_several_successors() {
        let (repeats, place) = (Repeats::new(), Place::new());
        for step in [&[1, 2, 9, 3, 9, 9, 9, 4, 9, 5][..], &[1, 9, 9, 5, 9, 2, 6]] {
            assert!(surprises(repeats, &place, &step.repeat(3)) > 0);
            assert_eq!(surprises(repeats, &place, &step.repeat(HISTORY / 4)), 0);
        }
    }

    #[test]
    fn a_replaced_entry_is_forgotten() {
        let (repeats, place, last) = (Repeats::new(), Place::new(), ENTRIES as StackId + 1);
        (1..=last).for_each(|id| repeats.remember(&place, key(id), id, 0, SentShapes::default()));
        assert_eq!([1, last].map(|id| repeats.find(&place, key(id), Signature::NONE)), [None, Some(last)]);
    }
}
