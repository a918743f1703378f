//! Works out what a stream holds from its first bytes, and undoes compression and UTF-16.

use std::io::{self, Cursor, Read};

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::Error;

const HEAD_BYTES: u64 = 512;
const TAR_MAGIC_AT: usize = 257;
/// A download is sometimes compressed again on its way. More layers than that are a trap.
const MOST_LAYERS: usize = 3;
const UNPACK: &str = "unpack it first: only gzip and zstd are read directly";

type Stream<'a> = Box<dyn Read + 'a>;

pub(crate) enum Content<'a> {
    /// UTF-8, or close to it.
    Text(Stream<'a>),
    /// It starts with bytes that text does not have. A log can, where a program has written some into it.
    Binary(Stream<'a>),
    Pickle(Stream<'a>),
    Tar(Stream<'a>),
    Zip(Stream<'a>),
}

pub(crate) fn open(source: &mut dyn Read) -> Result<Content<'_>, Error> {
    let mut stream: Stream = Box::new(source);
    for _ in 0..=MOST_LAYERS {
        let mut head = Vec::new();
        stream.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        let whole = Cursor::new(head.clone()).chain(stream);
        let unsupported = |format, remedy| Err(Error::Unsupported { format, remedy });
        stream = match head[..] {
            _ if head
                .get(TAR_MAGIC_AT..)
                .is_some_and(|rest| rest.starts_with(b"ustar\0") || rest.starts_with(b"ustar  \0")) =>
            {
                return Ok(Content::Tar(Box::new(whole)));
            }
            [0x1f, 0x8b, ..] => Box::new(Unpacking("gzip", flate2::read::MultiGzDecoder::new(whole))),
            // pzstd starts with a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Box::new(Unpacking("zstd", zstd::Decoder::new(whole)?))
            }
            [0x80, 2..=5, ..] => return Ok(Content::Pickle(Box::new(whole))),
            [0x80, 6..=9, ..] => {
                return unsupported("a pickle of a protocol after 5", "write it with protocol=5");
            }
            // Protocols 0 and 1 have no header, so only a snapshot's own first key gives them away.
            [b'(' | b'}', ..] if memchr::memmem::find(&head[..head.len().min(24)], b"segments").is_some() => {
                return unsupported("a pickle of protocol 0 or 1", "write it with protocol=4");
            }
            // `torch.save` writes this file first.
            [b'P', b'K', 3, 4, ..] if memchr::memmem::find(&head, b"/data.pkl").is_some() => {
                let remedy = "write a snapshot with torch.cuda.memory._dump_snapshot()";
                return unsupported("a checkpoint from torch.save", remedy);
            }
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => return Ok(Content::Zip(Box::new(whole))),
            _ if head.starts_with(b"\x89vramscope") => {
                return unsupported("part of a recording", "give its folder to `vramscope report`");
            }
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => return unsupported("compressed with xz", UNPACK),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
                return unsupported("compressed with bzip2", UNPACK);
            }
            [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
                return unsupported("UTF-32", "save it as UTF-8");
            }
            _ => {
                return Ok(match utf16(&head) {
                    Some(encoding) => Content::Text(Box::new(
                        DecodeReaderBytesBuilder::new().encoding(Some(encoding)).build(whole),
                    )),
                    // A log that was rotated while it was open starts with a hole, which reads as zeros.
                    None if head.iter().skip_while(|&&byte| byte == 0).any(|&byte| byte == 0) => {
                        Content::Binary(Box::new(whole))
                    }
                    None => Content::Text(Box::new(whole)),
                });
            }
        };
    }
    Err(Error::Unsupported { format: "compressed more than three times over", remedy: "unpack it first" })
}

/// By its byte order mark, or else by the zero half of each ASCII character.
fn utf16(head: &[u8]) -> Option<&'static Encoding> {
    let mostly =
        |shape: fn(&[u8]) -> bool| head.chunks_exact(2).filter(|pair| shape(pair)).count() * 4 > head.len();
    if head.starts_with(&[0xff, 0xfe]) || mostly(|pair| pair[0] != 0 && pair[1] == 0) {
        Some(UTF_16LE)
    } else if head.starts_with(&[0xfe, 0xff]) || mostly(|pair| pair[0] == 0 && pair[1] != 0) {
        Some(UTF_16BE)
    } else {
        None
    }
}

/// Names the format in a decoder's errors.
struct Unpacking<R>(&'static str, R);

impl<R: Read> Read for Unpacking<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.read(buffer).map_err(|error| {
            let message = match error.kind() {
                io::ErrorKind::UnexpectedEof => format!("its {} data is truncated; copy it again", self.0),
                _ => format!("its {} data is damaged ({error}); copy it again", self.0),
            };
            io::Error::new(error.kind(), message)
        })
    }
}
