//! What /proc says of a process, all of which is checked before it is touched.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use vramscope_monitor::process::{self, Status, status};

use crate::Refusal;

#[derive(Clone, Debug)]
pub struct Target {
    pub pid: u32,
    /// Its effective user.
    pub user: u32,
    group: u32,
    name: String,
    started: u64,
}

/// `None` if its map is closed to us.
pub fn has_torch(pid: u32) -> Option<bool> {
    process::has_mapped(pid, "libtorch_python.so")
}

impl Target {
    pub fn find(pid: u32) -> Result<Target, Refusal> {
        let (stat, status) =
            process::stat(pid).filter(|stat| !stat.zombie).zip(status(pid)).ok_or(Refusal::Gone(pid))?;
        if let Some(process) = status.number("Tgid", 0).filter(|&process| process != pid) {
            return Err(Refusal::Thread(pid, process));
        }
        let (user, group) = status.number("Uid", 1).zip(status.number("Gid", 1)).ok_or(Refusal::Gone(pid))?;
        let target = Target { pid, user, group, name: stat.name, started: stat.start_time };
        if !target.is_own_users() && own_user() != 0 {
            return Err(Refusal::OtherUser(pid, user));
        }
        has_torch(pid).ok_or(Refusal::Private(pid))?;
        // The agent finds `attach` by a pid, at an address that belongs to a network namespace.
        if !target.shares("pid") || !target.shares("net") {
            return Err(Refusal::OtherContainer(pid));
        }
        target.check_state().map(|()| target)
    }

    pub fn is_alive(&self) -> bool {
        process::stat(self.pid).is_some_and(|stat| !stat.zombie && stat.start_time == self.started)
    }

    /// Why there is nothing to watch, if neither it nor any descendant has PyTorch.
    pub fn lacks_torch(&self) -> Refusal {
        let is_python = self.executable().is_some_and(|path| crate::image::is_python(&path))
            || process::has_mapped(self.pid, "libpython") == Some(true);
        if is_python { Refusal::NoTorch(self.pid) } else { Refusal::NotPython(self.pid, self.name.clone()) }
    }

    pub(crate) fn status(&self) -> Result<Status, Refusal> {
        status(self.pid).filter(|_| self.is_alive()).ok_or(Refusal::Gone(self.pid))
    }

    pub(crate) fn check_state(&self) -> Result<(), Refusal> {
        let status = self.status()?;
        match status.number("TracerPid", 0) {
            Some(tracer @ 1..) => Err(Refusal::Traced(self.pid, tracer)),
            _ if matches!(status.field("State").next(), Some("T" | "t")) => Err(Refusal::Stopped(self.pid)),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_own_users(&self) -> bool {
        self.user == own_user()
    }

    pub(crate) fn executable(&self) -> Option<PathBuf> {
        fs::read_link(self.file("exe")).ok()
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    /// A kernel that has no namespaces of this kind has no link for it.
    pub(crate) fn shares(&self, namespace: &str) -> bool {
        let link = |process: PathBuf| fs::read_link(process.join("ns").join(namespace)).ok();
        link(self.file("")) == link("/proc/self".into())
    }

    /// Where we find the file that has this path for it.
    pub(crate) fn our_path(&self, its_path: &Path) -> PathBuf {
        match self.shares("mnt") {
            true => its_path.into(),
            false => self.file("root").join(its_path.strip_prefix("/").unwrap_or(its_path)),
        }
    }

    /// It must see the same file under this path, and be allowed to open it.
    pub(crate) fn check_can_read(&self, path: &Path) -> Result<(), Refusal> {
        let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        let allows = |path: &Path, bit: u32| {
            fs::metadata(path).is_ok_and(|file| {
                let shift = if file.uid() == self.user { 6 } else { 3 * u32::from(file.gid() == self.group) };
                file.mode() >> shift & bit != 0
            })
        };
        let may_open = || allows(path, 4) && path.ancestors().skip(1).all(|folder| allows(folder, 1));
        let can_read =
            identity(&self.our_path(path)) == identity(path) && (self.is_own_users() || may_open());
        can_read.then_some(()).ok_or_else(|| Refusal::CannotRead(self.pid, path.into()))
    }
}

fn own_user() -> u32 {
    // SAFETY: no preconditions.
    unsafe { libc::geteuid() }
}
