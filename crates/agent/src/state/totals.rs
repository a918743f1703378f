//! Running totals of the allocators, to notice changes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::level::Level;
use super::sizes::Sizes;

pub const MOST_GPUS: usize = 64;

pub struct Totals {
    pub reserved: [AtomicU64; MOST_GPUS],
    pub gpus: [Level; MOST_GPUS],
    /// Whether the CUDA allocator's settings have been reported.
    pub has_settings: AtomicBool,
    pub sizes: Sizes,
    /// The blocks in `sizes`: CPU, shared, pinned and cudaMallocAsync ones together.
    pub sized_bytes: AtomicU64,
    pub sized: Level,
}

impl Totals {
    pub fn new() -> Totals {
        Totals {
            reserved: std::array::from_fn(|_| AtomicU64::new(0)),
            gpus: std::array::from_fn(|_| Level::new()),
            has_settings: false.into(),
            sizes: Sizes::new(),
            sized_bytes: AtomicU64::new(0),
            sized: Level::new(),
        }
    }

    /// Roughly how many bytes of tensors are live.
    pub fn live(&self) -> u64 {
        self.gpus.iter().chain([&self.sized]).map(Level::bytes).sum()
    }

    /// The driver has taken memory back, so the allocator's next total is news even if it repeats the last.
    pub fn forget_reserved(&self) {
        self.reserved.iter().for_each(|reserved| reserved.store(u64::MAX, Relaxed));
    }
}
