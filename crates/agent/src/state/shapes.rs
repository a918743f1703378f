//! The shape of the tensor that this thread is about to allocate.

use std::cell::Cell;

use vramscope_wire::operation::{Dtype, FIRST_SHAPES, Shape};

const MOST_DIMS: usize = 8;
/// The first ones, and the largest of the rest.
pub const SHAPES_SENT: usize = FIRST_SHAPES + 1;

/// A tensor's bytes, above a checksum of its shape and type. The checksum is 0 only in [`Signature::of_any_shape`].
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Signature(pub u64);

const CHECKSUM_BITS: u32 = 22;

impl Signature {
    /// For an allocation whose shape is not known, or not wanted.
    pub const NONE: Signature = Signature(0);

    #[inline(always)]
    fn bytes(self) -> u64 {
        self.0 >> CHECKSUM_BITS
    }

    /// Stands for every shape of the same size.
    #[inline(always)]
    fn of_any_shape(self) -> Signature {
        Signature(self.bytes() << CHECKSUM_BITS)
    }
}

/// A copy of the arguments, which may be gone by the next allocation.
#[repr(C)]
pub struct Request {
    /// None once an allocation has taken it.
    signature: Cell<Signature>,
    rank: Cell<u8>,
    dtype: Cell<Dtype>,
    dims: [Cell<u64>; MOST_DIMS],
}

impl Request {
    pub const fn new() -> Request {
        Request {
            signature: Cell::new(Signature::NONE),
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
        let (mut bytes, mut hash) = (dtype.size(), u32::from(dtype.0) << 24);
        self.rank.set(rank as u8);
        self.dtype.set(dtype);
        if !(1..=MOST_DIMS).contains(&rank) {
            return self.clear();
        }
        for (index, copy) in self.dims.iter().enumerate().take(rank) {
            // SAFETY: the caller's promise, and the index is below the rank.
            copy.set(unsafe { (dims as *const u64).add(index).read() });
            bytes = bytes.wrapping_mul(copy.get());
            hash = hash.wrapping_add(copy.get() as u32).wrapping_mul(0x2f6b_54a3);
        }
        self.signature.set(Signature(bytes << CHECKSUM_BITS | u64::from(hash >> (32 - CHECKSUM_BITS) | 1)));
    }

    /// That of the tensor that a block of this size is for, if any. The allocator rounds up, but never by half.
    #[inline(always)]
    pub fn signature(&self, size: u64) -> Signature {
        let signature = self.signature.get();
        let is_its = (signature.bytes() <= size) & (size / 2 < signature.bytes());
        std::hint::select_unpredictable(is_its, signature, Signature::NONE)
    }

    /// A shape is for one allocation only.
    #[inline(always)]
    pub fn clear(&self) {
        self.signature.set(Signature::NONE);
    }

    /// The shape of the tensor that was announced last.
    pub fn latest(&self) -> Shape {
        let dims = self.dims.iter().take(self.rank.get().into()).map(Cell::get).collect();
        Shape { dtype: self.dtype.get(), dims }
    }
}

/// The shapes of an operation that were sent. The last place is for the largest of those that found no room.
#[derive(Clone, Copy, Default)]
pub struct SentShapes(pub [Signature; SHAPES_SENT]);

impl SentShapes {
    /// For an allocation that is not described.
    pub const NONE_WANTED: SentShapes = {
        let mut places = [Signature::NONE; SHAPES_SENT];
        places[SHAPES_SENT - 1] = Signature(u64::MAX);
        SentShapes(places)
    };

    pub fn cover(&self, shape: Signature) -> bool {
        covers(self.0.into_iter(), shape)
    }

    pub fn add(&mut self, shape: Signature) {
        if let Some(twin) = self.0.iter_mut().find(|sent| sent.bytes() == shape.bytes()) {
            *twin = shape.of_any_shape();
        } else {
            let place = self.0.iter().position(|&sent| sent == Signature::NONE);
            self.0[place.unwrap_or(SHAPES_SENT - 1)] = shape;
        }
    }
}

/// Whether a shape need not be sent, given the places of a [`SentShapes`]. A second shape of one size must be, so
/// that the ledger does not take either for the other. A third would tell it no more.
#[inline(always)]
pub fn covers(places: impl Iterator<Item = Signature>, shape: Signature) -> bool {
    let mut last = Signature::NONE;
    for sent in places {
        if sent.bytes() == shape.bytes() {
            return sent == shape || sent == shape.of_any_shape();
        }
        last = sent;
    }
    shape.bytes() < last.bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of these shapes one operation sends.
    fn sent(shapes: &[[u64; 2]]) -> Vec<[u64; 2]> {
        let (request, mut sent) = (Request::new(), SentShapes::default());
        let is_sent = |dims: &[u64; 2]| {
            // SAFETY: the array has two elements.
            unsafe { request.announce(dims.as_ptr() as usize, 2, Dtype::FLOAT32) };
            let shape = request.signature(dims[0] * dims[1] * 4);
            (!sent.cover(shape)).then(|| sent.add(shape)).is_some()
        };
        shapes.iter().copied().filter(is_sent).collect()
    }

    #[test]
    fn a_second_shape_of_one_size_is_sent_once() {
        assert_eq!(sent(&[[4, 9], [4, 9], [9, 4], [4, 9], [9, 4], [6, 6]]), [[4, 9], [9, 4]]);
    }

    #[test]
    fn after_the_first_shapes_only_larger_ones_are_sent() {
        let lengths = [1, 2, 3, 4, 5, 20, 10, 30, 25, 30].map(|length| [8, length]);
        assert_eq!(sent(&lengths), [1, 2, 3, 4, 5, 20, 30].map(|length| [8, length]));
        assert_eq!(sent(&[&lengths[..], &[[2, 8]]].concat()).last(), Some(&[2, 8]));
    }
}
