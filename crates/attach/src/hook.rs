//! The dormant hook, for users whom the kernel does not let trace their own processes.
//!
//! It is a line in a `.pth` file. When a process imports PyTorch, the hook starts a thread that sleeps in
//! `sigwait`, and loads the agent when it is woken. The kernel lets only the same user, or root, wake it.
//!
//! A signal handler would need no thread. But running a handler ends `sleep`, `poll` and `pause` in the thread
//! that it interrupts, and Python reports each handled signal to `set_wakeup_fd`. A signal that is sent to the
//! hook's own thread, which blocks it, runs no handler and reaches no thread of the job's.

use std::path::Path;

use vramscope_monitor::process;

use crate::{Target, script};

pub const FILE_NAME: &str = "vramscope_hook.pth";
const FINDER: &str = include_str!("finder.py");
const LISTENER: &str = include_str!("listener.py");
const THREAD_NAME: &str = "vramscope-hook";
/// Linux never raises this signal, so the thread cannot take one that the job expects.
const SIGNAL: i32 = libc::SIGSTKFLT;

/// The text of the `.pth` file.
pub fn text(agent: &Path) -> String {
    // A JSON string of ASCII is a Python string too.
    let quoted = |source: &str| serde_json::Value::from(source);
    let loader = script::loader(agent) + "load()\n";
    let [finder, listener, name, loader] = [FINDER, LISTENER, THREAD_NAME, &loader].map(quoted);
    // Compiling is most of the cost. So each part is compiled only when it is wanted, and the finder only once,
    // though a virtual environment reads this file twice.
    format!(
        "# Lets `vramscope attach` in without ptrace. `vramscope hook remove` deletes it.\n\
         import sys; 'VramscopeHook' in repr(sys.meta_path) or \
         exec({finder}, {{'LISTENER': {listener}, 'SIGNAL': {SIGNAL}, 'THREAD_NAME': {name}, 'LOADER': {loader}}})\n"
    )
}

/// Says whether the process has the hook, and has been told.
pub(crate) fn wake(target: &Target) -> bool {
    let is_hook =
        |&thread: &u32| process::status(thread).is_some_and(|status| status.field("Name").eq([THREAD_NAME]));
    // SAFETY: it takes only numbers.
    let signal = |thread: u32| unsafe { libc::syscall(libc::SYS_tgkill, target.pid, thread, SIGNAL) } == 0;
    process::threads(target.pid).into_iter().find(is_hook).is_some_and(signal)
}
