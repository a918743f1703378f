//! How much of a line's memory is still there each time the line is reached again.
//!
//! An iteration is one allocation, or inside a [routine](crate::Routine) one call of it. So the measure does not
//! depend on how long a step takes, nor on how much else the process allocates.

use serde::{Deserialize, Serialize};
use vramscope_recording::Time;

use crate::{Clock, Series};

const MARKS_KEPT: usize = 16;
/// A run ends when the memory falls below its high-water mark divided by this.
const EMPTIED: u64 = 4;
/// The first iterations may belong to set-up, long before the rest.
const SETTLING_RISES: u64 = 2;

/// The start of one iteration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    #[serde(rename = "turn")]
    pub iteration: u64,
    /// What earlier iterations had left.
    pub bytes: u64,
    pub blocks: u64,
    pub tick: u64,
    pub time: Time,
    pub backwards: u64,
    /// Calls of models so far.
    pub forwards: u64,
}

/// A period in which the memory left over kept reaching new highs, and never fell far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    /// Its start, its first new high, some later ones at even intervals, and its latest.
    pub marks: Vec<Observation>,
    /// How many new highs it has reached.
    pub rises: u64,
    /// How many of those had a forward or backward pass since the one before.
    #[serde(rename = "rounds")]
    pub rises_with_passes: u64,
    /// The longest wait for a new high, in iterations and in ticks.
    pub longest_wait: (u64, u64),
    /// The bytes that backward passes have freed since its latest high.
    pub used: u64,
    shift: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Retention {
    #[serde(rename = "turns")]
    pub iterations: u64,
    /// How many separate calls of its routine were seen. Until there are two, each allocation is an iteration.
    pub calls: u64,
    pub latest: Run,
    /// The highest of the earlier runs that reached more than one new high.
    pub emptied: Option<Box<Run>>,
    latest_call: u64,
    /// The ledger's sequence number when its latest call, or else its latest allocation, began.
    pub(crate) turn_began: u64,
}

impl Run {
    pub fn top(&self) -> Observation {
        self.marks.last().copied().unwrap_or_default()
    }

    fn restart(&mut self, mark: Observation) {
        let mut marks = std::mem::take(&mut self.marks);
        marks.clear();
        marks.reserve_exact(1);
        marks.push(mark);
        *self = Run { marks, ..Run::default() };
    }

    #[inline(always)]
    fn rise(&mut self, mark: Observation) {
        let top = self.top();
        if self.rises >= SETTLING_RISES {
            let (iterations, ticks) = self.longest_wait;
            self.longest_wait = (
                iterations.max(mark.iteration - top.iteration),
                ticks.max(mark.tick.saturating_sub(top.tick)),
            );
        }
        // The latest mark stays only if it falls on the interval.
        if self.rises > 0 && !(self.rises - 1).is_multiple_of(1 << self.shift) {
            self.marks.pop();
        }
        if self.marks.len() > MARKS_KEPT {
            self.thin_marks();
        }
        self.marks.push(mark);
        self.rises += 1;
        self.rises_with_passes += u64::from((mark.forwards, mark.backwards) != (top.forwards, top.backwards));
        self.used = 0;
    }

    /// Keeps the start, the first new high, and every second mark after that.
    #[cold]
    fn thin_marks(&mut self) {
        let mut keeps = [true].into_iter().chain([true, false].into_iter().cycle());
        self.marks.retain(|_| keeps.next() == Some(true));
        self.shift += 1;
    }
}

impl Retention {
    /// Takes note of an allocation that is about to be made, in the call of this number if it is in one.
    #[inline(always)]
    pub(crate) fn allocate(&mut self, call: Option<u64>, sequence: u64, mark: Observation) {
        match call {
            Some(call) if call == self.latest_call && self.calls > 1 => return,
            Some(call) if call != self.latest_call => {
                (self.latest_call, self.calls, self.turn_began) = (call, self.calls + 1, sequence);
                if let (2, Some(&first)) = (self.calls, self.latest.marks.first()) {
                    self.latest.restart(Observation { iteration: 1, ..first });
                    (self.iterations, self.emptied) = (1, None);
                }
            }
            Some(_) => (),
            None => self.turn_began = sequence,
        }
        self.iteration(mark);
    }

    #[inline(always)]
    fn iteration(&mut self, mark: Observation) {
        self.iterations += 1;
        let mark = Observation { iteration: self.iterations, ..mark };
        match self.latest.marks.last() {
            Some(top) if mark.bytes > top.bytes => self.latest.rise(mark),
            Some(top) if mark.bytes > 0 && mark.bytes.saturating_mul(EMPTIED) >= top.bytes => (),
            _ => {
                let highest = self.emptied.as_ref().map_or(0, |run| run.top().bytes);
                if self.latest.rises > 1 && self.latest.top().bytes >= highest {
                    self.emptied = Some(Box::new(std::mem::take(&mut self.latest)));
                }
                self.latest.restart(mark);
            }
        }
    }

    /// For memory of which only a timeline is known. Each bucket is an iteration, and `block` a usual size.
    pub fn of_series(series: &Series, clock: &Clock, block: u64) -> Retention {
        let mut retention = Retention::default();
        for (index, (level, bucket)) in series.levels(clock).iter().zip(&clock.buckets).enumerate() {
            let (bytes, tick) = (level.low, clock.start_of(index));
            let (time, backwards, blocks) = (bucket.time, bucket.backwards, bytes / block.max(1));
            retention.iteration(Observation {
                bytes,
                blocks,
                tick,
                time,
                backwards,
                ..Observation::default()
            });
        }
        retention
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn retention(iterations: impl Iterator<Item = (Option<u64>, u64)>) -> Retention {
        let mut retention = Retention::default();
        for (tick, (call, bytes)) in (0..).zip(iterations) {
            retention.allocate(call, tick, Observation { bytes, tick, ..Observation::default() });
        }
        retention
    }

    #[test]
    fn a_long_run_keeps_its_ends_and_evenly_spaced_marks() {
        let run = retention((0..1000).map(|iteration| (None, iteration))).latest;
        let bytes: Vec<u64> = run.marks.iter().map(|mark| mark.bytes).collect();
        assert_eq!(bytes, [0].into_iter().chain((1..999).step_by(128)).chain([999]).collect::<Vec<_>>());
        assert_eq!((run.rises, run.longest_wait), (999, (1, 1)));
    }

    #[test]
    fn a_run_ends_when_it_is_emptied() {
        let sawtooth = retention((0..50).map(|iteration| (None, iteration % 20)));
        assert_eq!((sawtooth.emptied.unwrap().top().bytes, sawtooth.latest.top().bytes), (19, 9));
    }

    #[test]
    fn what_one_call_piles_up_is_no_rise_once_calls_are_told_apart() {
        let layers =
            |kept: u64| retention((0..240).map(move |at| (Some(1 + at / 24), at % 24 + at / 24 * kept)));
        assert_eq!((layers(0).calls, layers(0).latest.rises, layers(0).emptied.is_none()), (10, 0, true));
        assert_eq!((layers(1).latest.rises, layers(1).latest.top().bytes), (9, 9));
    }
}
