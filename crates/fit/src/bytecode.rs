//! Keeps the bytecode that a job compiled for its installed packages.
//!
//! uv installs packages without it, and compiling PyTorch's takes longer than most trials do. Python checks each
//! such file against its source, so one for a package that the job itself changed is never used.

use std::path::Path;
use std::{fs, io};

use tempfile::NamedTempFile;

/// In the shared folder. Below it python/vramscope_fit/bytecode.py repeats each file's whole path.
pub const FOLDER: &str = "bytecode";

/// Copies the files below `copies` to the same places below `root`, as Python would have if it could.
pub fn keep(copies: &Path, root: &Path) {
    for entry in fs::read_dir(copies).into_iter().flatten().flatten() {
        let (copy, place) = (entry.path(), root.join(entry.file_name()));
        if copy.is_dir() {
            keep(&copy, &place);
        } else if root.ends_with("__pycache__") && copy.extension().is_some_and(|end| end == "pyc") {
            let _ = write(&copy, root, &place);
        }
    }
}

/// A real job may be importing the same module, so the file appears whole.
fn write(copy: &Path, cache: &Path, place: &Path) -> io::Result<()> {
    if !cache.exists() {
        fs::create_dir(cache)?;
    }
    let file = NamedTempFile::new_in(cache)?;
    fs::copy(copy, &file)?;
    Ok(file.into_temp_path().persist(place)?)
}
