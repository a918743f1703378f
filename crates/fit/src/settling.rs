//! Decides when a job has shown what it needs.

use std::time::Duration;

use vramscope_report::Ending;

/// A peak has settled once it has stood for this many steps, and for this long.
const QUIET_STEPS: u64 = 5;
const QUIET: Duration = Duration::from_secs(8);
/// The same where no step ends, as in inference.
const QUIET_WITHOUT_STEPS: Duration = Duration::from_secs(30);
/// The same while an optimizer has yet to make its state, as under long accumulation.
const QUIET_WITHOUT_STATE: Duration = Duration::from_secs(90);
/// A peak that has not settled after this many steps, and this long, is taken never to.
const GROWING_STEPS: u64 = 20;
const GROWING: Duration = Duration::from_secs(40);
const GROWING_WITHOUT_STEPS: Duration = Duration::from_secs(120);
/// A rise of less than one part in this is no rise, so that a list of losses does not keep a job going.
const NOISE: u64 = 1000;

/// The job at one moment. Every figure only ever rises.
pub struct Progress {
    /// The peaks that are watched.
    pub levels: [u64; 3],
    pub steps: u64,
    pub launches: u64,
    pub awaits_state: bool,
}

#[derive(Default)]
pub struct Settling {
    /// How long the job has been launching kernels. Loading and compiling do not count.
    busy: Duration,
    launches: u64,
    /// At the last rise.
    levels: [u64; 3],
    risen_at: (Duration, u64),
    last_step: (Duration, u64),
}

impl Settling {
    /// `elapsed` is the time since the last call.
    pub fn observe(&mut self, now: &Progress, elapsed: Duration) -> Option<Ending> {
        if std::mem::replace(&mut self.launches, now.launches) < now.launches {
            self.busy += elapsed;
        }
        if now.levels.iter().zip(self.levels).any(|(&level, mark)| level > mark + mark / NOISE) {
            (self.levels, self.risen_at) = (now.levels, (self.busy, now.steps));
        }
        if now.steps > self.last_step.1 {
            self.last_step = (self.busy, now.steps);
        }
        let (quiet, quiet_steps) = (self.busy - self.risen_at.0, now.steps - self.risen_at.1);
        let needed = match (now.awaits_state, quiet_steps >= QUIET_STEPS) {
            (true, _) => QUIET_WITHOUT_STATE,
            (false, true) => QUIET,
            (false, false) => QUIET_WITHOUT_STEPS,
        };
        let is_growing = (now.steps >= GROWING_STEPS && self.busy >= GROWING && quiet_steps < now.steps / 4)
            || self.busy - self.last_step.0 >= GROWING_WITHOUT_STEPS;
        if quiet >= needed { Some(Ending::Settled) } else { is_growing.then_some(Ending::Growing) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a job is stopped, and why.
    fn stop(at: impl Fn(u64) -> (u64, u64, u64, bool)) -> Option<(u64, Ending)> {
        let mut settling = Settling::default();
        (1..1000).find_map(|second| {
            let (level, steps, launches, awaits_state) = at(second);
            let now = Progress { levels: [level, 0, 0], steps, launches, awaits_state };
            Some((second, settling.observe(&now, Duration::from_secs(1))?))
        })
    }

    #[test]
    fn a_steady_job_stops_soon_after_its_last_rise() {
        assert_eq!(stop(|t| (t.min(3) << 30, t, t, false)), Some((11, Ending::Settled)));
        assert_eq!(stop(|t| ((1 << 30) + 512 * t, t, t, false)), Some((9, Ending::Settled)));
        assert_eq!(stop(|t| (1 << 30, 0, t, false)), Some((31, Ending::Settled)));
    }

    #[test]
    fn long_accumulation_and_loading_are_waited_for() {
        assert_eq!(stop(|t| ((1 + t.min(60) / 60) << 30, t / 60, t, t < 60)), Some((90, Ending::Settled)));
        assert_eq!(stop(|_| (1 << 30, 0, 1, false)), None);
    }

    #[test]
    fn a_leak_is_not_followed_for_ever() {
        assert_eq!(stop(|t| (t << 30, t, t, false)), Some((40, Ending::Growing)));
        assert_eq!(stop(|t| (t << 30, 0, t, false)), Some((120, Ending::Growing)));
    }
}
