//! Why a process cannot be attached to. Each is one line, with the cause and the remedy.

use std::path::PathBuf;

use vramscope_monitor::process;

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
    #[error("the kernel forbids tracing process {0} (kernel.yama.ptrace_scope is {1}): {2}{HOOK}")]
    Yama(u32, u32, &'static str),
    #[error(
        "the kernel forbids tracing process {0} ({1}): give the container the SYS_PTRACE capability, or {HOOK}"
    )]
    Forbidden(u32, String),
    #[error("process {0} did not answer in {seconds} s, and is left as it was: it is stuck in native code, so try again once it moves", seconds = crate::PATIENCE.as_secs())]
    Silent(u32),
}

impl Refusal {
    /// The kernel has refused to let us trace the process.
    pub(crate) fn forbidden(pid: u32, error: &std::io::Error) -> Refusal {
        const CAP_SYS_PTRACE: u32 = 19;
        let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        let own = process::status(std::process::id());
        let capabilities =
            own.as_ref().and_then(|own| u64::from_str_radix(own.field("CapEff").next()?, 16).ok());
        let has_capability = capabilities.is_some_and(|bits| bits >> CAP_SYS_PTRACE & 1 == 1);
        let is_root = own.is_some_and(|own| own.number("Uid", 1) == Some(0));
        let scope = scope.trim().parse().unwrap_or(0);
        match yama_remedy(scope, has_capability, is_root) {
            Some(remedy) => Refusal::Yama(pid, scope, remedy),
            None => Refusal::Forbidden(pid, error.kind().to_string()),
        }
    }
}

/// What gets past Yama, besides the hook. `None` if Yama would have allowed the tracing.
fn yama_remedy(scope: u32, has_capability: bool, is_root: bool) -> Option<&'static str> {
    match scope {
        3.. => Some(""),
        _ if scope == 0 || has_capability => None,
        _ if is_root => Some("give the container the SYS_PTRACE capability, or "),
        _ => Some("use sudo, or "),
    }
}

#[test]
fn yama_is_blamed_only_where_it_refuses_and_root_is_not_told_to_use_sudo() {
    assert_eq!(yama_remedy(1, false, false), Some("use sudo, or "));
    assert!(yama_remedy(1, false, true).unwrap().contains("SYS_PTRACE"));
    assert_eq!([yama_remedy(0, false, false), yama_remedy(2, true, true)], [None, None]);
    assert_eq!(yama_remedy(3, true, true), Some(""));
}
