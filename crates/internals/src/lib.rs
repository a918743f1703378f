//! Reads CPython's, NumPy's and PyTorch's private structures, with no headers and no GIL.
//!
//! Every byte offset in the project is in this crate. They hold for 64-bit Linux, and each is tested on
//! an object whose answer is known before it is followed.

pub mod calls;
pub mod imports;
mod lines;
pub mod numpy;
mod probe;
pub mod python;
pub mod quarantine;
mod rtti;
pub mod torch;

pub use probe::{symbol, symbol_in, word as probe};

/// Reads a field of a foreign structure.
///
/// # Safety
/// `base + offset` must be the address of a live, aligned `T`.
#[inline]
unsafe fn field<T: Copy>(base: usize, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { std::ptr::with_exposed_provenance::<T>(base + offset).read() }
}
