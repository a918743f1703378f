//! Why a process cannot be attached to. Each is one line, with the cause and the remedy.

use std::path::PathBuf;

const HOOK: &str = "run `vramscope hook install` in its environment before the job next starts";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("there is no process {0}; `vramscope top` lists those on each GPU")]
    Gone(u32),
    #[error("{0} is a thread, not a process: give its process, {1}")]
    Thread(u32, u32),
    #[error("process {0} is stopped: continue it with `kill -CONT {0}`, and try again")]
    Stopped(u32),
    #[error("process {0} is being traced by process {1}: detach that debugger, and try again")]
    Traced(u32, u32),
    #[error("process {0} belongs to another user (uid {1}): run vramscope as that user, or with sudo")]
    OtherUser(u32, u32),
    #[error("process {0} has made itself private, so its memory cannot be read: run vramscope with sudo")]
    Private(u32),
    #[error("process {0} is in another container: install vramscope there, and attach from inside it")]
    OtherContainer(u32),
    #[error("process {0} cannot read {1}: install vramscope where that process and its user can read it")]
    CannotRead(u32, PathBuf),
    #[error("process {0} ({1}) is not Python, and has no child that uses PyTorch: give the pid of the job")]
    NotPython(u32, String),
    #[error(
        "process {0} has not imported PyTorch, and nor has a child of it: give the pid of the job, or wait until it has"
    )]
    NoTorch(u32),
    #[error("the Python or C library of process {0} has been replaced on disk, or lacks `{1}`: {HOOK}")]
    MissingFunction(u32, &'static str),
    #[error("process {0} cannot be entered safely, since {1}: {HOOK}")]
    Unsuitable(u32, &'static str),
    #[error("the kernel forbids tracing process {0} (kernel.yama.ptrace_scope is {1}): {sudo}{HOOK}", sudo = if *.1 < 3 { "use sudo, or " } else { "" })]
    Yama(u32, u32),
    #[error(
        "the kernel forbids tracing process {0} ({1}): give the container the SYS_PTRACE capability, or {HOOK}"
    )]
    Forbidden(u32, String),
    #[error("process {0} did not answer in {seconds} s, and is left as it was: it is stuck in native code, so try again once it moves", seconds = crate::PATIENCE.as_secs())]
    Silent(u32),
}
