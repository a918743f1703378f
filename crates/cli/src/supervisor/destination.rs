//! Where a recording goes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use vramscope_recording::{Job, Part, Writer};

pub struct Destination {
    pub folder: PathBuf,
    part: PathBuf,
    made_folder: bool,
}

/// Why nothing is kept. The job runs all the same, and gets its verdict.
pub struct Unwritable(pub String);

/// Fails where going on would spoil an existing recording.
pub fn check(folder: &Path, job: &Job) -> anyhow::Result<()> {
    anyhow::ensure!(!folder.is_file(), "{} is a file: give --output a folder", folder.display());
    vramscope_ledger::nodes::admit(job, &Part::find(folder).unwrap_or_default()).map_err(|conflict| {
        anyhow::anyhow!(
            "{} already holds a recording{conflict}: remove it, or give --output another folder",
            folder.display()
        )
    })
}

/// With no `output`, the recording gets a new folder in the current one.
pub fn create(
    output: Option<&Path>,
    job: &Job,
    cap: u64,
) -> (Option<Destination>, Result<Writer, Unwritable>) {
    let attempt = || -> io::Result<(Destination, Writer)> {
        let made_folder = !output.is_some_and(Path::exists);
        let folder =
            output.map_or_else(new_folder, |folder| fs::create_dir_all(folder).map(|()| folder.into()))?;
        let part = folder.join(part_name(job));
        let writer = Writer::create(&part, cap)?;
        Ok((Destination { folder, part, made_folder }, writer))
    };
    match attempt() {
        Ok((destination, writer)) => (Some(destination), Ok(writer)),
        Err(error) => {
            let place = output.unwrap_or(Path::new(".")).display();
            (None, Err(Unwritable(format!("no recording is kept: cannot write in {place}: {error}"))))
        }
    }
}

/// Containers can share both a host name and a PID, so a node also has its number or its start.
pub fn part_name(job: &Job) -> String {
    let own = format!("{}-{}", job.host.replace('/', "_"), std::process::id());
    match (&job.shared_id, job.node) {
        (Some(_), Some(node)) => format!("node{node}-{own}"),
        (Some(_), None) => format!("{own}-{}", job.started_unix_micros),
        (None, _) => own,
    }
}

fn new_folder() -> io::Result<PathBuf> {
    let attempts = (1..).map(|number| PathBuf::from(format!("vramscope-{number}")));
    let mut results = attempts.map(|folder| fs::create_dir(&folder).map(|()| folder));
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
