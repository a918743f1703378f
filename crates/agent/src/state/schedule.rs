//! The tasks that wait for the GIL, and the time that tasks may take.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use vramscope_wire::now;
use vramscope_wire::task::{ATTACHED, CENSUS, INTRODUCE, SEARCH};

/// Why a census is wanted.
#[derive(Clone, Copy)]
pub enum Reason {
    Peak,
    Floor,
    Settled,
    Import,
    Supervisor,
}

/// The fields that each event reads come first.
#[derive(Default)]
#[repr(C)]
pub struct Schedule {
    events: AtomicU64,
    /// The count of events at which the `deferred` tasks are requested.
    pub next_check: AtomicU64,
    pub pending: AtomicU32,
    pub runner: Runner,
    began: u64,
    /// Nanoseconds of CPU that tasks have taken.
    pub spent: AtomicU64,
    pub deferred: AtomicU32,
    pub backwards: AtomicU64,
    pub imports: AtomicU64,
    /// The censuses since memory last rose or new code last allocated.
    pub repeats: AtomicU32,
    /// The newest stack as of the latest census.
    pub newest_stack: AtomicU32,
}

/// What the main thread and the helper thread are doing about the pending tasks.
#[derive(Default)]
pub struct Runner {
    /// A callback is queued for the main thread.
    pub is_queued: AtomicBool,
    pub queued_at: AtomicU64,
    pub is_running: AtomicBool,
    pub has_helper: AtomicBool,
    /// The helper wants or holds the GIL.
    pub helper_is_busy: AtomicBool,
    /// Python is exiting.
    pub is_stopped: AtomicBool,
    /// Since when a census has waited for a backward pass to end, or 0.
    pub waiting_since: AtomicU64,
}

impl Schedule {
    /// A late session begins with a census, which finds what was there before.
    pub fn new(is_late: bool) -> Schedule {
        let first = if is_late { ATTACHED | INTRODUCE | CENSUS | SEARCH } else { 0 };
        Schedule { pending: first.into(), began: now(), ..Schedule::default() }
    }

    /// Whether the next event is one at which to check for tasks.
    #[inline(always)]
    pub fn is_check_due(&self) -> bool {
        self.events.load(Relaxed) + 1 >= self.next_check.load(Relaxed)
    }

    /// Returns the count so far.
    #[inline(always)]
    pub fn count_event(&self) -> u64 {
        let events = self.events.load(Relaxed) + 1;
        self.events.store(events, Relaxed);
        events
    }

    /// Leaves tasks for the process's next event.
    pub fn defer(&self, tasks: u32) {
        self.deferred.fetch_or(tasks, Relaxed);
        self.next_check.store(0, Relaxed);
    }

    /// Censuses may take 0.8 s in all, and 0.4% of the time since the start. The less a reason is likely
    /// to show, the sooner it runs out, so that start-up cannot spend what a leak will need.
    pub fn affords(&self, reason: Reason) -> bool {
        let (milliseconds, percent) = match reason {
            Reason::Peak => (150, 0.05),
            Reason::Settled => (350, 0.1),
            Reason::Floor | Reason::Import => (600, 0.2),
            Reason::Supervisor => (800, 0.4),
        };
        let earned = Duration::from_nanos(now() - self.began).mul_f64(percent / 100.0);
        Duration::from_nanos(self.spent.load(Relaxed)) < Duration::from_millis(milliseconds) + earned
    }
}
