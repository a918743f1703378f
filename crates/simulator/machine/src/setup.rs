//! Lays a machine out in a folder, and points a command at it.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use crate::{MACHINE_VARIABLE, Machine, Settings};

/// Each library's name in the build, and the name under which the job sees it, by which vramscope tells
/// libraries apart. The first two are found by name, and the rest are preloaded.
const LIBRARIES: [(&str, &str); 6] = [
    ("driver", "libcuda.so.1"),
    ("nvml", "libnvidia-ml.so.1"),
    ("runtime", "libcudart-sim.so"),
    ("cublas", "libcublas-sim.so"),
    ("cudnn", "libcudnn-sim.so"),
    ("nccl", "libnccl-sim.so"),
];
pub const MACHINE_FILE: &str = "machine";
/// Names a folder that is put first on the `PYTHONPATH` of every process.
pub const PYTHON_VARIABLE: &str = "VRAMSCOPE_SIM_PYTHON";

/// `built` is cargo's output folder, or the installed Python package.
pub fn install(folder: &Path, built: &Path, settings: Settings) -> io::Result<()> {
    let files: Vec<_> = fs::read_dir(built)?.flatten().map(|entry| entry.file_name()).collect();
    for (part, name) in LIBRARIES {
        let stem = format!("_sim_{part}.");
        let is_it =
            |file: &str| file.trim_start_matches("libvramscope").starts_with(&stem) && file.ends_with(".so");
        let missing = || io::Error::other(format!("its {part} library is not in {}", built.display()));
        let file = files.iter().find(|file| file.to_str().is_some_and(is_it)).ok_or_else(missing)?;
        let (built, seen) = (built.join(file), folder.join(name));
        // Through a symbolic link, /proc/PID/maps would show the name that it was built under.
        fs::hard_link(&built, &seen).or_else(|_| fs::copy(&built, &seen).map(drop))?;
    }
    Machine::create(&folder.join(MACHINE_FILE), settings)
}

pub fn connect(command: &mut Command, folder: &Path) {
    let inherited = |name| env::var_os(name).unwrap_or_default();
    let preloaded = LIBRARIES[2..].iter().map(|(_, name)| folder.join(name).into());
    command
        .env(MACHINE_VARIABLE, folder.join(MACHINE_FILE))
        .env("LD_LIBRARY_PATH", join([folder.into(), inherited("LD_LIBRARY_PATH")]))
        .env("LD_PRELOAD", join([inherited("LD_PRELOAD")].into_iter().chain(preloaded)));
}

fn join(entries: impl IntoIterator<Item = OsString>) -> OsString {
    let entries: Vec<_> = entries.into_iter().filter(|entry| !entry.is_empty()).collect();
    entries.join(OsStr::new(":"))
}
