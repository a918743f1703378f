//! Keeps signals, and changes of priority and limits, among the job's own processes.

use std::{fs, io, process};

use libc::{c_int, pid_t};
use rustix::io::Errno;

use crate::calls::ProcessCall;
use crate::tracee::{Call, Reply, Tracee};

pub fn check(kind: ProcessCall, call: &mut Call) -> io::Result<Reply> {
    let target = match kind {
        // Signal 0 only asks whether the process exists.
        ProcessCall::Kill if call.int(1) == 0 => return Ok(Reply::Run),
        ProcessCall::Kill if call.int(0) <= 0 => return signal_group(call),
        ProcessCall::Kill | ProcessCall::ById => call.int(0),
        ProcessCall::Limit => {
            // The kernel would write a core dump outside the layer, so a new limit for those is ignored.
            if call.int(1) == libc::RLIMIT_CORE as c_int {
                call.arguments[2] = 0;
            }
            call.int(0)
        }
        ProcessCall::ByKindAndId(process) if call.int(0) as u64 == process => call.int(1),
        ProcessCall::ByKindAndId(_) => return Err(Errno::PERM.into()),
        ProcessCall::ByDescriptor => {
            let about = fs::read(format!("/proc/{}/fdinfo/{}", call.thread.0, call.int(0)));
            let about = String::from_utf8_lossy(&about.map_err(|_| Errno::BADF)?).into_owned();
            field(&about, "Pid:").and_then(|pid| pid.parse().ok()).ok_or(Errno::BADF)?
        }
    };
    if target == 0 {
        return Ok(Reply::Run);
    }
    let status = status(target).ok_or(Errno::SRCH)?;
    // A process that has ended is no longer traced, but its parent may still signal it.
    let has_ended = field(&status, "State:").is_some_and(|state| state.starts_with('Z'))
        && field(&status, "Threads:") == Some("1");
    if has_ended || is_traced(&status) { Ok(Reply::Run) } else { Err(Errno::PERM.into()) }
}

/// The job shares its process group with the shell's pipeline, so the tracer signals the members one by one.
fn signal_group(call: &Call) -> io::Result<Reply> {
    // SAFETY: this only asks. The group of a kernel thread is 0, on which rustix would panic.
    let group_of = |pid| unsafe { libc::getpgid(pid) };
    let caller = status(call.thread.0).and_then(|status| field(&status, "Tgid:")?.parse().ok());
    let is_addressed = |pid| match call.int(0) {
        -1 => Some(pid) != caller,
        0 => group_of(pid) == group_of(call.thread.0),
        group => group_of(pid) == group.wrapping_neg(),
    };
    let everyone =
        fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let members: Vec<pid_t> = everyone.filter(|&pid| is_addressed(pid) && is_in_job(pid)).collect();
    members.iter().for_each(|&pid| send(pid, call.int(1)));
    if members.is_empty() { Err(Errno::SRCH.into()) } else { Ok(Reply::Return(0)) }
}

pub fn is_in_job(pid: pid_t) -> bool {
    status(pid).is_some_and(|status| is_traced(&status))
}

/// Kills the thread's whole process.
pub fn kill(thread: Tracee) {
    send(thread.0, libc::SIGKILL);
}

fn send(pid: pid_t, signal: c_int) {
    // SAFETY: this only sends a signal. The ID is not reused before the tracer has waited for it.
    unsafe { libc::kill(pid, signal) };
}

fn status(pid: pid_t) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).ok()?).into_owned())
}

fn is_traced(status: &str) -> bool {
    field(status, "TracerPid:").and_then(|tracer| tracer.parse().ok()) == Some(process::id())
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}
