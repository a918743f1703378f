//! Decides when to give up on a loop that cannot be skipped. It counts work and never time, so that a busy
//! machine gets the same verdict.

use vramscope_report::Ending;

/// A job is stopped once it has both taken this many steps and launched this many kernels with no skip.
const STEPS: u64 = 300;
const LAUNCHES: u64 = 200_000;
/// The same where few steps end, as in inference.
const LAUNCHES_WITHOUT_STEPS: u64 = 2_000_000;
/// A rise of less than one part in this is no rise, as from a list of losses.
const NOISE: u64 = 1000;

/// The job at one moment. Every figure only ever rises.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub peak: u64,
    pub steps: u64,
    pub launches: u64,
    pub skips: u64,
}

#[derive(Default)]
pub struct Settling {
    last_skip: Progress,
    last_rise: Progress,
}

impl Settling {
    pub fn observe(&mut self, now: Progress) -> Option<Ending> {
        if now.skips > self.last_skip.skips {
            self.last_skip = now;
        }
        if now.peak > self.last_rise.peak + self.last_rise.peak / NOISE {
            self.last_rise = now;
        }
        let (steps, launches) = (now.steps - self.last_skip.steps, now.launches - self.last_skip.launches);
        let is_spent = (steps >= STEPS && launches >= LAUNCHES) || launches >= LAUNCHES_WITHOUT_STEPS;
        let is_growing = now.launches - self.last_rise.launches < launches / 4;
        is_spent.then_some(if is_growing { Ending::Growing } else { Ending::Settled })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The thousands of launches after which a job is stopped, and why. `at` gives its peak, steps and skips.
    fn stop(at: impl Fn(u64) -> (u64, u64, u64)) -> Option<(u64, Ending)> {
        let mut settling = Settling::default();
        (1..5000).find_map(|thousands| {
            let (peak, steps, skips) = at(thousands);
            Some((thousands, settling.observe(Progress { peak, steps, launches: 1000 * thousands, skips })?))
        })
    }

    #[test]
    fn a_loop_that_is_not_skipped_is_stopped_by_its_work() {
        assert_eq!(stop(|t| ((1 << 30) + 512 * t, t, 0)), Some((300, Ending::Settled)));
        assert_eq!(stop(|_| (1 << 30, 0, 0)), Some((2000, Ending::Settled)));
        assert_eq!(stop(|t| (t << 30, t, 0)), Some((300, Ending::Growing)));
    }

    #[test]
    fn a_job_that_is_being_moved_on_is_not_stopped() {
        assert_eq!(stop(|t| (1 << 30, t, t / 100)), None);
    }
}
