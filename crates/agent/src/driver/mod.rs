//! The CUDA driver: contexts, IPC, and every library's own memory.
//!
//! [`lookup`] puts a wrapper in the way of each call that matters, and [`calls`] says what the call meant.

mod calls;
pub mod lookup;
mod queries;

pub use calls::{Contexts, find_contexts, take_refusal};
pub use queries::free_and_total;
