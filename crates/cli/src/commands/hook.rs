//! `vramscope hook`: lets `attach` into an environment's jobs where the kernel forbids tracing.

use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Context;
use vramscope_attach::hook;
use vramscope_supervisor::Installation;

use crate::say;

#[derive(clap::Args)]
pub struct Args {
    action: Action,

    /// The Python whose environment gets or loses the hook
    #[arg(long, value_name = "PYTHON", default_value = "python3")]
    python: OsString,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Add one file to the environment's site-packages
    Install,
    /// Delete that file
    Remove,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let folder = site_packages(&args.python)?;
    let path = folder.join(hook::FILE_NAME);
    let name = path.display();
    match args.action {
        Action::Install => {
            let text = hook::text(&Installation::find()?.agent);
            write_whole(&folder, &path, &text).with_context(|| format!("cannot write {name}"))?;
            say(format_args!("wrote {name}; jobs that start from now on can be attached to without ptrace"));
        }
        Action::Remove => match std::fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                say(format_args!("there is no hook in {}", folder.display()))
            }
            removed => {
                removed.with_context(|| format!("cannot remove {name}"))?;
                say(format_args!("removed {name}"));
            }
        },
    }
    Ok(ExitCode::SUCCESS)
}

/// A Python that starts meanwhile must not find half of it.
fn write_whole(folder: &Path, path: &Path, text: &str) -> std::io::Result<()> {
    let mut file =
        tempfile::Builder::new().permissions(std::fs::Permissions::from_mode(0o644)).tempfile_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.persist(path).map(drop).map_err(|failed| failed.error)
}

fn site_packages(python: &OsStr) -> anyhow::Result<PathBuf> {
    const QUESTION: &str =
        "import os, sys, sysconfig; sys.stdout.buffer.write(os.fsencode(sysconfig.get_path('purelib')))";
    let answer = Command::new(python)
        .args(["-I", "-c", QUESTION])
        .output()
        .ok()
        .filter(|answer| answer.status.success());
    let folder = answer
        .map(|answer| PathBuf::from(OsStr::from_bytes(&answer.stdout)))
        .filter(|folder| folder.is_dir());
    folder.with_context(|| {
        format!(
            "{} is not a Python with a site-packages folder: give --python the job's own",
            python.display()
        )
    })
}
