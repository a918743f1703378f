//! A reader for pickles of plain data, in protocols 2 to 5.
//!
//! It has no way to import or call anything. Values are handles into one arena, so what the memo shares
//! stays shared, and nothing here recurses.

mod arena;
mod bytes;
mod machine;

use std::io;

pub(crate) use arena::{Contents, Pickle, Record, Value};
pub(crate) use machine::load;

/// The most that is read of one pickle, after decompression.
const MOST_BYTES: u64 = 16 << 30;
/// A snapshot nests eight deep.
const DEEPEST: u8 = 32;
const LONGEST_STRING: u64 = 16 << 20;
/// Python writes lists in batches of 1000, but PyTorch's C++ writer puts a whole trace on the stack.
const TALLEST_STACK: usize = 1 << 24;
/// Beyond a first allowance, the arena may take this many bytes for each byte read. Snapshots take under 2.
const MEMORY_PER_BYTE: u64 = 4;
const MEMORY_ALLOWANCE: u64 = 32 << 20;

#[derive(Debug, thiserror::Error)]
pub enum PickleError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the pickle is truncated after {0} bytes; copy it again, or let the job finish writing it")]
    Truncated(u64),
    #[error(
        "the pickle asks to run code ({0}), which vramscope never does and a snapshot never needs; \
         write one with torch.cuda.memory._dump_snapshot()"
    )]
    RunsCode(&'static str),
    #[error("the pickle is damaged near byte {offset} ({reason}); write it again")]
    Damaged { offset: u64, reason: &'static str },
    #[error("the pickle is past the limit of {0}; for a smaller snapshot, lower max_entries")]
    PastLimit(&'static str),
}

#[cfg(test)]
mod tests;
