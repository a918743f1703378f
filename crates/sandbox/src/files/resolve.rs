//! Follows a path as the kernel would, but through the layer.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use libc::{c_int, pid_t};
use rustix::fs::{FileType, lstat, stat};
use rustix::io::Errno;

use super::Files;
use crate::Writes;
use crate::tracee::Tracee;

/// The kernel's limit.
const MOST_LINKS: usize = 40;

/// Where a path leads.
pub struct Place {
    /// Absolute, with no `..` and no symbolic link above the last name.
    pub seen: PathBuf,
    pub actual: PathBuf,
    /// `None` if there is no such file.
    pub kind: Option<FileType>,
    /// Whether the kernel would arrive elsewhere with the job's own path.
    pub is_redirected: bool,
    /// Whether the last name was an open file's link in /proc, as it is for /dev/stdout.
    pub is_reopened: bool,
}

impl Files<'_> {
    /// `folder` is the descriptor that a relative path starts from.
    pub fn resolve(&mut self, thread: Tracee, folder: c_int, path: &Path, follow: bool) -> io::Result<Place> {
        if path.as_os_str().is_empty() {
            return Err(Errno::NOENT.into());
        }
        let (mut seen, mut is_redirected, mut is_reopened) = (PathBuf::from("/"), false, false);
        if path.is_relative() {
            let start = fs::read_link(thread.descriptor_link(folder)).map_err(|_| Errno::BADF)?;
            if start.is_relative() {
                return Err(Errno::NOTDIR.into());
            }
            seen = self.layer.seen(&start);
            is_redirected = seen != start;
        }
        let (mut names, mut links): (Vec<_>, _) = (names_backwards(path).collect(), 0);
        while let Some(name) = names.pop() {
            if name == ".." {
                is_redirected |= self.layer.actual(&seen) != seen;
                seen.pop();
                continue;
            } else if name == "." {
                continue;
            }
            seen.push(name);
            let is_last = names.is_empty();
            if seen == self.layer.root() {
                // The kernel shows the job some actual paths, such as a script's own. A walk of the scratch
                // folder must not go round in a circle, though.
                if is_last {
                    return Err(Errno::ACCESS.into());
                }
                (seen, is_redirected) = ("/".into(), true);
                continue;
            }
            let actual = self.layer.actual(&seen);
            let mut kind = self.kind_of(&actual)?;
            if kind == Some(FileType::Symlink) && (follow || !is_last) {
                links += 1;
                if links > MOST_LINKS {
                    return Err(Errno::LOOP.into());
                }
                if let Some(target) = self.target_of(thread, &actual)? {
                    is_reopened = is_last && process_of(&actual).is_some();
                    is_redirected |= actual != seen;
                    seen.pop();
                    if process_of(&actual).is_some() {
                        seen = self.layer.seen(&target);
                        is_redirected |= seen != target;
                        names.extend(names_backwards(&seen));
                    } else {
                        names.extend(names_backwards(&target));
                    }
                    if target.is_absolute() {
                        seen = "/".into();
                    }
                    continue;
                }
                kind = Some(FileType::from_raw_mode(stat(&actual)?.st_mode));
            }
            match kind {
                _ if is_last => {
                    is_redirected |= actual != seen;
                    return Ok(Place { seen, actual, kind, is_redirected, is_reopened });
                }
                Some(FileType::Directory) => {}
                Some(_) => return Err(Errno::NOTDIR.into()),
                None => return Err(Errno::NOENT.into()),
            }
        }
        let actual = self.layer.actual(&seen);
        is_redirected |= actual != seen;
        Ok(Place { kind: self.kind_of(&actual)?, seen, actual, is_redirected, is_reopened })
    }

    fn kind_of(&mut self, actual: &Path) -> io::Result<Option<FileType>> {
        if self.known_folders.contains(actual.as_os_str()) {
            return Ok(Some(FileType::Directory));
        }
        let kind = match lstat(actual) {
            Err(Errno::NOENT) => return Ok(None),
            found => FileType::from_raw_mode(found?.st_mode),
        };
        let can_change = || {
            self.layer.holds(actual)
                || actual.starts_with("/proc")
                || self.policy.writes_to(actual) == Writes::Allow
        };
        if kind == FileType::Directory && !can_change() {
            self.known_folders.insert(actual.into());
        }
        Ok(Some(kind))
    }

    /// What a symbolic link holds for `thread`. `None` for the link of an open file that has no name, such as a pipe.
    fn target_of(&self, thread: Tracee, link: &Path) -> io::Result<Option<PathBuf>> {
        if link == Path::new("/proc/self") || link == Path::new("/proc/thread-self") {
            return Ok(Some(thread.0.to_string().into()));
        }
        let target = fs::read_link(link)?;
        if process_of(link).is_none() {
            return Ok(Some(target));
        }
        let is_deleted = target.as_os_str().as_bytes().ends_with(b" (deleted)")
            && (self.layer.holds(&target) || fs::metadata(link)?.nlink() == 0);
        Ok((target.is_absolute() && !is_deleted).then_some(target))
    }
}

/// The process in whose folder of /proc the path lies.
pub fn process_of(path: &Path) -> Option<pid_t> {
    path.strip_prefix("/proc").ok()?.iter().next()?.to_str()?.parse().ok()
}

/// Unlike `Path::components` this keeps `.`, which makes the name before it a folder.
fn names_backwards(path: &Path) -> impl Iterator<Item = OsString> {
    let names = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/');
    names.filter(|name| !name.is_empty()).map(|name| OsStr::from_bytes(name).into())
}
