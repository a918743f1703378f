//! Which threads can be stopped without their noticing, judged from /proc before any is stopped.

use std::collections::HashMap;
use std::fs;
use std::time::{Duration, Instant};

use libc::c_int;
use vramscope_monitor::process;

use crate::Target;

/// The most by which a wait's timeout may be lengthened.
const LONGEST_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    /// It is in a wait that can be stopped and resumed.
    Idle,
    Running,
    /// It must not be stopped now.
    Unsafe,
}

/// Whether a call is a wait that neither the C library's allocator nor its loader ever makes. Their own locks
/// wait with plain `FUTEX_WAIT`, and condition variables and semaphores do not.
pub fn is_idle_wait(call: i64, second_argument: u64) -> bool {
    match call {
        libc::SYS_futex => second_argument as c_int & 0x7f == libc::FUTEX_WAIT_BITSET,
        libc::SYS_poll | libc::SYS_ppoll | libc::SYS_select | libc::SYS_pselect6 => true,
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait | libc::SYS_read | libc::SYS_recvfrom => true,
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_wait4 | libc::SYS_waitid => true,
        libc::SYS_pause | libc::SYS_rt_sigsuspend => true,
        // A wait with a timeout goes on under this number once it has been stopped.
        libc::SYS_restart_syscall => true,
        _ => false,
    }
}

/// The number and the first arguments of the call that the thread sleeps in. `None` if it is running, or if
/// /proc will not say, in which case tracing it fails with the reason.
fn current_call(target: &Target, thread: u32) -> Option<(i64, [u64; 4])> {
    let text = fs::read_to_string(target.file(&format!("task/{thread}/syscall"))).ok()?;
    let [call, first, second, third, fourth, ..] = text.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let number = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16).unwrap_or(0);
    Some((call.parse().ok()?, [first, second, third, fourth].map(number)))
}

pub fn is_in_other_call(target: &Target, thread: u32) -> bool {
    current_call(target, thread).is_some_and(|(call, [_, second, ..])| !is_idle_wait(call, second))
}

/// For each thread: how many times it had gone to sleep at the last look, and when that look was.
#[derive(Default)]
pub struct Observer(HashMap<u32, (String, Instant)>);

impl Observer {
    pub fn activity(&mut self, target: &Target, thread: u32) -> Activity {
        let Some((call, [first, second, _, fourth])) = current_call(target, thread) else {
            return Activity::Running;
        };
        let is_socket = || {
            let file = fs::read_link(target.file(&format!("fd/{first}")));
            file.is_ok_and(|file| file.to_string_lossy().starts_with("socket:"))
        };
        // The kernel remembers how much is left of most timeouts. These it would start again from the beginning.
        let forgets_timeout = match call {
            libc::SYS_epoll_wait | libc::SYS_epoll_pwait => fourth as c_int >= 0,
            libc::SYS_read | libc::SYS_recvfrom => is_socket(),
            _ => false,
        };
        let would_return_a_part = call == libc::SYS_recvfrom && fourth as c_int & libc::MSG_WAITALL != 0;
        let can_resume = !would_return_a_part && (!forgets_timeout || self.has_just_begun_to_wait(thread));
        if is_idle_wait(call, second) && can_resume { Activity::Idle } else { Activity::Unsafe }
    }

    fn has_just_begun_to_wait(&mut self, thread: u32) -> bool {
        let Some(status) = process::status(thread) else { return false };
        let sleeps: String = status.field("voluntary_ctxt_switches").collect();
        let before = self.0.insert(thread, (sleeps.clone(), Instant::now()));
        before.is_some_and(|(earlier, looked)| earlier != sleeps && looked.elapsed() < LONGEST_DELAY)
    }
}
