//! Finds and ends the job's processes, whichever sessions they have moved to.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, ptr, thread};

static SIGNAL: AtomicI32 = AtomicI32::new(0);

pub struct Process {
    pub pid: i32,
    parent: i32,
    /// Of processor time, with that of the children that it has waited for. There are 100 in a second.
    pub ticks: u64,
}

/// Makes orphans stay below this process, and lets it clean up when it is told to end.
pub fn take_charge() {
    extern "C" fn remember(signal: i32) {
        SIGNAL.store(signal, Relaxed);
    }
    // SAFETY: the handler only stores a number, and `prctl` is given a flag.
    unsafe {
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            // Under nohup, a hangup stays ignored.
            if libc::signal(signal, remember as *const () as usize) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

/// The signal that has asked this process to end.
pub fn interruption() -> Option<i32> {
    Some(SIGNAL.load(Relaxed)).filter(|&signal| signal != 0)
}

fn read(pid: i32) -> Option<Process> {
    let status = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let fields: Vec<&str> = status.rsplit_once(") ")?.1.split(' ').collect();
    let ticks = fields.get(11..15)?.iter().filter_map(|field| field.parse::<u64>().ok()).sum();
    Some(Process { pid, parent: fields[1].parse().ok()?, ticks })
}

/// Parents come before their children.
pub fn descendants() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut others: Vec<_> =
        entries.filter_map(|entry| read(entry.file_name().to_str()?.parse().ok()?)).collect();
    let (mut found, mut parents) = (Vec::new(), vec![std::process::id() as i32]);
    while let Some(parent) = parents.pop() {
        let known = found.len();
        found.extend(others.extract_if(.., |process| process.parent == parent));
        parents.extend(found[known..].iter().map(|process| process.pid));
    }
    found
}

/// Parents go first, so that a launcher does not live to report or restart its workers.
pub fn kill_all_but(spared: Option<u32>) {
    for process in descendants().iter().filter(|process| Some(process.pid as u32) != spared) {
        // SAFETY: this only sends a signal.
        unsafe { libc::kill(process.pid, libc::SIGKILL) };
    }
}

/// Leaves no descendant.
pub fn end_all() {
    loop {
        kill_all_but(None);
        // SAFETY: the status is optional.
        match unsafe { libc::waitpid(-1, ptr::null_mut(), libc::WNOHANG) } {
            ..0 => return,
            0 => thread::sleep(Duration::from_millis(10)),
            _ => {}
        }
    }
}
