use std::fs::{self, File};
use std::io::{self, Read};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;

use crate::codec::{Block, Codec};
use crate::{BLOCK_BYTES, EXTENSION, Entry, FORMAT, MAGIC, ProcessId};

const HEADER_BYTES: u64 = (MAGIC.len() + size_of_val(&FORMAT)) as u64;
const LONGEST_BLOCK: u32 = 1 << 30;
const BATCHES_AHEAD: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read {}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
    #[error("{} holds no recording: give the folder that `vramscope run --output` wrote", .0.display())]
    NoRecording(PathBuf),
    #[error("{} is damaged; what comes before the damage was read", .0.display())]
    Damaged(PathBuf),
    #[error("{} has format {format}, and this vramscope reads up to {FORMAT}: upgrade vramscope", path.display())]
    Newer { path: PathBuf, format: u32 },
}

impl ReadError {
    pub fn is_missing_file(&self) -> bool {
        matches!(self, ReadError::Io { error, .. } if error.kind() == io::ErrorKind::NotFound)
    }
}

/// What one supervisor wrote.
#[derive(Clone, Debug)]
pub struct Part {
    pub folder: PathBuf,
    /// Oldest first.
    pub segments: Vec<PathBuf>,
}

impl Part {
    /// The parts of a recording. `folder` may also be a single part.
    pub fn find(folder: &Path) -> Result<Vec<Part>, ReadError> {
        if folder.is_file() {
            return Err(ReadError::NoRecording(folder.into()));
        }
        let children =
            sorted_children(folder).map_err(|error| ReadError::Io { path: folder.into(), error })?;
        let candidates = [folder.to_owned()].into_iter().chain(children.iter().cloned());
        let parts: Vec<Part> = candidates.filter_map(Part::at).collect();
        if !parts.is_empty() {
            return Ok(parts);
        }
        // Another user's recording is closed to us, and is not missing.
        let closed = children.into_iter().find_map(|path| {
            let error =
                fs::read_dir(&path).err().filter(|error| error.kind() == io::ErrorKind::PermissionDenied)?;
            Some(ReadError::Io { path, error })
        });
        Err(closed.unwrap_or(ReadError::NoRecording(folder.into())))
    }

    fn at(folder: PathBuf) -> Option<Part> {
        let mut segments = sorted_children(&folder).ok()?;
        // Archivers leave hidden twins such as `._000001.segment`.
        segments.retain(|path| {
            path.extension().is_some_and(|found| found == EXTENSION) && number(path).is_some()
        });
        segments.sort_by_key(|path| number(path));
        // The newest is no segment until it has its header: its writer is about to add that, or was killed.
        segments.pop_if(|newest| newest.metadata().is_ok_and(|file| file.len() < HEADER_BYTES));
        (!segments.is_empty()).then_some(Part { folder, segments })
    }

    /// The part as it is now, if its writer has added or deleted segments since this was listed.
    pub fn moved_on(&self) -> Option<Part> {
        Part::at(self.folder.clone()).filter(|now| now.segments != self.segments)
    }
}

fn number(segment: &Path) -> Option<u32> {
    segment.file_stem()?.to_str()?.parse().ok()
}

fn sorted_children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut children =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    children.sort();
    Ok(children)
}

/// How a segment is read.
#[derive(Clone, Copy, Default)]
pub struct Reading<'a> {
    /// Other processes' allocations, frees and saves may then come with an address of 0, which is quicker.
    pub addresses_of: Option<&'a [ProcessId]>,
    /// Every core has work already, so a second thread that decodes ahead would only get in the way.
    pub on_one_thread: bool,
}

/// Reads one segment, a batch of entries at a time.
pub struct Segment<R: Read = File> {
    path: PathBuf,
    stream: zstd::Decoder<'static, io::BufReader<R>>,
    codec: Codec,
    block: Block,
    /// The ledger's state at the segment's start. It arrives with the first batch.
    pub checkpoint: Option<Vec<u8>>,
    /// Records that a later release wrote, and this one skipped.
    pub unknown_records: u64,
}

impl Segment {
    pub fn open(path: &Path) -> Result<Segment, ReadError> {
        let file = File::open(path).map_err(|error| ReadError::Io { path: path.into(), error })?;
        Segment::from_reader(file, path)
    }
}

impl<R: Read> Segment<R> {
    /// `path` only names it in errors.
    pub fn from_reader(mut reader: R, path: &Path) -> Result<Segment<R>, ReadError> {
        let (mut magic, mut format) = ([0; MAGIC.len()], [0; 4]);
        if reader.read_exact(&mut magic).and_then(|()| reader.read_exact(&mut format)).is_err()
            || &magic != MAGIC
        {
            return Err(ReadError::Damaged(path.into()));
        }
        let format = u32::from_le_bytes(format);
        if format > FORMAT {
            return Err(ReadError::Newer { path: path.into(), format });
        }
        let stream =
            zstd::Decoder::new(reader).map_err(|error| ReadError::Io { path: path.into(), error })?;
        Ok(Segment {
            path: path.into(),
            stream,
            codec: Codec::new(),
            block: Block::default(),
            checkpoint: None,
            unknown_records: 0,
        })
    }

    /// Whether the job's beginning is in this segment, so that it needs no checkpoint.
    pub fn is_first(&self) -> bool {
        number(&self.path) == Some(1)
    }

    /// Replaces `entries` with the next few, and returns whether the segment went on. One that simply stops is
    /// no error: its writer was killed, or is still running.
    pub fn next_batch(&mut self, entries: &mut Vec<Entry>) -> Result<bool, ReadError> {
        Entry::clear(entries);
        if self.block.is_finished() {
            match self.read_block() {
                Ok(block) => self.block = block,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(false),
                Err(_) => return Err(ReadError::Damaged(self.path.clone())),
            }
        }
        let unknown = self.codec.decode(&mut self.block, &mut self.checkpoint, entries);
        self.unknown_records += unknown.ok_or_else(|| ReadError::Damaged(self.path.clone()))?;
        Ok(true)
    }

    /// Hands over all the batches that are left.
    pub fn read_all(&mut self, reading: Reading, mut take: impl FnMut(&[Entry])) -> Result<(), ReadError>
    where
        R: Send,
    {
        if let Some(processes) = reading.addresses_of {
            self.codec.read_addresses_only_of(processes);
        }
        if !reading.on_one_thread {
            return self.read_ahead(take);
        }
        let mut batch = Vec::new();
        while self.next_batch(&mut batch)? {
            take(&batch);
        }
        Ok(())
    }

    fn read_ahead(&mut self, mut take: impl FnMut(&[Entry])) -> Result<(), ReadError>
    where
        R: Send,
    {
        let decoded = thread::scope(|scope| {
            let ((send_full, full), (send_spare, spare)) = (mpsc::channel(), mpsc::channel());
            (0..BATCHES_AHEAD).for_each(|_| _ = send_spare.send(Vec::new()));
            let segment = &mut *self;
            let decode = move || {
                while let Ok(mut batch) = spare.recv()
                    && segment.next_batch(&mut batch)?
                {
                    _ = send_full.send(batch);
                }
                Ok(())
            };
            let decoder = thread::Builder::new().spawn_scoped(scope, decode)?;
            for batch in full {
                take(&batch);
                _ = send_spare.send(batch);
            }
            Ok(decoder.join().unwrap_or_else(|panic| resume_unwind(panic)))
        });
        decoded.map_err(|error| ReadError::Io { path: self.path.clone(), error })?
    }

    fn read_block(&mut self) -> io::Result<Block> {
        let mut header = [[0; 4]; 2];
        self.stream.read_exact(header.as_flattened_mut())?;
        let [length, checksum] = header.map(u32::from_le_bytes);
        if length > LONGEST_BLOCK {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut payload = Vec::with_capacity(BLOCK_BYTES.min(length.into()) as usize);
        if (&mut self.stream).take(length.into()).read_to_end(&mut payload)? < length as usize {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let is_intact = crc32fast::hash(&payload) == checksum;
        Block::new(payload).filter(|_| is_intact).ok_or(io::ErrorKind::InvalidData.into())
    }
}
