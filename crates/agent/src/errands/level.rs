//! Watches a total of live bytes for the moments when a census is worth its pause.
//!
//! A leak can be over in 50 ms, so this cannot wait for the supervisor. Updates are plain loads and
//! stores: a race only shifts a census a little.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Reason;
use crate::session::Session;

const MIB: u64 = 1 << 20;
const SHORTEST_WINDOW: u64 = 24;

pub struct Level {
    level: AtomicU64,
    events: AtomicU64,
    window_end: AtomicU64,
    /// The lowest level in this window.
    floor: AtomicU64,
    floor_mark: AtomicU64,
    stride: AtomicU64,
    peak_mark: AtomicU64,
    settled_mark: AtomicU64,
}

impl Level {
    pub fn new() -> Level {
        Level {
            level: 0.into(),
            events: 0.into(),
            window_end: SHORTEST_WINDOW.into(),
            floor: u64::MAX.into(),
            floor_mark: (8 * MIB).into(),
            stride: (8 * MIB).into(),
            peak_mark: (32 * MIB).into(),
            settled_mark: 128.into(),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.level.load(Relaxed)
    }

    #[inline]
    pub fn observe(&self, session: &'static Session, level: u64) {
        let events = self.events.load(Relaxed) + 1;
        self.events.store(events, Relaxed);
        self.level.store(level, Relaxed);
        self.floor.store(self.floor.load(Relaxed).min(level), Relaxed);
        if level >= self.peak_mark.load(Relaxed) || events >= self.window_end.load(Relaxed) {
            self.review(session, level, events);
        }
        session.errands.tick(session);
    }

    #[cold]
    fn review(&self, session: &'static Session, level: u64, events: u64) {
        if level >= self.peak_mark.load(Relaxed) {
            self.peak_mark.store(level + level / 2, Relaxed);
            session.errands.census(session, Reason::Peak);
        }
        if events < self.window_end.load(Relaxed) {
            return;
        }
        // Windows lengthen with the run, so that they come to span whole steps.
        self.window_end.store(events + (events / 24).max(SHORTEST_WINDOW), Relaxed);
        let (floor, stride) = (self.floor.swap(u64::MAX, Relaxed), self.stride.load(Relaxed));
        if floor >= self.floor_mark.load(Relaxed) {
            self.stride.store(stride + stride / 4, Relaxed);
            self.floor_mark.store(floor + stride, Relaxed);
            session.errands.census(session, Reason::Floor);
        } else if events >= self.settled_mark.load(Relaxed) && level >= 32 * MIB {
            self.settled_mark.store(events * 2, Relaxed);
            session.errands.census(session, Reason::Settled);
        }
        // After set-up's memory is let go, a leak must not have to climb back to it.
        self.floor_mark.fetch_min(floor + 2 * stride, Relaxed);
    }
}
