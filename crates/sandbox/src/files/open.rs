//! Answers `open`, which is where the job gets its descriptors.

use std::io;
use std::path::{Path, PathBuf};

use libc::{O_ACCMODE, O_APPEND, O_CREAT, O_EXCL, O_PATH, O_RDONLY, O_TMPFILE, O_TRUNC, c_int};
use rustix::fs::{Access, FileType, access, fstat, major, minor, stat};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

use super::{Destination, Files, Place};
use crate::calls::{LastLink, PathArgument};
use crate::tracee::{Call, Reply};

impl Files<'_> {
    pub(super) fn open(&mut self, call: &mut Call, mut path: PathArgument) -> io::Result<Reply> {
        let flags = call.int(path.path + 1);
        let has = |wanted: c_int| flags & wanted == wanted;
        if has(O_PATH) {
            return self.look(call, path);
        }
        if has(O_CREAT | O_EXCL) {
            path.last_link = LastLink::Kept;
        }
        let place = self.place(call, path)?;
        let writes = flags & O_ACCMODE != O_RDONLY || has(O_TRUNC);
        let place = if writes { place } else { self.copy_early(place) };
        let actual = match place.kind {
            None if !has(O_CREAT) => return Err(Errno::NOENT.into()),
            None => self.make(&place)?,
            Some(_) if has(O_CREAT | O_EXCL) => return Err(Errno::EXIST.into()),
            Some(FileType::Symlink) => return Err(Errno::LOOP.into()),
            Some(FileType::Directory) if has(O_TMPFILE) => self.changeable(&place, true)?,
            Some(FileType::Directory) => self.listable(&place)?,
            Some(_) if writes && place.is_reopened && is_output(&place.actual) => {
                // The user's log may hold more than this job's output.
                call.arguments[path.path + 1] = (flags & !O_TRUNC | O_APPEND) as u64;
                place.actual.clone()
            }
            Some(FileType::CharacterDevice | FileType::BlockDevice) if is_harmless_device(&place.actual) => {
                place.actual.clone()
            }
            Some(FileType::CharacterDevice | FileType::BlockDevice) => return Err(Errno::NOENT.into()),
            Some(_) if writes => {
                access(&place.actual, Access::WRITE_OK)?;
                self.changeable(&place, !has(O_TRUNC))?
            }
            Some(_) => self.substitutes.get(&place.actual).unwrap_or(&place.actual).clone(),
        };
        // Otherwise the job's own path leads to the same file. It stays, since /proc/self is not quite /proc/TID.
        if place.is_redirected || actual != place.seen {
            call.set_path(path.path, &actual)?;
        }
        Ok(Reply::Run)
    }

    /// The folder that lists what the job should see at `place`.
    fn listable(&mut self, place: &Place) -> io::Result<PathBuf> {
        match self.destination(place) {
            Ok(Destination::InPlace) => Ok(place.seen.clone()),
            Ok(Destination::Layer) => match self.layer.unchanged_origin(&place.seen) {
                Some(origin) => Ok(origin),
                None => self.layer.fill(&place.seen).map(|()| place.actual.clone()),
            },
            // Nothing here can have changed, though the layer may have the folder for the sake of one below it.
            Err(_) => Ok(place.seen.clone()),
        }
    }
}

/// Whether the file is where the user sent the standard output or error.
fn is_output(file: &Path) -> bool {
    let mut streams = [stdout(), stderr()].into_iter().filter_map(|stream| fstat(stream).ok());
    stat(file)
        .is_ok_and(|file| streams.any(|stream| (stream.st_dev, stream.st_ino) == (file.st_dev, file.st_ino)))
}

/// Terminals, and the devices that keep nothing. GPUs and disks are not among them.
pub fn is_harmless_device(file: &Path) -> bool {
    const MEMORY: u32 = 1;
    const TERMINAL: u32 = 5;
    let Ok(found) = stat(file) else { return false };
    FileType::from_raw_mode(found.st_mode) == FileType::CharacterDevice
        && matches!(
            (major(found.st_rdev), minor(found.st_rdev)),
            // null, zero, full, random and urandom; tty and ptmx; and pseudo-terminals.
            (MEMORY, 3 | 5 | 7 | 8 | 9) | (TERMINAL, 0 | 2) | (136..=143, _)
        )
}
