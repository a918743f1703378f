//! Gives the job a copy-on-write view of the whole file system, in a mount namespace of its own.
//!
//! An overlay does not reach into the mounts below its folder. So the tree is rebuilt down to the folders that
//! have none, and each of those gets an overlay.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{chroot, symlink};
use std::path::{Path, PathBuf};
use std::{env, io, mem};

use anyhow::Context;
use libc::{MS_BIND, MS_PRIVATE, MS_RDONLY, MS_REC, MS_REMOUNT};

use crate::Scratch;

/// These hold no files of the user's, and do not work through an overlay.
const SPECIAL: [&str; 3] = ["/dev", "/proc", "/sys"];
/// A file beside a mount point has no overlay. It is copied up to this size, and is read-only above it.
const LARGEST_COPY: u64 = 1 << 20;
/// The first lets folders be renamed, and is for the real root. A user namespace needs the second.
const OPTIONS: [&str; 2] = ["redirect_dir=on", "userxattr"];

struct View {
    root: PathBuf,
    layers: PathBuf,
    layers_made: usize,
    mount_points: Vec<PathBuf>,
    options: &'static str,
    /// Folders that the job is likely to write in.
    busy: Vec<PathBuf>,
}

pub fn enter(kept: &[PathBuf], scratch: &Scratch) -> anyhow::Result<()> {
    let here = env::current_dir()?;
    unshare(libc::CLONE_NEWNS).or_else(|_| become_owner())?;
    // Without this, the mounts below would show outside, and removing the scratch folder would follow them.
    mount("none", "/", "", MS_REC | MS_PRIVATE, "").context("cannot make mounts private")?;
    let mut view = View {
        root: scratch.path().join("root"),
        layers: scratch.path().join("layers"),
        layers_made: 0,
        mount_points: mount_points(&fs::read("/proc/self/mountinfo")?),
        options: OPTIONS[0],
        busy: [Some(here.clone()), env::home_dir(), Some(env::temp_dir())].into_iter().flatten().collect(),
    };
    view.prepare(&scratch.shared()).context("cannot mount an overlay")?;
    view.mirror(Path::new("/"))?;
    if Path::new("/dev/shm").is_dir() {
        view.mirror(&Path::new("/dev/shm").canonicalize()?)?;
    }
    for folder in kept {
        mount(folder, view.inside(folder), "", MS_BIND | MS_REC, "")?;
    }
    // Not even a program that loads the real driver by its path may reach a GPU.
    for device in
        fs::read_dir("/dev")?.flatten().filter(|entry| entry.file_name().as_bytes().starts_with(b"nvidia"))
    {
        let _ = mount("/dev/null", view.inside(&device.path()), "", MS_BIND, "");
    }
    anyhow::ensure!(view.inside(&here).is_dir(), "cannot see {} through it", here.display());
    chroot(&view.root)?;
    Ok(env::set_current_dir(here)?)
}

/// Enters a user namespace as the same user.
fn become_owner() -> anyhow::Result<()> {
    // SAFETY: these calls have no arguments, and cannot fail.
    let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
    unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS).context("cannot make a user namespace")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    Ok(())
}

impl View {
    fn inside(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Finds, on `sample`, a way in which overlays work.
    fn prepare(&mut self, sample: &Path) -> io::Result<()> {
        let trial = self.layers.with_file_name("trial");
        [&self.root, &self.layers, &trial].into_iter().try_for_each(fs::create_dir)?;
        mount(&self.root, &self.root, "", MS_BIND, "")?;
        let attempt = |view: &mut View| {
            let mut with = |options| {
                view.options = options;
                view.overlay(sample, &trial)
            };
            with(OPTIONS[0]).or_else(|_| with(OPTIONS[1]))
        };
        attempt(self).or_else(|_| {
            // NFS cannot hold a layer, nor can the overlay that is a container's root.
            mount("tmpfs", &self.layers, "tmpfs", 0, "")?;
            attempt(self)
        })
    }

    fn mirror(&mut self, folder: &Path) -> io::Result<()> {
        let target = self.inside(folder);
        if SPECIAL.iter().any(|special| folder == Path::new(special)) {
            return mount(folder, target, "", MS_BIND | MS_REC, "");
        }
        if !self.mount_points.iter().any(|point| point != folder && point.starts_with(folder)) {
            return self.overlay(folder, &target).or_else(|_| bind_read_only(folder, &target));
        }
        // What cannot be read is left out, which harms nothing.
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let (path, Ok(found)) = (entry.path(), entry.metadata()) else { continue };
            let target = self.inside(&path);
            if found.is_symlink() {
                symlink(fs::read_link(&path)?, target)?;
            } else if found.is_dir() {
                fs::create_dir(target)?;
                self.mirror(&path)?;
            } else if found.is_file() && found.len() <= LARGEST_COPY {
                let _ = fs::copy(&path, target);
            } else if found.is_file() {
                File::create(&target)?;
                bind_read_only(&path, &target)?;
            }
        }
        Ok(())
    }

    fn overlay(&mut self, folder: &Path, target: &Path) -> io::Result<()> {
        self.layers_made += 1;
        let [upper, work] =
            ["upper", "work"].map(|name| self.layers.join(format!("{name}{}", self.layers_made)));
        [&upper, &work].into_iter().try_for_each(fs::create_dir)?;
        // In a user namespace, another user's folder cannot be copied up, and so nothing below it could be.
        for busy in self.busy.iter().filter(|busy| busy.is_dir()).filter_map(|busy| busy.canonicalize().ok())
        {
            busy.strip_prefix(folder).map_or(Ok(()), |below| fs::create_dir_all(upper.join(below)))?;
        }
        // Descriptors spare the paths from the quoting of mount options.
        let opened = [File::open(folder)?, File::open(upper)?, File::open(work)?];
        let [lower, upper, work] =
            opened.each_ref().map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()));
        let options = format!("lowerdir={lower},upperdir={upper},workdir={work},volatile,{}", self.options);
        mount("overlay", target, "overlay", 0, &options)
    }
}

/// What cannot be bound stays empty. What is bound must become read-only, or the whole view fails.
fn bind_read_only(path: &Path, target: &Path) -> io::Result<()> {
    if mount(path, target, "", MS_BIND, "").is_err() {
        return Ok(());
    }
    // SAFETY: the path is terminated, and the structure is plain numbers.
    let flags = unsafe {
        let mut found: libc::statvfs = mem::zeroed();
        libc::statvfs(terminated(target)?.as_ptr(), &mut found);
        found.f_flag
    };
    // A user namespace may not drop these.
    let locked = flags & (libc::ST_NOSUID | libc::ST_NODEV | libc::ST_NOEXEC);
    mount("none", target, "", MS_REMOUNT | MS_BIND | MS_RDONLY | locked, "")
}

/// The fifth field of each line, in which spaces and the like are written in octal.
fn mount_points(table: &[u8]) -> Vec<PathBuf> {
    let unescape = |field: &[u8]| {
        let mut pieces = field.split(|&byte| byte == b'\\');
        let mut path = pieces.next().unwrap_or_default().to_vec();
        for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
            path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
            path.extend(rest);
        }
        PathBuf::from(OsString::from_vec(path))
    };
    table
        .split(|&byte| byte == b'\n')
        .filter_map(|line| line.split(|&byte| byte == b' ').nth(4))
        .map(unescape)
        .collect()
}

fn terminated(text: impl AsRef<Path>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_os_str().as_bytes())?)
}

fn checked(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn unshare(flags: i32) -> io::Result<()> {
    // SAFETY: these namespaces hold nothing that Rust relies on.
    checked(unsafe { libc::unshare(flags) })
}

fn mount(
    source: impl AsRef<Path>,
    target: impl AsRef<Path>,
    kind: &str,
    flags: u64,
    options: &str,
) -> io::Result<()> {
    let [source, target, kind, options] =
        [terminated(source)?, terminated(target)?, terminated(kind)?, terminated(options)?];
    // SAFETY: all four strings are terminated, and outlive the call.
    checked(unsafe {
        libc::mount(source.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, options.as_ptr().cast())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mount_points_may_have_spaces() {
        let table =
            b"22 1 8:1 / / rw - ext4 /dev/vda rw\n30 22 0:5 / /my\\040data/a\\134b rw - tmpfs none rw\n";
        assert_eq!(mount_points(table), [Path::new("/"), Path::new("/my data/a\\b")]);
    }
}
