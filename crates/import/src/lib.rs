//! Readers for what people already have: logs, nvidia-smi output and PyTorch's snapshots.
//!
//! They report what the input says and draw no conclusions. All of them stream, and none trusts its input.

mod collection;
mod open;
mod pickle;
pub mod snapshot;
pub mod text;

use std::io::{self, Read};

pub use crate::collection::{Visitor, read_path, read_stream};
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
    #[error("it is neither text nor a snapshot")]
    Binary,
    #[error("its zip archive is damaged or encrypted ({0}); unpack it first, or copy it again")]
    Zip(#[from] zip::result::ZipError),
    #[error("it holds {0}; name the logs and snapshots that matter instead")]
    TooLarge(&'static str),
    /// With the first file that could not be read, and the reason.
    #[error("it holds no log or snapshot{}", .0.as_ref().map_or(String::new(), |first| format!(" that can be read. {first}")))]
    NothingToRead(Option<String>),
}

/// Reads one log or snapshot: plain, gzip or zstd. What it is comes from its content.
pub fn read(mut source: impl Read) -> Result<Input, Error> {
    // Generic code would be compiled with its caller, which is optimised less than this crate.
    read_content(open::open(&mut source)?)
}

fn read_content(content: Content) -> Result<Input, Error> {
    match content {
        Content::Text(source) | Content::Binary(source) => Ok(Input::Text(text::read(source)?)),
        Content::Pickle(source) => Ok(Input::Snapshot(snapshot::read(source)?)),
        Content::Tar(_) | Content::Zip(_) => {
            Err(Error::Unsupported { format: "an archive", remedy: "read its files one by one" })
        }
    }
}
