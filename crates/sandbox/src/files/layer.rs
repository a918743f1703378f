//! The copy-on-write layer: a folder that repeats the whole path of each file that the job has changed.
//!
//! A *seen* path is one that the job uses. An *actual* path is where the file is. This module reads outside the
//! layer, and every path that it changes comes from [`Layer::inside`].

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{
    Access, AtFlags, CWD, RenameFlags, SeekFrom, Timespec, Timestamps, access, renameat_with, seek, utimensat,
};
use rustix::io::Errno;

/// What a seen path stands for. A path with no entry follows its nearest ancestor that has one.
enum Entry {
    /// Whatever the layer has there, which may be nothing.
    Own,
    /// An unchanged file or folder outside. The layer has an empty placeholder of the same type, so that the
    /// kernel lists, renames and removes it by its usual rules.
    Outside(PathBuf),
    /// A folder of the layer, which also holds what is in a folder outside.
    Merged {
        origin: PathBuf,
        is_writable: bool,
        /// False while the layer has the folder only for the sake of a copy below it.
        is_changed: bool,
    },
}

/// A file, whatever its name. The time of birth is there because an inode's number is soon used again.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId(u64, u64, Option<SystemTime>);

impl FileId {
    pub fn of(found: &Metadata) -> FileId {
        FileId(found.dev(), found.ino(), found.created().ok())
    }
}

pub struct Layer {
    root: PathBuf,
    /// Where a copy is made, before it is moved into the layer.
    staging: PathBuf,
    /// Ordered by bytes, so that all that is below a folder is one range.
    entries: BTreeMap<OsString, Entry>,
    /// For each copy, the file or folder that it was made from.
    originals: HashMap<FileId, FileId>,
    /// For each copied file that has several hard links, a link to the copy that the job cannot move.
    linked_copies: HashMap<FileId, PathBuf>,
}

impl Layer {
    pub fn new(root: PathBuf, staging: PathBuf) -> io::Result<Layer> {
        fs::create_dir(&root)?;
        Ok(Layer {
            root,
            staging,
            entries: BTreeMap::new(),
            originals: HashMap::new(),
            linked_copies: HashMap::new(),
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn holds(&self, actual: &Path) -> bool {
        actual.starts_with(&self.root)
    }

    fn inside(&self, seen: &Path) -> PathBuf {
        rebased(seen, Path::new("/"), &self.root)
    }

    pub fn actual(&self, seen: &Path) -> PathBuf {
        let nearest = seen.ancestors().find_map(|above| Some((above, self.entries.get(above.as_os_str())?)));
        match nearest {
            None => seen.into(),
            Some((_, Entry::Own)) => self.inside(seen),
            Some((above, Entry::Merged { .. })) if above == seen => self.inside(seen),
            Some((above, Entry::Outside(origin) | Entry::Merged { origin, .. })) => {
                rebased(seen, above, origin)
            }
        }
    }

    /// The reverse of [`Layer::actual`], for the paths that the kernel gives of open files.
    pub fn seen(&self, actual: &Path) -> PathBuf {
        if self.holds(actual) {
            return rebased(actual, &self.root, Path::new("/"));
        }
        if self.actual(actual) == actual || self.origin(actual) == Some(actual) {
            return actual.into();
        }
        // The job has renamed it, or a folder above it, since opening it.
        let renamed = self.entries.iter().filter_map(|(seen, entry)| match entry {
            Entry::Outside(origin) | Entry::Merged { origin, .. } if actual.starts_with(origin) => {
                Some((Path::new(seen), origin))
            }
            _ => None,
        });
        let innermost = renamed.max_by_key(|(_, origin)| origin.as_os_str().len());
        innermost.map_or(actual.into(), |(seen, origin)| rebased(actual, origin, seen))
    }

    /// The folder outside that a folder of the layer is merged with.
    pub fn origin(&self, seen: &Path) -> Option<&Path> {
        match self.entries.get(seen.as_os_str())? {
            Entry::Merged { origin, .. } => Some(origin),
            _ => None,
        }
    }

    /// The folder outside, if its names and attributes are still those that the job should see. Unlike a copy, it
    /// has the right inode, owner and time of change.
    pub fn unchanged_origin(&self, seen: &Path) -> Option<PathBuf> {
        match self.entries.get(seen.as_os_str())? {
            Entry::Merged { origin, is_changed: false, .. } => Some(origin.clone()),
            _ => None,
        }
    }

    pub fn original_of(&self, copy: FileId) -> Option<FileId> {
        self.originals.get(&copy).copied()
    }

    /// Whether a file outside has been copied under another of its names.
    pub fn has_linked_copy(&self, original: FileId) -> bool {
        self.linked_copies.contains_key(&original)
    }

    /// Prepares for a new file at `seen`, where there is none. Gives the path to make it at.
    pub fn reserve(&mut self, seen: &Path) -> io::Result<PathBuf> {
        self.open_parent(seen)?;
        self.entries.insert(seen.into(), Entry::Own);
        Ok(self.inside(seen))
    }

    /// Prepares for a change to the file at `seen`. Gives the path of its copy.
    pub fn copy_up(&mut self, seen: &Path, keep_contents: bool) -> io::Result<PathBuf> {
        let copy = self.copy_with_parents(seen, keep_contents)?;
        if let Some(Entry::Merged { is_changed, .. }) = self.entries.get_mut(seen.as_os_str()) {
            *is_changed = true;
        }
        Ok(copy)
    }

    fn copy_with_parents(&mut self, seen: &Path, keep_contents: bool) -> io::Result<PathBuf> {
        let (actual, copy) = (self.actual(seen), self.inside(seen));
        if self.holds(&actual) {
            return Ok(copy);
        }
        let found = fs::symlink_metadata(&actual)?;
        if let Some(parent) = seen.parent() {
            self.copy_with_parents(parent, true)?;
        }
        let parent = seen.parent().unwrap_or(seen);
        let entry = if found.is_dir() {
            if !copy.is_dir() {
                self.keeping_times(parent, |_| fs::create_dir(&copy))?;
            }
            // The tracer must be able to add placeholders, so the permission to write is kept in the entry.
            fs::set_permissions(&copy, Permissions::from_mode(found.mode() | 0o700))?;
            set_times(&copy, &found)?;
            let is_writable = access(&actual, Access::WRITE_OK).is_ok();
            Entry::Merged { origin: actual, is_writable, is_changed: false }
        } else {
            let staged = self.keeping_times(parent, |layer| {
                layer.stage(&actual, &found, keep_contents)?;
                fs::rename(&layer.staging, &copy)
            });
            staged.inspect_err(|_| _ = fs::remove_file(&self.staging))?;
            Entry::Own
        };
        self.entries.insert(seen.into(), entry);
        self.originals.insert(FileId::of(&fs::symlink_metadata(&copy)?), FileId::of(&found));
        Ok(copy)
    }

    /// Adds copies or placeholders to a folder. To the job those names are not new, so the folder's times stay.
    fn keeping_times(
        &mut self,
        seen: &Path,
        add: impl FnOnce(&mut Layer) -> io::Result<()>,
    ) -> io::Result<()> {
        let folder = self.inside(seen);
        let before = fs::metadata(&folder)?;
        add(self).and(set_times(&folder, &before))
    }

    fn stage(&mut self, actual: &Path, found: &Metadata, keep_contents: bool) -> io::Result<()> {
        if let Some(copy) = self.linked_copies.get(&FileId::of(found)) {
            return fs::hard_link(copy, &self.staging);
        }
        if found.is_symlink() {
            symlink(fs::read_link(actual)?, &self.staging)?;
            return set_times(&self.staging, found);
        }
        if !found.is_file() {
            return Err(Errno::PERM.into());
        }
        let copy = File::create_new(&self.staging)?;
        if keep_contents {
            copy_sparse(&File::open(actual)?, &copy, found.len())?;
        }
        set_times(&self.staging, found)?;
        copy.set_permissions(found.permissions())?;
        if found.nlink() > 1 {
            let link = self.staging.with_extension(self.linked_copies.len().to_string());
            fs::hard_link(&self.staging, &link)?;
            self.linked_copies.insert(FileId::of(found), link);
        }
        Ok(())
    }

    /// From now on, the mode of the layer's folder decides whether the job can write in it.
    pub fn forget_permission(&mut self, seen: &Path) {
        if let Some(Entry::Merged { is_writable, .. }) = self.entries.get_mut(seen.as_os_str()) {
            *is_writable = true;
        }
    }

    /// Makes a merged folder ready to be listed.
    pub fn fill(&mut self, seen: &Path) -> io::Result<()> {
        let Some(origin) = self.origin(seen) else { return Ok(()) };
        let listing = fs::read_dir(origin)?;
        self.keeping_times(seen, |layer| {
            for entry in listing.flatten() {
                if let Ok(kind) = entry.file_type() {
                    layer.add_placeholder(&seen.join(entry.file_name()), entry.path(), kind)?;
                }
            }
            Ok(())
        })
    }

    pub fn remove(&mut self, seen: &Path, is_folder: bool) -> io::Result<()> {
        let inside = self.expose(seen)?;
        if is_folder {
            self.expose_contents(seen)?;
            fs::remove_dir(inside)?;
        } else {
            fs::remove_file(inside)?;
        }
        self.detach(seen);
        Ok(())
    }

    /// Copies nothing, however large the file or the folder is.
    pub fn rename(&mut self, from: &Path, to: &Path, flags: RenameFlags) -> io::Result<()> {
        let (source, target) = (self.expose(from)?, self.expose(to)?);
        self.expose_contents(to)?;
        renameat_with(CWD, source, CWD, target, flags)?;
        if from != to {
            let (moved, replaced) = (self.detach(from), self.detach(to));
            self.attach(moved, from, to);
            if flags.contains(RenameFlags::EXCHANGE) {
                self.attach(replaced, to, from);
            }
        }
        Ok(())
    }

    /// Brings the folder above `seen` into the layer, if the job may add and remove names there.
    fn open_parent(&mut self, seen: &Path) -> io::Result<()> {
        let parent = seen.parent().ok_or(Errno::BUSY)?;
        self.copy_up(parent, true)?;
        match self.entries.get(parent.as_os_str()) {
            Some(Entry::Merged { is_writable: false, .. }) => Err(Errno::ACCESS.into()),
            _ => Ok(()),
        }
    }

    /// Makes the layer have a file at `seen` just if the job sees one there.
    fn expose(&mut self, seen: &Path) -> io::Result<PathBuf> {
        self.open_parent(seen)?;
        let actual = self.actual(seen);
        if let (false, Ok(found)) = (self.holds(&actual), fs::symlink_metadata(&actual)) {
            let parent = seen.parent().unwrap_or(seen);
            self.keeping_times(parent, |layer| layer.add_placeholder(seen, actual, found.file_type()))?;
        }
        Ok(self.inside(seen))
    }

    /// Lets the kernel tell whether a folder is empty.
    fn expose_contents(&mut self, seen: &Path) -> io::Result<()> {
        if fs::symlink_metadata(self.inside(seen)).is_ok_and(|found| found.is_dir()) {
            self.copy_with_parents(seen, true)?;
            self.fill(seen)?;
        }
        Ok(())
    }

    fn add_placeholder(&mut self, seen: &Path, actual: PathBuf, kind: fs::FileType) -> io::Result<()> {
        if self.entries.contains_key(seen.as_os_str()) {
            return Ok(());
        }
        let placeholder = self.inside(seen);
        match kind {
            _ if kind.is_dir() => fs::create_dir(placeholder)?,
            _ if kind.is_symlink() => symlink(".", placeholder)?,
            _ => drop(File::create_new(placeholder)?),
        }
        self.entries.insert(seen.into(), Entry::Outside(actual));
        Ok(())
    }

    /// Takes out the entries of `seen` and of all below it, and hides what is outside at that path.
    fn detach(&mut self, seen: &Path) -> Vec<(OsString, Entry)> {
        // In ASCII, `0` comes right after `/`.
        let [first, end] = [b"/", b"0"]
            .map(|next| OsStr::from_bytes(&[seen.as_os_str().as_bytes(), next].concat()).to_owned());
        let below: Vec<_> = self.entries.range(first..end).map(|(path, _)| path.clone()).collect();
        let mut taken: Vec<_> = below.iter().filter_map(|path| self.entries.remove_entry(path)).collect();
        taken.extend(self.entries.insert(seen.into(), Entry::Own).map(|entry| (seen.into(), entry)));
        taken
    }

    fn attach(&mut self, entries: Vec<(OsString, Entry)>, from: &Path, to: &Path) {
        let moved = entries.into_iter().map(|(path, entry)| (rebased(path.as_ref(), from, to).into(), entry));
        self.entries.extend(moved);
    }
}

fn set_times(file: &Path, from: &Metadata) -> io::Result<()> {
    let times = Timestamps {
        last_access: Timespec { tv_sec: from.atime(), tv_nsec: from.atime_nsec() },
        last_modification: Timespec { tv_sec: from.mtime(), tv_nsec: from.mtime_nsec() },
    };
    Ok(utimensat(CWD, file, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Keeps the holes, since a database such as LMDB may be a terabyte long and nearly empty.
fn copy_sparse(from: &File, mut to: &File, length: u64) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match seek(from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return to.set_len(length),
            start => start?,
        };
        end = seek(from, SeekFrom::Hole(start))?;
        seek(from, SeekFrom::Start(start))?;
        seek(to, SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
}

/// `path`, with `to` in place of its ancestor `from`.
pub fn rebased(path: &Path, from: &Path, to: &Path) -> PathBuf {
    match path.strip_prefix(from) {
        Ok(rest) if !rest.as_os_str().is_empty() => to.join(rest),
        _ => to.into(),
    }
}
