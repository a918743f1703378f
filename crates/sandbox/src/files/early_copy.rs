//! Copies the few files that the job must not read outside, though it has not changed them by that name.
//!
//! The copy is made at `stat` as well as at `open`, since programs such as `cp` check that both find one inode.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{Access, FileType, access};

use super::layer::FileId;
use super::{Destination, Files, Place};

/// How much is copied, in all, of databases that the job may never change. A dataset can be a database too.
pub const DATABASE_BUDGET_BYTES: u64 = 256 << 20;
const SQLITE_HEADER: &[u8; 16] = b"SQLite format 3\0";
const SMALLEST_SQLITE_PAGE: u64 = 512;

impl Files<'_> {
    /// Points `place` at a copy if the file has been changed through another hard link, or is an SQLite database.
    /// A read-only connection to the original would never see what another connection commits to the copy.
    pub(super) fn copy_early(&mut self, place: Place) -> Place {
        if place.kind != Some(FileType::RegularFile) || self.layer.holds(&place.actual) {
            return place;
        }
        let Ok(found) = fs::symlink_metadata(&place.actual) else { return place };
        let is_linked = self.layer.has_linked_copy(FileId::of(&found));
        let may_be_database = found.len() <= self.database_budget && has_whole_pages(&found);
        if !(is_linked || may_be_database) || self.destination(&place).ok() != Some(Destination::Layer) {
            return place;
        }
        if !is_linked {
            if !is_writable_database(&place.actual) {
                return place;
            }
            self.database_budget -= found.len();
        }
        match self.layer.copy_up(&place.seen, true) {
            Ok(actual) => Place { actual, is_redirected: true, ..place },
            // A full scratch folder must not keep the job from reading.
            Err(_) => place,
        }
    }
}

fn has_whole_pages(found: &Metadata) -> bool {
    found.len() > 0 && found.len().is_multiple_of(SMALLEST_SQLITE_PAGE)
}

fn is_writable_database(file: &Path) -> bool {
    let mut header = [0; SQLITE_HEADER.len()];
    access(file, Access::WRITE_OK).is_ok()
        && File::open(file).and_then(|file| file.read_exact_at(&mut header, 0)).is_ok()
        && header == *SQLITE_HEADER
}
