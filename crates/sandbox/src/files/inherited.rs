//! Replaces the descriptors that the job would inherit, where they lead out of the sandbox.

use std::fs::{self, File};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use rustix::fs::{FileType, Mode, OFlags, SeekFrom, fcntl_getfl, open, seek, tell};
use rustix::io::{FdFlags, dup2, fcntl_getfd};

use super::open::is_harmless_device;
use super::{Destination, Files, Place};
use crate::Network;
use crate::tracee::Tracee;

impl Files<'_> {
    /// Standard output and error are left as they are.
    pub fn replace_inherited(&mut self) -> io::Result<()> {
        let this_process = Tracee(std::process::id() as i32);
        let entries = fs::read_dir("/proc/self/fd")?.flatten();
        let numbers: Vec<RawFd> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        for number in numbers.into_iter().filter(|number| !matches!(number, 1 | 2)) {
            let link = this_process.descriptor_link(number);
            // The listing's own descriptor has been closed.
            if !link.is_symlink() {
                continue;
            }
            // SAFETY: the descriptor is open, and is not closed here.
            let mut descriptor = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
            if fcntl_getfd(&*descriptor)?.contains(FdFlags::CLOEXEC) {
                continue;
            }
            let kind = FileType::from_raw_mode(rustix::fs::fstat(&*descriptor)?.st_mode);
            let is_writable = fcntl_getfl(&*descriptor)?.intersects(OFlags::WRONLY | OFlags::RDWR);
            let replacement = match kind {
                FileType::RegularFile if is_writable => {
                    let place = self.resolve(this_process, libc::AT_FDCWD, &link, true)?;
                    self.reopen_copy(&descriptor, &place)?
                }
                FileType::Socket if number != 0 && self.policy.network == Network::Deny => Some(null()?),
                FileType::CharacterDevice | FileType::BlockDevice if !is_harmless_device(&link) => {
                    Some(null()?)
                }
                _ => None,
            };
            if let Some(replacement) = replacement {
                dup2(replacement, &mut descriptor)?;
            }
        }
        Ok(())
    }

    fn reopen_copy(&mut self, original: &OwnedFd, place: &Place) -> io::Result<Option<OwnedFd>> {
        // A file that has no name is left, since no other program can find it.
        if place.seen.starts_with("/proc") {
            return Ok(None);
        }
        let reopened = match self.destination(place) {
            Ok(Destination::InPlace) => return Ok(None),
            Ok(Destination::Layer) => {
                let flags = fcntl_getfl(original)? & (OFlags::ACCMODE | OFlags::APPEND);
                open(self.layer.copy_up(&place.seen, true)?, flags, Mode::empty())?
            }
            Err(_) => File::open(&place.actual)?.into(),
        };
        seek(&reopened, SeekFrom::Start(tell(original)?))?;
        Ok(Some(reopened))
    }
}

fn null() -> io::Result<OwnedFd> {
    Ok(File::options().read(true).write(true).open("/dev/null")?.into())
}
