//! The dormant hook, for users whom the kernel does not let trace their own processes.
//!
//! It is a line in a `.pth` file, which gives SIGURG a handler that loads the agent. So it has no thread and no
//! descriptor, and the kernel lets only the same user, or root, wake it. A process ignores SIGURG by default,
//! so one that calls exec or exits at that moment comes to no harm.

use std::path::Path;

use crate::{Target, script};

pub const FILE_NAME: &str = "vramscope_hook.pth";
const HANDLER: &str = include_str!("hook.py");
/// The hook also catches this real-time signal, which is never sent. That shows in /proc, and tells its
/// handler of SIGURG from one of the job's own.
const MARK: i32 = 57;

/// The text of the `.pth` file.
pub fn text(agent: &Path) -> String {
    // A JSON string of ASCII is a Python string too.
    let quoted = |source: String| serde_json::Value::from(source);
    let (handler, loader) = (HANDLER.replace("MARK", &MARK.to_string()), script::loader(agent) + "load()\n");
    // Compiling is most of the cost. So the loader is compiled only when it is wanted, and the handler only
    // once, though a virtual environment reads this file twice.
    let is_free = format!("_signal.getsignal(_signal.SIGURG) == _signal.getsignal({MARK}) == 0");
    format!(
        "# Lets `vramscope attach` in without ptrace. `vramscope hook remove` deletes it.\n\
         import _signal; {is_free} and exec({}, {{'LOADER': {}}})\n",
        quoted(handler),
        quoted(loader)
    )
}

/// Says whether the process has the hook, and has been told.
pub(crate) fn wake(target: &Target) -> bool {
    let caught =
        target.status().ok().and_then(|status| u64::from_str_radix(status.field("SigCgt").next()?, 16).ok());
    let catches = |signal: i32| caught.is_some_and(|caught| caught >> (signal - 1) & 1 == 1);
    // Some programs catch every signal.
    let has_hook = catches(libc::SIGURG) && catches(MARK) && !catches(MARK - 1) && !catches(MARK + 1);
    // SAFETY: it takes only numbers. Python runs handlers on its main thread, so that is the one to interrupt.
    has_hook && unsafe { libc::syscall(libc::SYS_tgkill, target.pid, target.pid, libc::SIGURG) } == 0
}
