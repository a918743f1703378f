//! Keeps the bytecode that a job compiled for its installed packages, in a cache of vramscope's own.
//!
//! uv installs packages without it, and compiling PyTorch's takes longer than most trials do. Only simulated jobs
//! read the cache. Python checks each file against its source, so a stale one is never used.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use tempfile::NamedTempFile;

/// In the shared folder. Below it python/vramscope_fit/bytecode.py repeats each file's whole path.
pub const FOLDER: &str = "bytecode";
/// Tells the job where the cache is.
pub const CACHE_VARIABLE: &str = "VRAMSCOPE_FIT_BYTECODE";

pub fn cache() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(chosen.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("vramscope/bytecode"))
}

/// Copies the files below `compiled` to the same places in the cache.
pub fn keep(compiled: &Path) {
    if let Some(cache) = cache() {
        copy_folder(compiled, &cache);
    }
}

fn copy_folder(from: &Path, to: &Path) {
    for entry in fs::read_dir(from).into_iter().flatten().flatten() {
        let (file, place) = (entry.path(), to.join(entry.file_name()));
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            copy_folder(&file, &place);
        } else if file.extension().is_some_and(|end| end == "pyc") {
            let _ = copy_file(&file, to, &place);
        }
    }
}

/// Another trial may be importing the same module, so the file appears whole.
fn copy_file(file: &Path, folder: &Path, place: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let copy = NamedTempFile::new_in(folder)?;
    fs::copy(file, &copy)?;
    Ok(copy.into_temp_path().persist(place)?)
}
