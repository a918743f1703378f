//! Watches a total of live bytes for the moments when a census is worth its pause.
//!
//! A leak can be over in 50 ms, so this cannot wait for the supervisor. Updates are plain loads and
//! stores: a race only shifts a census a little.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::schedule::Reason;

const MIB: u64 = 1 << 20;
/// In events. Later windows are 1/24 of the run so far.
const SHORTEST_WINDOW: u64 = 24;
const FIRST_FLOOR_STEP: u64 = 8 * MIB;
/// A process that holds less gets no census for a peak, or for having settled.
pub const WORTH_A_CENSUS: u64 = 32 * MIB;
/// In events. Each later census of a settled job comes after twice as many.
const FIRST_SETTLED_CENSUS: u64 = 128;

/// The fields that each event reads come first.
#[repr(C)]
pub struct Level {
    level: AtomicU64,
    events: AtomicU64,
    window_end: AtomicU64,
    /// The lowest level in this window.
    floor: AtomicU64,
    /// The peak, the floor and the count of events that will each bring the next census.
    next_peak: AtomicU64,
    next_floor: AtomicU64,
    next_settled: AtomicU64,
    floor_step: AtomicU64,
}

impl Level {
    pub fn new() -> Level {
        Level {
            level: 0.into(),
            events: 0.into(),
            window_end: SHORTEST_WINDOW.into(),
            floor: u64::MAX.into(),
            next_floor: FIRST_FLOOR_STEP.into(),
            floor_step: FIRST_FLOOR_STEP.into(),
            next_peak: WORTH_A_CENSUS.into(),
            next_settled: FIRST_SETTLED_CENSUS.into(),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.level.load(Relaxed)
    }

    #[inline]
    pub fn observe(&self, level: u64, ask_for_census: impl Fn(Reason)) {
        let is_review_due = self.is_review_due(level);
        self.note(level);
        if is_review_due {
            self.review(level, ask_for_census, self.events.load(Relaxed));
        }
    }

    /// Whether [`Level::observe`] would do more than [`Level::note`] for an event that brings this level.
    #[inline(always)]
    pub fn is_review_due(&self, level: u64) -> bool {
        level >= self.next_peak.load(Relaxed)
            || self.events.load(Relaxed) + 1 >= self.window_end.load(Relaxed)
    }

    #[inline(always)]
    pub fn note(&self, level: u64) {
        self.events.store(self.events.load(Relaxed) + 1, Relaxed);
        self.level.store(level, Relaxed);
        self.floor.store(self.floor.load(Relaxed).min(level), Relaxed);
    }

    #[cold]
    #[inline(never)]
    fn review(&self, level: u64, ask_for_census: impl Fn(Reason), events: u64) {
        if level >= self.next_peak.load(Relaxed) {
            self.next_peak.store(level + level / 2, Relaxed);
            ask_for_census(Reason::Peak);
        }
        if events < self.window_end.load(Relaxed) {
            return;
        }
        // Windows lengthen with the run, so that they come to span whole steps.
        self.window_end.store(events + (events / SHORTEST_WINDOW).max(SHORTEST_WINDOW), Relaxed);
        let (floor, floor_step) = (self.floor.swap(u64::MAX, Relaxed), self.floor_step.load(Relaxed));
        if floor >= self.next_floor.load(Relaxed) {
            self.floor_step.store(floor_step + floor_step / 4, Relaxed);
            self.next_floor.store(floor + floor_step, Relaxed);
            ask_for_census(Reason::Floor);
        } else if events >= self.next_settled.load(Relaxed) && level >= WORTH_A_CENSUS {
            self.next_settled.store(events * 2, Relaxed);
            ask_for_census(Reason::Settled);
        }
        // After set-up's memory is let go, a leak must not have to climb back to it.
        self.next_floor.fetch_min(floor + 2 * floor_step, Relaxed);
    }
}
