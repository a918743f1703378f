//! Finds out what killed a process of the job, since a crash leaves no event.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};

/// The signal that ended a process. Only its parent can wait for it, so this reads /proc while it is a
/// zombie, and afterwards its pidfd, where Linux keeps the status since 6.15.
pub fn fatal_signal(pid: u32, pidfd: Option<&OwnedFd>) -> Option<i32> {
    let zombie = vramscope_monitor::process::stat(pid).filter(|stat| stat.zombie);
    let status = zombie.map(|stat| stat.wait_status).or_else(|| reaped_status(pidfd?))?;
    libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status))
}

fn reaped_status(pidfd: &OwnedFd) -> Option<i32> {
    let wanted = libc::PIDFD_INFO_EXIT.into();
    // SAFETY: zeros are a valid `pidfd_info`, and the request's number carries the size that may be written.
    unsafe {
        let mut info: libc::pidfd_info = std::mem::zeroed();
        info.mask = wanted;
        let is_known = libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) == 0;
        (is_known && info.mask & wanted != 0).then_some(info.exit_code)
    }
}

pub fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), Into::into)
}

/// Launchers and pools end their workers with other signals all the time.
pub fn is_crash(signal: i32) -> bool {
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGILL, libc::SIGFPE].contains(&signal)
}

/// How many processes of our control group the kernel has killed for want of RAM.
pub fn kills_for_memory() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let files = groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("memory", group) => Some(format!("/sys/fs/cgroup/memory{group}/memory.oom_control")),
        ("", group) => Some(format!("/sys/fs/cgroup{group}/memory.events")),
        _ => None,
    });
    let count = |text: String| text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
    files.filter_map(|file| fs::read_to_string(file).ok()).find_map(count)
}
