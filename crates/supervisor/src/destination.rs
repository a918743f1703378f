//! Where a recording goes.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use vramscope_ledger::nodes::{self, Conflict};
use vramscope_recording::{Job, Part, Readers, Writer};

/// What the user asked for.
pub struct Storage<'a> {
    /// Without one, the recording gets a new folder in the current one.
    pub folder: Option<&'a Path>,
    pub cap: u64,
    pub readers: Readers,
}

pub struct Destination {
    pub folder: PathBuf,
    pub part: PathBuf,
    made_folder: bool,
}

/// Why nothing is kept. The job runs all the same, and gets its verdict.
pub struct Unwritable(pub String);

/// Fails only for a plain command that would reuse a finished recording's folder, which is a slip of the
/// user's. Where a launcher may be behind it, it gives what to tell the user instead.
pub fn check(folder: &Path, job: &Job, has_launcher: bool) -> anyhow::Result<Option<String>> {
    let name = folder.display();
    anyhow::ensure!(!folder.is_file(), "{name} is a file: give --output a folder");
    let conflict = nodes::conflict(job, &Part::find(folder).unwrap_or_default());
    anyhow::ensure!(
        has_launcher || conflict != Some(Conflict::Ended),
        "{name} already holds a recording: remove it, or give --output another folder"
    );
    let this = if job.restart > 0 { format!("restart {}", job.restart) } else { "this run".into() };
    Ok(conflict.map(|conflict| {
        format!("{name} already holds {conflict}, so {this} is recorded in a part of its own")
    }))
}

pub fn create(storage: &Storage, job: &Job) -> (Option<Destination>, Result<Writer, Unwritable>) {
    let make = |folder: &Path| DirBuilder::new().mode(storage.readers.folder_mode()).create(folder);
    let attempt = || -> io::Result<(Destination, Writer)> {
        let (folder, made_folder) = match storage.folder {
            None => (first_free(|number| format!("vramscope-{number}").into(), make)?.0, true),
            Some(folder) => {
                folder.parent().map_or(Ok(()), fs::create_dir_all)?;
                // Another node may be making it at this moment.
                let made = make(folder)
                    .map(|()| true)
                    .or_else(|error| folder.is_dir().then_some(false).ok_or(error));
                (folder.into(), made?)
            }
        };
        // Containers can share both a host name and a PID, and a restarted one has the same again.
        let node = job.node.map_or(String::new(), |node| format!("node{node}-"));
        let name = format!("{node}{}-{}", job.host.replace('/', "_"), std::process::id());
        let path = |number| folder.join(if number == 1 { name.clone() } else { format!("{name}-{number}") });
        let (part, writer) = first_free(path, |part| Writer::create(part, storage.cap, storage.readers))?;
        Ok((Destination { folder, part, made_folder }, writer))
    };
    match attempt() {
        Ok((destination, writer)) => (Some(destination), Ok(writer)),
        Err(error) => {
            let place = storage.folder.unwrap_or(Path::new(".")).display();
            (None, Err(Unwritable(format!("no recording is kept: cannot write in {place}: {error}"))))
        }
    }
}

fn first_free<T>(
    path: impl Fn(u32) -> PathBuf,
    create: impl Fn(&Path) -> io::Result<T>,
) -> io::Result<(PathBuf, T)> {
    let mut results = (1..).map(path).map(|path| create(&path).map(|made| (path, made)));
    let is_taken =
        |result: &io::Result<_>| matches!(result, Err(error) if error.kind() == io::ErrorKind::AlreadyExists);
    results.find(|result| !is_taken(result)).unwrap_or(Err(io::ErrorKind::AlreadyExists.into()))
}

impl Destination {
    /// For a job that never started, so that the corrected command can use the same folder.
    pub fn discard(self) {
        let _ = fs::remove_dir_all(self.part);
        if self.made_folder {
            let _ = fs::remove_dir(self.folder);
        }
    }
}
