//! The sizes of large live blocks, for allocators whose frees carry none.
//!
//! They only pace the census, so this may forget: a block that finds no room is never counted.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const SMALLEST: u64 = 16 << 10;
/// One cache line.
const WAYS: usize = 8;
const SLOTS: usize = 1 << 16;
/// An entry is an address in units of 64 bytes, above a size in units of 4 KiB.
const SIZE_BITS: u32 = 23;
const SIZE_MASK: u64 = (1 << SIZE_BITS) - 1;

pub struct Sizes(&'static [AtomicU64; SLOTS]);

impl Sizes {
    pub fn new() -> Sizes {
        Sizes(super::memo::zeroed())
    }

    /// Returns the size as it will be remembered.
    #[inline]
    pub fn insert(&self, address: u64, size: u64) -> Option<u64> {
        let pages = (size >> 12).min(SIZE_MASK);
        let claim =
            |slot: &AtomicU64| slot.compare_exchange(0, key(address) | pages, Relaxed, Relaxed).is_ok();
        (size >= SMALLEST && self.ways(address).iter().any(claim)).then_some(pages << 12)
    }

    #[inline]
    pub fn remove(&self, address: u64) -> Option<u64> {
        let slot = self.ways(address).iter().find(|slot| slot.load(Relaxed) & !SIZE_MASK == key(address))?;
        Some((slot.swap(0, Relaxed) & SIZE_MASK) << 12)
    }

    #[inline]
    fn ways(&self, address: u64) -> &[AtomicU64] {
        let set = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize % (SLOTS / WAYS);
        &self.0[set * WAYS..][..WAYS]
    }
}

fn key(address: u64) -> u64 {
    address >> 6 << SIZE_BITS
}
