//! Answers the calls that name a file.
//!
//! A call that only reads is pointed at wherever the file is. A call that changes something passes through
//! [`Files::destination`], and unless the policy allows the change, it runs on a path that the layer gave.

mod early_copy;
mod execute;
mod inherited;
pub mod layer;
mod locks;
mod open;
mod resolve;

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{FileType, RenameFlags};
use rustix::io::Errno;

use self::layer::{FileId, Layer};
pub use self::resolve::Place;
use self::resolve::process_of;
use crate::calls::{FileCall, LastLink, PathArgument, at, plain};
use crate::scratch::{LAYER, PRIVATE};
use crate::tracee::{Call, Reply};
use crate::{Policy, Writes, processes};

pub struct Files<'a> {
    policy: &'a Policy,
    layer: Layer,
    private: PathBuf,
    /// Folders outside, which the job cannot change. Remembering them spares most of the cost of a path.
    known_folders: HashSet<OsString>,
    /// Files outside, and what the job reads in their place.
    substitutes: HashMap<PathBuf, PathBuf>,
    /// Files and folders outside on which the job has called `flock`.
    locked_originals: HashMap<FileId, PathBuf>,
    /// The bytes of databases that may still be copied before the job changes them.
    database_budget: u64,
}

/// Where a change is made.
#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    Layer,
    InPlace,
}

impl<'a> Files<'a> {
    pub fn new(policy: &'a Policy, scratch: &Path) -> io::Result<Files<'a>> {
        let private = scratch.join(PRIVATE);
        let layer = Layer::new(scratch.join(LAYER), private.join("copy"))?;
        Ok(Files {
            policy,
            layer,
            private,
            known_folders: HashSet::new(),
            substitutes: HashMap::new(),
            locked_originals: HashMap::new(),
            database_budget: early_copy::DATABASE_BUDGET_BYTES,
        })
    }

    /// Makes the job read `text` when it opens `file`.
    pub fn substitute(&mut self, file: &Path, text: &str) -> io::Result<()> {
        let substitute = self.private.join(format!("substitute-{}", self.substitutes.len()));
        fs::write(&substitute, text)?;
        self.substitutes.insert(crate::policy::canonical(file), substitute);
        Ok(())
    }

    pub fn check(&mut self, kind: FileCall, call: &mut Call) -> io::Result<Reply> {
        match kind {
            FileCall::Look(path) => self.look(call, path),
            FileCall::Watch(path) => self.read(call, path, |_, _, _| Ok(None)),
            FileCall::Lock => self.lock(call),
            FileCall::Execute(path, argv) => {
                self.read(call, path, |files, call, place| files.find_interpreter(call, place, path, argv))
            }
            FileCall::StatFileSystem(path) => {
                // Older C libraries check that /dev/shm is a tmpfs.
                self.read(call, path, |files, _, place| {
                    Ok(files.layer.origin(&place.seen).map(PathBuf::from))
                })
            }
            FileCall::ChangeFolder(path) => self.read(call, path, |files, _, place| {
                let is_in_place = files.layer.origin(&place.seen) == Some(&place.seen);
                Ok(is_in_place.then(|| place.seen.clone()))
            }),
            FileCall::GetFolder => self.get_folder(call),
            FileCall::ReadLink(path) => self.read_link(call, path),
            FileCall::Open(path) => self.open(call, path),
            FileCall::Creat => {
                let flags = libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC;
                (call.number, call.arguments[1], call.arguments[2]) =
                    (libc::SYS_open, flags as u64, call.arguments[1]);
                self.open(call, plain(0, LastLink::Followed))
            }
            FileCall::Change(path) => self.change(call, path),
            FileCall::ChangeOpened(by_path) => {
                if self.change_opened(call, 0)? {
                    call.number = by_path;
                }
                Ok(Reply::Run)
            }
            FileCall::Make(path) => {
                let place = self.place(call, path)?;
                call.set_path(path.path, &self.make(&place)?)?;
                Ok(Reply::Run)
            }
            FileCall::Link(from, to) => self.link(call, from, to),
            FileCall::Rename(from, to, flags) => self.rename(call, from, to, flags),
            FileCall::Unlink => self.remove(call, plain(0, LastLink::Kept), false),
            FileCall::RemoveFolder => self.remove(call, plain(0, LastLink::Kept), true),
            FileCall::UnlinkAt => {
                let is_folder = call.int(2) & libc::AT_REMOVEDIR != 0;
                self.remove(call, at(1, LastLink::Kept), is_folder)
            }
        }
    }

    /// Fails if the job may not change `place` at all.
    pub fn destination(&self, place: &Place) -> io::Result<Destination> {
        // These hold the kernel's settings, so a copy would mean nothing.
        let is_setting = place.seen.starts_with("/proc") || place.seen.starts_with("/sys");
        match self.policy.writes_to(&place.seen) {
            Writes::Allow => Ok(Destination::InPlace),
            _ if concerns_only_job(&place.seen) => Ok(Destination::InPlace),
            Writes::Discard if !is_setting => Ok(Destination::Layer),
            _ => Err(Errno::ACCESS.into()),
        }
    }

    /// The path at which to make a new file.
    pub fn make(&mut self, place: &Place) -> io::Result<PathBuf> {
        if place.kind.is_some() {
            return Err(Errno::EXIST.into());
        }
        match self.destination(place)? {
            Destination::Layer => self.layer.reserve(&place.seen),
            Destination::InPlace => Ok(place.seen.clone()),
        }
    }

    /// The path at which to change a file that exists.
    fn changeable(&mut self, place: &Place, keep_contents: bool) -> io::Result<PathBuf> {
        place.kind.ok_or(Errno::NOENT)?;
        match self.destination(place)? {
            Destination::Layer => self.layer.copy_up(&place.seen, keep_contents),
            Destination::InPlace => Ok(place.seen.clone()),
        }
    }

    fn place(&mut self, call: &Call, argument: PathArgument) -> io::Result<Place> {
        let mut path = call.thread.read_path(call.arguments[argument.path])?;
        let follow = match argument.last_link {
            LastLink::Followed => true,
            LastLink::Kept => false,
            LastLink::FollowedUnless(flags, flag) => call.int(flags) & flag == 0,
            LastLink::FollowedIf(flags, flag) => call.int(flags) & flag != 0,
        };
        let folder = argument.folder.map_or(libc::AT_FDCWD, |position| call.int(position));
        let place = self.resolve(call.thread, folder, &path, follow)?;
        if path.as_os_str().as_bytes().ends_with(b"/") && place.kind.is_some_and(|kind| !kind.is_dir()) {
            // A slash at the end asks for a folder, and follows a link to one.
            path.push(".");
            return self.resolve(call.thread, folder, &path, follow);
        }
        Ok(place)
    }

    /// Runs a call that changes nothing. `instead` may give another path than the actual one.
    fn read(
        &mut self,
        call: &mut Call,
        path: PathArgument,
        instead: impl FnOnce(&mut Self, &mut Call, &Place) -> io::Result<Option<PathBuf>>,
    ) -> io::Result<Reply> {
        if names_descriptor(call, path)? {
            return Ok(Reply::Run);
        }
        let place = self.place(call, path)?;
        place.kind.ok_or(Errno::NOENT)?;
        let place = self.copy_early(place);
        if let Some(actual) = instead(self, call, &place)?.or(place.is_redirected.then_some(place.actual)) {
            call.set_path(path.path, &actual)?;
        }
        Ok(Reply::Run)
    }

    fn look(&mut self, call: &mut Call, path: PathArgument) -> io::Result<Reply> {
        self.read(call, path, |files, _, place| Ok(files.layer.unchanged_origin(&place.seen)))
    }

    fn get_folder(&self, call: &Call) -> io::Result<Reply> {
        let actual = fs::read_link(call.thread.descriptor_link(libc::AT_FDCWD))?;
        let seen = self.layer.seen(&actual);
        if seen == actual {
            return Ok(Reply::Run);
        }
        fs::metadata(self.layer.actual(&seen))?;
        let text = [seen.as_os_str().as_bytes(), b"\0"].concat();
        if text.len() as u64 > call.arguments[1] {
            return Err(Errno::RANGE.into());
        }
        call.thread.write(call.arguments[0], &text)?;
        Ok(Reply::Return(text.len() as u64))
    }

    /// The links in /proc hold actual paths, which the job should not see.
    fn read_link(&mut self, call: &mut Call, path: PathArgument) -> io::Result<Reply> {
        let mut hidden = None;
        let reply = self.read(call, path, |files, _, place| {
            let target = process_of(&place.actual).and_then(|_| fs::read_link(&place.actual).ok());
            hidden = target.filter(|target| files.layer.holds(target));
            Ok(None)
        })?;
        let Some(seen) = hidden.map(|actual| self.layer.seen(&actual)) else { return Ok(reply) };
        let text = seen.as_os_str().as_bytes();
        let length = text.len().min(call.int(path.path + 2).max(0) as usize);
        call.thread.write(call.arguments[path.path + 1], &text[..length])?;
        Ok(Reply::Return(length as u64))
    }

    fn change(&mut self, call: &mut Call, path: PathArgument) -> io::Result<Reply> {
        if names_descriptor(call, path)? {
            self.change_opened(call, path.path)?;
        } else {
            let place = self.place(call, path)?;
            call.set_path(path.path, &self.changeable(&place, true)?)?;
            self.layer.forget_permission(&place.seen);
        }
        Ok(Reply::Run)
    }

    /// For a change to the attributes of the descriptor in the first argument, which works even if it was opened
    /// only for reading. If the file must be copied, puts the copy's path at `position`, and returns true.
    fn change_opened(&mut self, call: &mut Call, position: usize) -> io::Result<bool> {
        let link = call.thread.descriptor_link(call.int(0));
        if self.layer.holds(&fs::read_link(&link).map_err(|_| Errno::BADF)?) {
            return Ok(false);
        }
        let place = self.resolve(call.thread, libc::AT_FDCWD, &link, true)?;
        if self.destination(&place)? == Destination::InPlace {
            return Ok(false);
        }
        call.set_path(position, &self.changeable(&place, true)?)?;
        Ok(true)
    }

    fn link(&mut self, call: &mut Call, from: PathArgument, to: PathArgument) -> io::Result<Reply> {
        let source = self.place(call, from)?;
        source.kind.ok_or(Errno::NOENT)?;
        let target = self.place(call, to)?;
        // A file that has no name yet is given one through its link in /proc.
        if process_of(&source.seen).is_none() && self.destination(&source)? != self.destination(&target)? {
            return Err(Errno::XDEV.into());
        }
        call.set_path(to.path, &self.make(&target)?)?;
        call.set_path(from.path, &self.changeable(&source, true)?)?;
        Ok(Reply::Run)
    }

    fn rename(
        &mut self,
        call: &mut Call,
        from: PathArgument,
        to: PathArgument,
        flags: Option<usize>,
    ) -> io::Result<Reply> {
        let (source, target) = (self.place(call, from)?, self.place(call, to)?);
        source.kind.ok_or(Errno::NOENT)?;
        match (self.destination(&source)?, self.destination(&target)?) {
            (Destination::Layer, Destination::Layer) => {
                let flags = flags.map_or(0, |position| call.int(position) as u32);
                self.layer.rename(&source.seen, &target.seen, RenameFlags::from_bits_retain(flags))?;
                Ok(Reply::Return(0))
            }
            (Destination::InPlace, Destination::InPlace) => {
                call.set_path(from.path, &source.seen)?;
                call.set_path(to.path, &target.seen)?;
                Ok(Reply::Run)
            }
            _ => Err(Errno::XDEV.into()),
        }
    }

    fn remove(&mut self, call: &mut Call, path: PathArgument, is_folder: bool) -> io::Result<Reply> {
        let place = self.place(call, path)?;
        match (place.kind.ok_or(Errno::NOENT)? == FileType::Directory, is_folder) {
            (true, false) => return Err(Errno::ISDIR.into()),
            (false, true) => return Err(Errno::NOTDIR.into()),
            _ => {}
        }
        match self.destination(&place)? {
            Destination::Layer => self.layer.remove(&place.seen, is_folder).map(|()| Reply::Return(0)),
            Destination::InPlace => call.set_path(path.path, &place.seen).map(|()| Reply::Run),
        }
    }
}

/// Whether the path is empty or null, so that the call is about its folder argument itself.
fn names_descriptor(call: &Call, argument: PathArgument) -> io::Result<bool> {
    let address = call.arguments[argument.path];
    Ok(argument.folder.is_some() && (address == 0 || call.thread.read(address, 1)? == [0]))
}

/// Whether the path is in the folder that /proc has for one of the job's processes. `net` there is the machine's.
fn concerns_only_job(path: &Path) -> bool {
    process_of(path).is_some_and(processes::is_in_job) && !path.iter().any(|name| name == "net")
}
