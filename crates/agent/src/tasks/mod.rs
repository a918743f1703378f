//! Work that needs the GIL: when to do it, and on which thread.
//!
//! Hooks only set a bit. The main thread does the work between two bytecodes, so it races with no tensor
//! operation of its own and misses no short leak. If the main thread is blocked, a helper thread does it.

mod runner;
mod workers;

use std::sync::atomic::Ordering::Relaxed;

use runner::request;
pub use runner::with_gil;
use vramscope_wire::task::{CENSUS, INTRODUCE, MAY_SEARCH};

use crate::session::Session;
use crate::state::level::Level;
use crate::state::schedule::Reason;

/// A job that only repeats itself gets this many more censuses, and then none.
const MOST_REPEATS: u32 = 3;
/// A process that holds less gets no census for its backward passes.
const WORTH_A_CENSUS_IN_TRAINING: u64 = 16 << 20;

/// Called for each event. A process learns its rank some time after it starts, so it is asked at growing intervals.
#[inline]
pub fn tick(session: &'static Session) {
    let is_due = session.schedule.is_check_due();
    let events = session.schedule.count_event();
    if is_due {
        introduce(session, events);
    }
}

#[cold]
#[inline(never)]
fn introduce(session: &'static Session, events: u64) {
    session.schedule.next_check.store(events * 4, Relaxed);
    request(session, INTRODUCE | session.schedule.deferred.swap(0, Relaxed));
}

/// An event has brought one of the totals to `bytes`.
#[inline]
pub fn after_change(session: &'static Session, total: &Level, bytes: u64) {
    total.observe(bytes, move |reason| census(session, reason));
    tick(session);
}

/// Asks for a census, if the budget for that reason allows.
fn census(session: &'static Session, reason: Reason) {
    let (schedule, newest) = (&session.schedule, session.stacks.newest());
    if schedule.newest_stack.swap(newest, Relaxed) != newest || !matches!(reason, Reason::Settled) {
        schedule.repeats.store(0, Relaxed);
    }
    if schedule.repeats.fetch_add(1, Relaxed) < MOST_REPEATS && schedule.affords(reason) {
        let search = if matches!(reason, Reason::Floor | Reason::Settled) { MAY_SEARCH } else { 0 };
        request(session, CENSUS | search);
    }
}

pub fn after_backward(session: &'static Session) {
    let count = session.schedule.backwards.fetch_add(1, Relaxed) + 1;
    // After passes 2, 8, 32 and so on. By the second step gradients and optimizer state exist.
    if count.is_power_of_two()
        && count.ilog2() % 2 == 1
        && session.totals.live() >= WORTH_A_CENSUS_IN_TRAINING
    {
        census(session, Reason::Settled);
    }
    request(session, if count == 1 { INTRODUCE } else { 0 });
}

/// The first census is pending already. Asking for it also starts the helper thread, which ends the session.
pub fn after_attaching(session: &'static Session) {
    request(session, CENSUS);
}

pub fn after_context(session: &'static Session) {
    request(session, INTRODUCE);
    runner::start_helper(session);
}

/// The tensor is still being unpickled, so its holder shows only later: at the next allocation.
pub fn after_import(session: &'static Session) {
    let count = session.schedule.imports.fetch_add(1, Relaxed) + 1;
    // After imports 1, 2, 3, 4, 6, 8, 12, 16 and so on.
    if count.is_power_of_two() || (count.is_multiple_of(3) && (count / 3).is_power_of_two()) {
        census(session, Reason::Import);
        if session.schedule.affords(Reason::Import) {
            session.schedule.defer(CENSUS);
        }
    }
}
