//! Readers for what people already have: logs, nvidia-smi output and PyTorch's snapshots.
//!
//! They report what the input says and draw no conclusions. All of them stream, and none trusts its input.

mod open;
mod pickle;
pub mod snapshot;
pub mod text;

use std::io::{self, Read};

use crate::open::Content;
pub use crate::pickle::PickleError;
use crate::snapshot::Snapshot;
use crate::text::Text;

/// What a file turned out to be.
#[derive(Debug)]
pub enum Input {
    Text(Text),
    Snapshot(Snapshot),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Pickle(#[from] PickleError),
    #[error("it is a pickle, but no memory snapshot: {0}; write one with torch.cuda.memory._dump_snapshot()")]
    NoSnapshot(&'static str),
    #[error("it is {format}; {remedy}")]
    Unsupported { format: &'static str, remedy: &'static str },
}

/// Reads plain, gzip or zstd input, and works out from its content what it is.
pub fn read(mut source: impl Read) -> Result<Input, Error> {
    read_any(&mut source)
}

/// Generic code would be compiled with its caller, which is optimised less than this crate.
fn read_any(source: &mut dyn Read) -> Result<Input, Error> {
    match open::open(source)? {
        Content::Text(source) => Ok(Input::Text(text::read(source)?)),
        Content::Pickle(source) => Ok(Input::Snapshot(snapshot::read(source)?)),
    }
}
