//! A table from hashes to ids that takes no lock, and may forget.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use vramscope_wire::StackId;

pub const LARGEST_ID: StackId = (1 << 24) - 1;
const ID_MASK: u64 = LARGEST_ID as u64;
/// A set has this many entries, each the top bits of a hash above its id.
const SET: usize = 4;

pub struct Memo<const SETS: usize>([[AtomicU64; SET]; SETS]);

// SAFETY: it has only atomic integers.
unsafe impl<const SETS: usize> Zeroable for Memo<SETS> {}

#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// # Safety
/// All zeros are a value of the type, which is aligned to a cache line at most.
pub unsafe trait Zeroable {}

// SAFETY: any bits are an integer.
unsafe impl Zeroable for AtomicU64 {}
// SAFETY: an array has only its elements.
unsafe impl<T: Zeroable, const LENGTH: usize> Zeroable for [T; LENGTH] {}

/// A table of zeros that starts a cache line. Its pages cost nothing until they are written. It is never freed,
/// as sessions are not.
pub fn zeroed<T: Zeroable>() -> &'static T {
    const LINE: usize = 64;
    // Asking the allocator for the alignment would make it write the zeros.
    let start = vec![0u8; size_of::<T>() + LINE].leak().as_mut_ptr();
    // SAFETY: the bytes from there on are enough, aligned and zero, and nothing else refers to them.
    unsafe { &*start.add(start.align_offset(LINE)).cast() }
}

impl<const SETS: usize> Default for &'static Memo<SETS> {
    fn default() -> Self {
        zeroed()
    }
}

impl<const SETS: usize> Memo<SETS> {
    pub fn get(&self, hash: u64) -> Option<StackId> {
        let mut entries = self.set(hash).iter().map(|entry| entry.load(Acquire) ^ hash & !ID_MASK);
        entries.find(|&id| id <= ID_MASK).map(|id| id as StackId)
    }

    /// The set's oldest entry makes way.
    pub fn insert(&self, hash: u64, id: StackId) {
        let newest = hash & !ID_MASK | u64::from(id);
        self.set(hash).iter().fold(newest, |newer, entry| entry.swap(newer, AcqRel));
    }

    /// The choice depends on the bits that an entry leaves out, so together they check more than 50 of them.
    fn set(&self, hash: u64) -> &[AtomicU64] {
        &self.0[(hash ^ hash >> 40) as usize % SETS]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_keeps_its_four_latest() {
        let (memo, hash) = (zeroed::<Memo<1>>(), |id| mix(1, u64::from(id)));
        (1..=5).for_each(|id| memo.insert(hash(id), id));
        assert_eq!([1, 2, 5].map(|id| memo.get(hash(id))), [None, Some(2), Some(5)]);
    }
}
