//! The folder that holds all that a sandbox writes.

use std::env;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// The sandbox's own files and folders in it. Other names are free for the caller.
pub(crate) const LAYER: &str = "layer";
pub(crate) const PRIVATE: &str = "private";
const REFUSALS: &str = "refusals";

/// Waits until its input closes, which happens however the owner ends. The job may have left folders that cannot
/// be entered, and may still be dying.
const CLEANER: &str = r#"trap '' HUP INT QUIT TERM; read -r _
for _ in 1 2 3 4 5; do rm -rf -- "$1" && exit; chmod -R u+rwX -- "$1/$2"; rm -rf -- "$1" && exit; sleep 1; done"#;

/// Is removed when it is dropped, or when this process ends, even by SIGKILL.
pub struct Scratch {
    path: PathBuf,
    cleaner: Child,
}

impl Scratch {
    /// Makes the folder in `$TMPDIR`, or on a disk if that is in RAM, since checkpoints are large.
    pub fn new(prefix: &str) -> io::Result<Scratch> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(prefix).permissions(Permissions::from_mode(0o700));
        let mut folder = builder.tempdir()?;
        if is_in_memory(folder.path()) {
            let others =
                [Some("/var/tmp".into()), Some("/tmp".into()), env::home_dir(), env::current_dir().ok()];
            let mut on_disk = others.into_iter().flatten().filter(|parent| !is_in_memory(parent));
            folder = on_disk.find_map(|parent| builder.tempdir_in(parent).ok()).unwrap_or(folder);
        }
        let path = folder.path().canonicalize()?;
        let cleaner = Command::new("/bin/sh")
            .args(["-c", CLEANER, "cleaner"])
            .args([&path, Path::new(LAYER)])
            .env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // A signal to the owner's whole group must miss the cleaner.
            .process_group(0)
            .spawn()?;
        folder.disable_cleanup(true);
        Ok(Scratch { path, cleaner })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // This closes the cleaner's input first.
        let _ = self.cleaner.wait();
    }
}

fn is_in_memory(folder: &Path) -> bool {
    const RAMFS_MAGIC: i64 = 0x8584_58f6;
    rustix::fs::statfs(folder).is_ok_and(|found| [libc::TMPFS_MAGIC, RAMFS_MAGIC].contains(&found.f_type))
}

/// What the sandbox in `scratch` has refused to reach, each once and the latest first.
pub fn refusals(scratch: &Path) -> Vec<String> {
    let mut distinct: Vec<String> = Vec::new();
    for line in fs::read_to_string(scratch.join(REFUSALS)).unwrap_or_default().lines().rev() {
        if !distinct.iter().any(|known| known == line) {
            distinct.push(line.into());
        }
    }
    distinct
}

/// The writing side of [`refusals`].
pub(crate) struct RefusalLog(File);

impl RefusalLog {
    pub fn open(scratch: &Path) -> io::Result<RefusalLog> {
        File::options().create(true).append(true).open(scratch.join(REFUSALS)).map(RefusalLog)
    }

    pub fn add(&self, refused: &str) {
        let _ = (&self.0).write_all(format!("{}\n", refused.escape_debug()).as_bytes());
    }
}
