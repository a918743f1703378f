//! The Python that loads the agent, and PEP 768's way of having a process run it.

use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::image::{Image, is_python};
use crate::{Agent, Target};

const LOAD: &str = include_str!("load.py");

/// Defines `load()`. The path is in hexadecimal, so that none of its bytes can mean anything to Python.
pub fn loader(agent: &Path) -> String {
    let path: String = agent.as_os_str().as_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
    LOAD.replace("AGENT_IN_HEX", &path)
}

/// Says whether the process has been asked. It acts when its main thread next runs Python.
///
/// The process's own executable does the asking, since only the same version of Python knows how.
pub fn send(target: &Target, image: &Image, agent: &Agent) -> bool {
    // `PyConfig_Get` is as new as `sys.remote_exec`. A libpython that has been replaced on disk shows no functions.
    let may_be_new = image.function("PyConfig_Get").is_some() || image.function("Py_IsInitialized").is_none();
    // Root must not run a program that another user chose.
    let applies = may_be_new && target.is_own_users() && target.shares("mnt");
    let ask = || {
        let folder = (agent.private_folder)()?;
        let python = target.executable().filter(|path| is_python(path))?;
        let text = loader(agent.library) + "load()\n";
        // It is never removed, since the process would complain if it came too late to find it.
        let (path, mut file) = (folder.join(name_for(&text)), tempfile::NamedTempFile::new_in(&folder).ok()?);
        file.write_all(text.as_bytes()).ok()?;
        file.persist(&path).ok()?;
        let mut command = Command::new(python);
        command.args(["-I", "-S", "-c", "import sys; sys.remote_exec(int(sys.argv[1]), sys.argv[2])"]);
        command.arg(target.pid.to_string()).arg(path).stdin(Stdio::null());
        Some(command.output().ok()?.status.success())
    };
    applies && ask() == Some(true)
}

fn name_for(text: &str) -> String {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    format!("attach-{:x}.py", BuildHasherDefault::<DefaultHasher>::default().hash_one(text))
}
