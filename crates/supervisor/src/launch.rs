//! Starts the job with the agent preloaded.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode};
use std::{env, fs, io};

use anyhow::Context;
use vramscope_wire::SUPERVISOR_VARIABLE;

use crate::say;
use crate::signals::Relay;

/// Lets a nested `vramscope run` take the outer one's agent out of `LD_PRELOAD`.
const AGENT_VARIABLE: &str = "VRAMSCOPE_AGENT";

pub struct Installation {
    /// The other libraries lie beside it.
    pub agent: PathBuf,
}

impl Installation {
    /// The libraries lie beside the executable in a cargo build, and in the Python package once installed.
    pub fn find() -> anyhow::Result<Installation> {
        let executable = env::current_exe().context("cannot find vramscope's own executable")?;
        let scripts = executable.parent().unwrap_or(Path::new("/"));
        let prefix = scripts.parent().unwrap_or(scripts);
        let pythons = ["lib", "lib64"].iter().flat_map(|lib| children(&prefix.join(lib), "python"));
        let sites =
            pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)));
        // Several Pythons can share a prefix, each with its own release.
        let this_release = concat!("vramscope-", env!("CARGO_PKG_VERSION"), ".dist-info");
        let packages = sites.chain([prefix.into()]).filter(|site| site.join(this_release).exists());
        let in_folder = |folder: &Path, start: &str| {
            children(folder, start).find(|path| path.extension().is_some_and(|found| found == "so"))
        };
        let agent = in_folder(scripts, "libvramscope_agent.")
            .or_else(|| packages.into_iter().find_map(|site| in_folder(&site.join("vramscope"), "_agent.")));
        let agent = agent.with_context(|| {
            format!("the agent library is not installed with {}: reinstall vramscope", executable.display())
        })?;
        Ok(Installation { agent })
    }

    /// The agent's path, for `LD_PRELOAD`.
    pub fn preloadable(self) -> anyhow::Result<Installation> {
        Ok(Installation { agent: preloadable(self.agent)? })
    }
}

/// The folder that holds vramscope's libraries.
pub fn library_folder() -> anyhow::Result<PathBuf> {
    Ok(Installation::find()?.agent.with_file_name(""))
}

fn children(folder: &Path, start: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().as_bytes().starts_with(start.as_bytes()));
    matching.map(|entry| entry.path()).collect::<Vec<_>>().into_iter()
}

/// `LD_PRELOAD` has no quoting, so a path with a space or a colon goes through a link.
fn preloadable(agent: PathBuf) -> anyhow::Result<PathBuf> {
    use std::hash::{DefaultHasher, Hash, Hasher};
    if !agent.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Ok(agent);
    }
    let mut hasher = DefaultHasher::new();
    agent.hash(&mut hasher);
    let link = private_folder().map(|folder| folder.join(format!("agent-{:x}.so", hasher.finish())));
    let link = link.filter(|link| {
        let _ = std::os::unix::fs::symlink(&agent, link);
        fs::read_link(link).is_ok_and(|target| target == agent)
    });
    link.context(
        "cannot link to the agent from /tmp: install vramscope in a folder whose path has no space or colon",
    )
}

/// For files that a job's processes may want after vramscope has ended.
pub fn private_folder() -> Option<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = PathBuf::from(format!("/tmp/vramscope-{user}"));
    let _ = fs::DirBuilder::new().mode(0o700).create(&folder);
    let is_private =
        fs::symlink_metadata(&folder).is_ok_and(|found| found.uid() == user && found.mode() & 0o077 == 0);
    is_private.then_some(folder)
}

pub fn start(
    command: &[OsString],
    variables: &[(&str, OsString)],
    installation: &Installation,
    run: &str,
    signals: &Relay,
) -> io::Result<Child> {
    let mut job = Command::new(&command[0]);
    job.args(&command[1..])
        .envs(variables.iter().cloned())
        .env("LD_PRELOAD", preload(installation.agent.as_os_str()))
        .env(AGENT_VARIABLE, &installation.agent)
        .env(SUPERVISOR_VARIABLE, run);
    signals.restore_in(&mut job);
    job.spawn()
}

fn preload(agent: &OsStr) -> OsString {
    let (existing, outer) = (env::var_os("LD_PRELOAD").unwrap_or_default(), env::var_os(AGENT_VARIABLE));
    let entries = existing.as_bytes().split(|byte| b" :".contains(byte)).map(OsStr::from_bytes);
    let mut entries: Vec<&OsStr> =
        entries.filter(|entry| !entry.is_empty() && Some(*entry) != outer.as_deref()).collect();
    // AddressSanitizer stops a program in which it does not come first.
    let after_sanitizer = entries.first().is_some_and(|first| first.to_string_lossy().contains("asan"));
    entries.insert(usize::from(after_sanitizer), agent);
    entries.join(OsStr::new(":"))
}

/// Says what a shell would, and gives the status that it would.
pub fn explain_failure(program: &OsStr, error: &io::Error) -> ExitCode {
    let name = program.to_string_lossy();
    let hint =
        if name.ends_with(".py") { format!(" (did you mean `python {name}`?)") } else { String::new() };
    if error.kind() == io::ErrorKind::NotFound {
        say(format_args!("{name}: command not found{hint}"));
        ExitCode::from(127)
    } else {
        say(format_args!("{name}: cannot run it: {error}{hint}"));
        ExitCode::from(126)
    }
}

/// The file that a command name stands for.
pub fn resolve(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}
