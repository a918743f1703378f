use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::codec::{Codec, Columns};
use crate::{BLOCK_BYTES, EXTENSION, Entry, FORMAT, MAGIC, Time};

const SEGMENTS_UNDER_CAP: u64 = 16;
/// A report replays the newest segment, so this many entries end one however well they compress.
const SEGMENT_ENTRIES: u64 = 16_000_000;
/// Kept free under the cap, for the folders themselves and for the entry that says why a recording stops.
const RESERVE: u64 = 16 << 10;

/// Who may read a recording, which holds the job's source code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readers {
    Owner,
    /// Whoever the umask allows.
    Anyone,
}

impl Readers {
    pub fn folder_mode(self) -> u32 {
        if self == Readers::Owner { 0o700 } else { 0o777 }
    }
}

/// Writes one part of a recording, whose files together never pass the cap. What cannot be fitted under it
/// fails with [`Writer::FULL`], and leaves the part as it was.
pub struct Writer {
    folder: PathBuf,
    cap: u64,
    readers: Readers,
    /// Finished segments and their sizes, oldest first.
    finished: VecDeque<(PathBuf, u64)>,
    segment: Draft,
    file: File,
    /// The size at which the open segment is full.
    full_at: u64,
    /// The size of its checkpoint.
    opening: u64,
}

/// A segment's encoder. Its output passes through memory, so that its size is known before it is stored.
struct Draft {
    number: u32,
    stream: zstd::Encoder<'static, Vec<u8>>,
    codec: Codec,
    columns: Columns,
    /// The time of the last entry that is in a block.
    time: Time,
    stored_bytes: u64,
    entries: u64,
}

impl Writer {
    pub const FULL: io::ErrorKind = io::ErrorKind::OutOfMemory;

    /// Makes the part's folder. It fails if that exists, so no recording is ever overwritten.
    pub fn create(folder: &Path, cap: u64, readers: Readers) -> io::Result<Writer> {
        DirBuilder::new().mode(readers.folder_mode()).create(folder)?;
        let mut segment = Draft::new(1)?;
        let file = segment.create_file(folder, readers)?;
        let (finished, full_at) = (VecDeque::new(), cap / SEGMENTS_UNDER_CAP);
        Ok(Writer {
            folder: folder.into(),
            cap: cap.saturating_sub(RESERVE),
            readers,
            finished,
            segment,
            file,
            full_at,
            opening: 0,
        })
    }

    pub fn write(&mut self, entry: &Entry) -> io::Result<()> {
        self.write_all(std::slice::from_ref(entry))
    }

    /// They all go into one block, so they should be few beside the cap.
    pub fn write_all(&mut self, entries: &[Entry]) -> io::Result<()> {
        self.segment.codec.encode(entries, &mut self.segment.columns);
        self.segment.entries += entries.len() as u64;
        let is_due = self.segment.columns.len() as u64 >= BLOCK_BYTES.min(self.cap / SEGMENTS_UNDER_CAP);
        if is_due { self.flush() } else { Ok(()) }
    }

    /// Once this returns, everything written so far survives a kill.
    pub fn flush(&mut self) -> io::Result<()> {
        // The stream cannot take back a block, so there must be room for one that does not compress at all.
        self.make_room(zstd::zstd_safe::compress_bound(self.segment.columns.len()) as u64)?;
        self.segment.compress()?;
        self.segment.store(&mut self.file)
    }

    /// Whether it is time for [`Writer::start_segment`].
    #[inline]
    pub fn segment_is_full(&self) -> bool {
        let Draft { stored_bytes, entries, .. } = self.segment;
        // Checkpoints that only make reports quicker may take up to a fifth of the recording.
        stored_bytes >= self.full_at || entries >= SEGMENT_ENTRIES && stored_bytes >= 5 * self.opening
    }

    /// Begins a segment with the ledger's state. The open one must stay until that is stored, in case of a kill.
    pub fn start_segment(&mut self, checkpoint: &[u8]) -> io::Result<()> {
        self.flush()?;
        let mut next = self.draft_after(checkpoint)?;
        let opening = next.stream.get_ref().len() as u64;
        self.make_room(opening)?;
        self.end_stream()?;
        self.file = next.create_file(&self.folder, self.readers)?;
        let last = std::mem::replace(&mut self.segment, next);
        self.finished.push_back((last.path(&self.folder), last.stored_bytes));
        // A large checkpoint is slow to make, so it is given a longer segment, as far as there is room.
        let spare = self.cap.saturating_sub(2 * opening) / 2;
        self.opening = opening;
        self.full_at = opening + opening.min(spare).max(self.cap / SEGMENTS_UNDER_CAP);
        Ok(())
    }

    /// After [`Writer::FULL`]: drops what did not fit, and ends the segment with one short entry.
    pub fn stop(&mut self, last: &Entry) -> io::Result<()> {
        self.segment.columns = Columns::default();
        self.segment.codec.time = self.segment.time;
        self.segment.codec.encode(std::slice::from_ref(last), &mut self.segment.columns);
        self.segment.compress()?;
        self.end_stream()
    }

    /// After [`Writer::stop`]: trades every segment for one that has only the ledger's final state.
    pub fn replace_with(mut self, checkpoint: &[u8]) -> io::Result<()> {
        let mut only = self.draft_after(checkpoint)?;
        only.stream.do_finish()?;
        if only.stream.get_ref().len() as u64 > self.cap {
            return Err(Writer::FULL.into());
        }
        let old = self.finished.drain(..).map(|(path, _)| path);
        old.chain([self.segment.path(&self.folder)]).try_for_each(fs::remove_file)?;
        only.create_file(&self.folder, self.readers).map(drop)
    }

    pub fn finish(&mut self) -> io::Result<()> {
        self.flush()?;
        self.end_stream()
    }

    fn draft_after(&self, checkpoint: &[u8]) -> io::Result<Draft> {
        let mut next = Draft::new(self.segment.number + 1)?;
        next.columns.checkpoint(checkpoint);
        next.compress()?;
        Ok(next)
    }

    fn end_stream(&mut self) -> io::Result<()> {
        self.segment.stream.do_finish()?;
        self.segment.store(&mut self.file)
    }

    /// Deletes the oldest segments until so many more bytes fit.
    fn make_room(&mut self, bytes: u64) -> io::Result<()> {
        let room = self.cap.checked_sub(self.segment.stored_bytes + bytes).ok_or(Writer::FULL)?;
        while self.finished.iter().map(|(_, bytes)| bytes).sum::<u64>() > room
            && let Some((oldest, _)) = self.finished.pop_front()
        {
            fs::remove_file(oldest)?;
        }
        Ok(())
    }
}

impl Draft {
    fn new(number: u32) -> io::Result<Draft> {
        // With the default level's window, the quickest level packs repeated steps nearly as well as that one.
        let mut stream = zstd::Encoder::new([&MAGIC[..], &FORMAT.to_le_bytes()].concat(), 1)?;
        stream.window_log(21)?;
        let (columns, time, stored_bytes, entries) = Default::default();
        Ok(Draft { number, stream, codec: Codec::new(), columns, time, stored_bytes, entries })
    }

    fn path(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{:06}.{EXTENSION}", self.number))
    }

    fn create_file(&mut self, folder: &Path, readers: Readers) -> io::Result<File> {
        let mode = readers.folder_mode() & 0o666;
        let mut file = File::options().write(true).create_new(true).mode(mode).open(self.path(folder))?;
        self.store(&mut file)?;
        Ok(file)
    }

    fn compress(&mut self) -> io::Result<()> {
        if self.columns.len() > 0 {
            let block = self.columns.take_block();
            let block = block.bytes();
            self.stream.write_all(&(block.len() as u32).to_le_bytes())?;
            self.stream.write_all(&crc32fast::hash(block).to_le_bytes())?;
            self.stream.write_all(block)?;
            self.stream.flush()?;
            self.time = self.codec.time;
        }
        Ok(())
    }

    fn store(&mut self, file: &mut File) -> io::Result<()> {
        let bytes = std::mem::take(self.stream.get_mut());
        self.stored_bytes += bytes.len() as u64;
        file.write_all(&bytes)
    }
}
