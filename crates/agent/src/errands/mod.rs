//! Work that needs the GIL: when to do it, and on which thread.
//!
//! Hooks only set a bit. The main thread does the work between two bytecodes, so it races with no tensor
//! operation of its own and misses no short leak. If the main thread is blocked, a helper thread does it.

mod level;
mod runner;

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

pub use level::Level;
pub use runner::with_gil;
use vramscope_wire::errand::{ATTACHED, CENSUS, INTRODUCE, MAY_SEARCH, SEARCH};
use vramscope_wire::now;

use crate::session::Session;

const MILLISECOND: u64 = 1_000_000;
/// A job that only repeats itself gets this many more censuses, and then none.
const MOST_REPEATS: u32 = 3;

#[derive(Clone, Copy)]
pub enum Reason {
    Peak,
    Floor,
    Settled,
    Import,
    Supervisor,
}

pub struct Errands {
    pending: AtomicU32,
    runner: runner::Runner,
    born: u64,
    /// Nanoseconds of CPU that errands have taken.
    spent: AtomicU64,
    ticks: AtomicU64,
    /// The tick at which to look again, and what for.
    next_tick: AtomicU64,
    deferred: AtomicU32,
    backwards: AtomicU64,
    imports: AtomicU64,
    /// The censuses since memory last rose or new code last allocated, and the newest stack at the latest.
    repeats: AtomicU32,
    newest_stack: AtomicU32,
}

impl Errands {
    pub fn new() -> Errands {
        Errands {
            pending: 0.into(),
            runner: runner::Runner::default(),
            born: now(),
            spent: 0.into(),
            ticks: 0.into(),
            next_tick: 0.into(),
            deferred: 0.into(),
            backwards: 0.into(),
            imports: 0.into(),
            repeats: 0.into(),
            newest_stack: 0.into(),
        }
    }

    /// Called for each event. A process learns its rank some time after it starts, so it is asked at
    /// growing intervals.
    #[inline]
    pub fn tick(&self, session: &'static Session) {
        let ticks = self.ticks.load(Relaxed) + 1;
        self.ticks.store(ticks, Relaxed);
        if ticks >= self.next_tick.load(Relaxed) {
            self.next_tick.store(ticks * 4, Relaxed);
            self.request(session, INTRODUCE | self.deferred.swap(0, Relaxed));
        }
    }

    /// Asks for a census, if the budget for that reason allows.
    pub fn census(&self, session: &'static Session, reason: Reason) {
        let newest = session.stacks.newest();
        if self.newest_stack.swap(newest, Relaxed) != newest || !matches!(reason, Reason::Settled) {
            self.repeats.store(0, Relaxed);
        }
        if self.repeats.fetch_add(1, Relaxed) < MOST_REPEATS && self.affords(reason) {
            let search = if matches!(reason, Reason::Floor | Reason::Settled) { MAY_SEARCH } else { 0 };
            self.request(session, CENSUS | search);
        }
    }

    pub fn after_backward(&self, session: &'static Session) {
        let count = self.backwards.fetch_add(1, Relaxed) + 1;
        // By the second step gradients and optimizer state exist.
        if count.is_power_of_two() && count.ilog2() % 2 == 1 && session.totals.live() >= 16 << 20 {
            self.census(session, Reason::Settled);
        }
        self.request(session, if count == 1 { INTRODUCE } else { 0 });
    }

    /// The census finds what was there before. It also starts the helper, which is the one to leave.
    pub fn after_attaching(&self, session: &'static Session) {
        self.request(session, ATTACHED | INTRODUCE | CENSUS | SEARCH);
    }

    pub fn after_context(&self, session: &'static Session) {
        self.request(session, INTRODUCE);
        runner::start_helper(session);
    }

    /// The tensor is still being unpickled, so its holder shows only later: at the next allocation.
    pub fn after_import(&self, session: &'static Session) {
        let count = self.imports.fetch_add(1, Relaxed) + 1;
        if count <= 4 || count.is_power_of_two() || (count.is_multiple_of(3) && (count / 3).is_power_of_two())
        {
            self.census(session, Reason::Import);
            if self.affords(Reason::Import) {
                self.defer(CENSUS);
            }
        }
    }

    /// Leaves errands for the process's next event.
    fn defer(&self, errands: u32) {
        self.deferred.fetch_or(errands, Relaxed);
        self.next_tick.store(0, Relaxed);
    }

    /// Censuses may take 0.8 s in all, and 0.4% of the time since the start. The less a reason is likely
    /// to show, the sooner it runs out, so that start-up cannot spend what a leak will need.
    fn affords(&self, reason: Reason) -> bool {
        let (allowance, share) = match reason {
            Reason::Peak => (150, 2000),
            Reason::Settled => (350, 1000),
            Reason::Floor | Reason::Import => (600, 500),
            Reason::Supervisor => (800, 250),
        };
        self.spent.load(Relaxed) < allowance * MILLISECOND + (now() - self.born) / share
    }

    #[inline(never)]
    fn request(&self, session: &'static Session, errands: u32) {
        if self.pending.fetch_or(errands, AcqRel) | errands != 0 {
            runner::summon(session);
        }
    }
}
