//! Answers `flock`. The kernel keeps the locks of a file and of its copy apart, but to the job they are one file.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::Files;
use super::layer::FileId;
use crate::tracee::{Call, Reply};

impl Files<'_> {
    pub(super) fn lock(&mut self, call: &Call) -> io::Result<Reply> {
        let attempt = match call.int(1) & !libc::LOCK_NB {
            libc::LOCK_SH => FlockOperation::NonBlockingLockShared,
            libc::LOCK_EX => FlockOperation::NonBlockingLockExclusive,
            _ => return Ok(Reply::Run),
        };
        // The tracer's own lock ends at once, as the file is closed.
        let counterpart = self.counterpart(call).and_then(|path| File::open(path).ok());
        let is_taken = counterpart.is_some_and(|file| flock(file, attempt) == Err(Errno::WOULDBLOCK));
        match (is_taken, call.int(1) & libc::LOCK_NB != 0) {
            (false, _) => Ok(Reply::Run),
            (true, true) => Err(Errno::WOULDBLOCK.into()),
            (true, false) => Ok(Reply::WaitAndRepeat),
        }
    }

    /// For a file outside, its copy. For a copy, its original, if the job has ever locked that.
    fn counterpart(&mut self, call: &Call) -> Option<PathBuf> {
        let link = call.thread.descriptor_link(call.int(0));
        let (actual, id) = (fs::read_link(&link).ok()?, FileId::of(&fs::metadata(&link).ok()?));
        if self.layer.holds(&actual) {
            return self.locked_originals.get(&self.layer.original_of(id)?).cloned();
        }
        let current = self.layer.actual(&self.layer.seen(&actual));
        self.locked_originals.insert(id, actual);
        let current_id = FileId::of(&fs::symlink_metadata(&current).ok()?);
        (self.layer.original_of(current_id) == Some(id)).then_some(current)
    }
}
