//! The CUDA driver: contexts, IPC, and every library's own memory.
//!
//! [`lookup`] puts a wrapper in the way of each call that matters, and [`calls`] says what the call meant.

mod calls;
pub mod lookup;

pub use calls::{find_contexts, take_refusal};
