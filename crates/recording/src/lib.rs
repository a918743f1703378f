//! The file format. The crate's README.md describes it.
//!
//! A recording is a folder with one part for each supervisor, and a part is a folder of numbered
//! segments. Every segment but the first opens with a checkpoint, so old ones can go when the size cap
//! is reached and nothing is lost but raw events.

mod codec;
mod column;
pub mod message;
mod read;
mod record;
mod write;

pub use read::{Part, ReadError, Reading, Segment};
pub use record::{Entry, Gpu, HostMemory, Job, Listed, Process, ProcessId, Record, Sample, Time};
pub use write::{Readers, Writer};

/// Raised only by a change that older readers would misread. New fields and records need none.
pub const FORMAT: u32 = 1;

const MAGIC: &[u8; 12] = b"\x89vramscope\r\n";
/// A block is written once it is this large, at the latest.
const BLOCK_BYTES: u64 = 1 << 20;
const EXTENSION: &str = "segment";
