//! Finds and ends the job's processes, whichever sessions they have moved to.

use std::fs;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

static SIGNAL: AtomicI32 = AtomicI32::new(0);

pub struct Process {
    pub pid: i32,
    parent: i32,
    /// Of processor time, with that of the children that it has waited for. There are 100 in a second.
    pub ticks: u64,
}

impl Process {
    pub fn kill(&self) {
        // SAFETY: this only sends a signal.
        unsafe { libc::kill(self.pid, libc::SIGKILL) };
    }
}

/// Lets this process end the job in good order when it is told to end.
pub fn catch_interruptions() {
    extern "C" fn remember(signal: i32) {
        SIGNAL.store(signal, Relaxed);
    }
    // SAFETY: the handler only stores a number.
    unsafe {
        for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP] {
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
pub fn descendants(ancestor: u32) -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut others: Vec<_> =
        entries.filter_map(|entry| read(entry.file_name().to_str()?.parse().ok()?)).collect();
    let (mut found, mut parents) = (Vec::new(), vec![ancestor as i32]);
    while let Some(parent) = parents.pop() {
        let known = found.len();
        found.extend(others.extract_if(.., |process| process.parent == parent));
        parents.extend(found[known..].iter().map(|process| process.pid));
    }
    found
}
