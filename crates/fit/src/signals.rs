//! The signals that `fit` takes and sends.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

static SIGNAL: AtomicI32 = AtomicI32::new(0);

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

pub fn kill(pid: u32) {
    // SAFETY: this only sends a signal.
    unsafe { libc::kill(pid as i32, libc::SIGKILL) };
}
