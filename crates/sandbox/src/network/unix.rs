//! Unix sockets that have a file.
//!
//! Their paths are limited to 107 bytes, which a path in the layer often exceeds. So the layer gets only a marker
//! of the socket's type, and the socket is bound to a short address that the marker's inode stands for.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, lstat, mknodat};
use rustix::io::Errno;

use super::address::{LONGEST_PATH, encode_unix};
use crate::files::{Destination, Files, Place};

pub struct UnixSockets {
    folder: PathBuf,
    /// The short address of each marker, by its device and inode.
    by_marker: HashMap<(u64, u64), Vec<u8>>,
    /// For each short address, the address that the job asked for.
    asked: HashMap<Vec<u8>, Vec<u8>>,
    /// The job's sockets in places where it may really write.
    in_place: HashSet<PathBuf>,
}

/// What a path leads to.
pub enum Peer {
    /// A socket of the job's, at this short address.
    Moved(Vec<u8>),
    InPlace,
    Foreign,
}

impl UnixSockets {
    pub fn new(folder: PathBuf) -> UnixSockets {
        UnixSockets { folder, by_marker: HashMap::new(), asked: HashMap::new(), in_place: HashSet::new() }
    }

    /// The address to bind to in place of `path`, if any.
    pub fn bind(&mut self, files: &mut Files, place: &Place, path: &Path) -> io::Result<Option<Vec<u8>>> {
        if place.kind.is_some() {
            return Err(Errno::ADDRINUSE.into());
        }
        if files.destination(place)? == Destination::InPlace {
            self.in_place.insert(place.seen.clone());
            return Ok(None);
        }
        let marker = files.make(place)?;
        mknodat(CWD, &marker, FileType::Socket, Mode::from_raw_mode(0o777), 0)?;
        let (marker, short) = (lstat(&marker)?, self.next_address());
        self.by_marker.insert((marker.st_dev, marker.st_ino), short.clone());
        self.asked.insert(short.clone(), encode_unix(&[path.as_os_str().as_bytes(), b"\0"].concat()));
        Ok(Some(short))
    }

    /// A file in the scratch folder is closed to other users, so it is better than an abstract name, if it fits.
    fn next_address(&self) -> Vec<u8> {
        let file = self.folder.join(self.asked.len().to_string());
        match file.as_os_str().as_bytes() {
            path if path.len() < LONGEST_PATH => encode_unix(&[path, b"\0"].concat()),
            _ => encode_unix(format!("\0vramscope-{}-{}", std::process::id(), self.asked.len()).as_bytes()),
        }
    }

    pub fn peer(&self, place: &Place) -> io::Result<Peer> {
        if place.kind.ok_or(Errno::NOENT)? != FileType::Socket {
            return Err(Errno::CONNREFUSED.into());
        }
        let found = lstat(&place.actual)?;
        Ok(match self.by_marker.get(&(found.st_dev, found.st_ino)) {
            Some(short) => Peer::Moved(short.clone()),
            // `recvfrom` tells the job a sender's short address.
            None if self.in_place.contains(&place.seen) || place.seen.starts_with(&self.folder) => {
                Peer::InPlace
            }
            None => Peer::Foreign,
        })
    }

    pub fn asked_for(&self, short: &[u8]) -> Option<&[u8]> {
        self.asked.get(short).map(Vec::as_slice)
    }

    pub fn has_moved_any(&self) -> bool {
        !self.asked.is_empty()
    }
}
