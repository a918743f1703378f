//! The shape of the tensor that this thread is about to allocate.

use std::cell::Cell;

use vramscope_wire::operation::{Dtype, Shape};

const MOST_DIMS: usize = 8;
/// An operation's later shapes are sent only if they are its largest, so that varying lengths cost little.
pub const SHAPES_SENT: usize = 6;

/// A copy of the arguments, which may be gone by the next allocation.
pub struct Request {
    /// 0 once an allocation has taken it.
    bytes: Cell<u64>,
    rank: Cell<u8>,
    dtype: Cell<Dtype>,
    dims: [Cell<u64>; MOST_DIMS],
}

impl Request {
    pub const fn new() -> Request {
        Request {
            bytes: Cell::new(0),
            rank: Cell::new(0),
            dtype: Cell::new(Dtype(0)),
            dims: [const { Cell::new(0) }; MOST_DIMS],
        }
    }

    /// Makes a shape known to this thread's next allocation.
    ///
    /// # Safety
    /// `dims` and `rank` are a valid `IntArrayRef`.
    #[inline(always)]
    pub unsafe fn announce(&self, dims: usize, rank: usize, dtype: Dtype) {
        let mut bytes = if (1..=MOST_DIMS).contains(&rank) { dtype.size() } else { 0 };
        for (index, copy) in self.dims.iter().enumerate().take(rank) {
            // SAFETY: the caller's promise, and the index is below the rank.
            copy.set(unsafe { (dims as *const u64).add(index).read() });
            bytes = bytes.wrapping_mul(copy.get());
        }
        self.bytes.set(bytes);
        self.rank.set(rank as u8);
        self.dtype.set(dtype);
    }

    /// The bytes of the tensor that a block of this size is for, or else 0. The allocator rounds up, but never by half.
    #[inline(always)]
    pub fn take(&self, size: u64) -> u64 {
        let bytes = self.bytes.take();
        if bytes <= size && size / 2 < bytes { bytes } else { 0 }
    }

    /// The shape of the tensor whose bytes [`Request::take`] has just given.
    pub fn latest(&self) -> Shape {
        let dims = self.dims.iter().take(self.rank.get().into()).map(Cell::get).collect();
        Shape { dtype: self.dtype.get(), dims }
    }
}

/// The bytes of an operation's shapes that were sent. The last place is for the largest of those that found no room.
#[derive(Clone, Copy, Default)]
pub struct SentShapes(pub [u64; SHAPES_SENT]);

impl SentShapes {
    /// For an allocation that is not described.
    pub const NONE_WANTED: SentShapes = SentShapes([u64::MAX; SHAPES_SENT]);

    /// Whether a shape of so many bytes need not be sent.
    pub fn cover(&self, bytes: u64) -> bool {
        bytes <= self.0[SHAPES_SENT - 1] || self.0.contains(&bytes)
    }

    pub fn add(&mut self, bytes: u64) {
        let place = self.0.iter().position(|&sent| sent == 0).unwrap_or(SHAPES_SENT - 1);
        self.0[place] = bytes;
    }
}
