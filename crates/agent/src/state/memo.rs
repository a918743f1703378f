//! A table from hashes to ids that takes no lock, and may forget.
//!
//! Between two allocations PyTorch pushes a sparse table out of the processor's caches. But each step asks
//! for the same hashes in the same order, so an entry notes which one came next, and that is fetched early.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use vramscope_wire::{StackId, prefetch};

pub const LARGEST_ID: StackId = (1 << 24) - 1;
const ID_MASK: u64 = LARGEST_ID as u64;
/// A set has three entries, each the top bits of a hash above its id, and then the set that was wanted next.
const SET: usize = 4;
const NEXT: usize = 3;

pub struct Memo<const SETS: usize> {
    words: Box<[AtomicU64]>,
    /// The set that was last wanted. A race on it only spoils a prediction.
    latest: AtomicUsize,
}

#[inline]
pub fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// A table of zeros whose pages cost nothing until they are written.
pub fn zeroed(slots: usize) -> Box<[AtomicU64]> {
    // SAFETY: `AtomicU64` has the layout of `u64` on this target.
    unsafe { Box::from_raw(Box::into_raw(vec![0u64; slots].into_boxed_slice()) as *mut [AtomicU64]) }
}

impl<const SETS: usize> Memo<SETS> {
    pub fn new() -> Self {
        Memo { words: zeroed((SETS + 1) * SET), latest: 0.into() }
    }

    #[inline(always)]
    pub fn get(&self, hash: u64) -> Option<StackId> {
        let (index, latest) = (Self::index(hash), self.latest.load(Relaxed));
        let set = self.set(index);
        if index != latest {
            self.latest.store(index, Relaxed);
            self.set(latest)[NEXT].store(index as u64, Relaxed);
            prefetch(&self.set(set[NEXT].load(Relaxed) as usize)[0]);
        }
        let mut entries = set[..NEXT].iter().map(|entry| entry.load(Acquire) ^ hash & !ID_MASK);
        entries.find(|&id| id <= ID_MASK).map(|id| id as StackId)
    }

    /// The set's oldest entry makes way.
    pub fn insert(&self, hash: u64, id: StackId) {
        let set = self.set(Self::index(hash));
        let second = set[1].swap(set[0].swap(hash & !ID_MASK | u64::from(id), AcqRel), AcqRel);
        set[2].store(second, Release);
    }

    /// It depends on the bits that an entry leaves out, so together they check more than 50 of them.
    #[inline]
    fn index(hash: u64) -> usize {
        (hash ^ hash >> 40) as usize % SETS
    }

    #[inline(always)]
    fn set(&self, index: usize) -> &[AtomicU64] {
        // No set lies across two cache lines.
        let first = self.words.as_ptr().align_offset(SET * size_of::<u64>());
        &self.words[first + index % SETS * SET..][..SET]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_keeps_its_three_latest() {
        let (memo, hash) = (Memo::<1>::new(), |id| mix(1, u64::from(id)));
        (1..=4).for_each(|id| memo.insert(hash(id), id));
        assert_eq!([1, 2, 3, 4].map(|id| memo.get(hash(id))), [None, Some(2), Some(3), Some(4)]);
    }
}
