//! The shape of the tensor that this thread is allocating.

use std::cell::Cell;

use vramscope_wire::operation::{Dtype, SMALLEST_DESCRIBED, Shape};

const MOST_DIMS: usize = 8;

/// A copy of the arguments, which an exception could leave behind after they are gone.
#[derive(Clone, Copy)]
pub struct Request {
    pub bytes: u64,
    dims: [u64; MOST_DIMS],
    rank: u8,
    dtype: Dtype,
}

impl Request {
    pub fn shape(&self) -> Shape {
        Shape { dtype: self.dtype, dims: self.dims[..usize::from(self.rank)].to_vec() }
    }
}

thread_local! {
    static REQUEST: Cell<Option<Request>> = const { Cell::new(None) };
}

/// The tensor that a block of this size is for. The allocator rounds up, but never by half.
#[inline]
pub fn take(size: u64) -> Option<Request> {
    REQUEST.take().filter(|request| request.bytes <= size && size / 2 < request.bytes)
}

/// Makes the shape known while `make` runs. That is `Copy`, and so has no destructor for an exception to run.
#[inline]
pub fn around(dims: usize, rank: usize, dtype: usize, make: impl Fn() -> usize + Copy) -> usize {
    if !(1..=MOST_DIMS).contains(&rank) {
        return make();
    }
    // SAFETY: the two are an `IntArrayRef` that is not empty, and the caller keeps its items alive.
    let given = unsafe { std::slice::from_raw_parts(dims as *const u64, rank) };
    let dtype = Dtype(dtype as u8);
    let bytes = given.iter().fold(dtype.size(), |bytes, &dim| bytes.saturating_mul(dim));
    if bytes < SMALLEST_DESCRIBED {
        return make();
    }
    let dims = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    REQUEST.set(Some(Request { bytes, dims, rank: rank as u8, dtype }));
    let tensor = make();
    REQUEST.set(None);
    tensor
}
