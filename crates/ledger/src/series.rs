//! Timelines of a fixed size.
//!
//! Their axis is the process's count of allocations, not the time. So imports, downloads and waits take
//! no room on it, and neither does the freeing of everything at the end.

use serde::{Deserialize, Serialize};
use vramscope_recording::Time;

const MOST_BUCKETS: usize = 64;
/// A line that never holds this much needs no timeline.
const SMALLEST_TRACKED: u64 = 64 << 10;

/// Where a stretch of the run began.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Bucket {
    pub time: Time,
    /// Backward passes so far.
    pub backwards: u64,
}

/// Divides a process's run into equal buckets, and merges them in pairs as it lengthens.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Clock {
    pub ticks: u64,
    shift: u32,
    pub buckets: Vec<Bucket>,
}

impl Clock {
    /// Returns whether buckets were merged, in which case every series must be too.
    #[inline(always)]
    pub(crate) fn tick(&mut self, bucket: Bucket) -> bool {
        let begins_bucket = self.ticks & ((1 << self.shift) - 1) == 0;
        self.ticks += 1;
        begins_bucket && self.begin_bucket(bucket)
    }

    #[cold]
    fn begin_bucket(&mut self, bucket: Bucket) -> bool {
        let merges = self.buckets.len() == MOST_BUCKETS;
        if merges {
            self.buckets = self.buckets.iter().copied().step_by(2).collect();
            self.shift += 1;
        }
        self.buckets.push(bucket);
        merges
    }

    /// Goes back to an earlier count of ticks. Buckets that have been merged since stay so.
    pub(crate) fn rewind(&mut self, ticks: u64) {
        self.ticks = ticks;
        self.buckets.truncate(ticks.div_ceil(1 << self.shift) as usize);
    }

    #[inline]
    pub fn current(&self) -> usize {
        self.buckets.len().saturating_sub(1)
    }

    /// How many ticks came before this bucket.
    pub fn start_of(&self, bucket: usize) -> u64 {
        (bucket as u64) << self.shift
    }

    pub fn bucket_of(&self, tick: u64) -> usize {
        ((tick.saturating_sub(1) >> self.shift) as usize).min(self.current())
    }
}

/// The least and most bytes during one bucket.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Level {
    pub low: u64,
    pub high: u64,
}

/// (bucket, low, high, last), in KiB.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Point(u8, u32, u32, u32);

/// A number of bytes over a [`Clock`]'s buckets. Only buckets in which it changed take room.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Series(Vec<Point>);

impl Series {
    /// One that starts at `bytes`, not at nothing.
    pub(crate) fn level(bytes: u64) -> Series {
        let mut series = Series::default();
        series.note(0, bytes);
        series.0.iter_mut().for_each(|point| point.1 = point.2);
        series
    }

    #[inline]
    pub(crate) fn note(&mut self, bucket: usize, bytes: u64) {
        let kib = (bytes >> 10).min(u32::MAX.into()) as u32;
        match self.0.last_mut() {
            Some(Point(latest, low, high, last)) if usize::from(*latest) == bucket => {
                *last = kib;
                if kib < *low {
                    *low = kib;
                } else if kib > *high {
                    *high = kib;
                }
            }
            Some(&mut Point(.., last)) => self.begin(Point(bucket as u8, last.min(kib), last.max(kib), kib)),
            None if bytes >= SMALLEST_TRACKED => self.begin(Point(bucket as u8, 0, kib, kib)),
            None => (),
        }
    }

    #[cold]
    fn begin(&mut self, point: Point) {
        self.0.push(point);
    }

    pub(crate) fn merge_pairs(&mut self) {
        self.0.iter_mut().for_each(|point| point.0 /= 2);
        self.0.dedup_by(|later, earlier| {
            let same = later.0 == earlier.0;
            if same {
                *earlier = Point(earlier.0, earlier.1.min(later.1), earlier.2.max(later.2), later.3);
            }
            same
        });
    }

    pub fn highest(&self) -> u64 {
        self.0.iter().map(|point| u64::from(point.2) << 10).max().unwrap_or(0)
    }

    /// One level for each of the clock's buckets.
    pub fn levels(&self, clock: &Clock) -> Vec<Level> {
        let (mut points, mut last) = (self.0.iter().peekable(), 0);
        let level = |bucket: usize| {
            let Point(_, low, high, end) = points
                .next_if(|point| usize::from(point.0) == bucket)
                .map_or(Point(0, last, last, last), |p| *p);
            last = end;
            Level { low: u64::from(low) << 10, high: u64::from(high) << 10 }
        };
        (0..clock.buckets.len()).map(level).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_keeps_each_stretchs_extremes() {
        let (mut clock, mut series) = (Clock::default(), Series::default());
        let value = |tick: u64| (1 + tick / 100 + tick % 7) << 20;
        for tick in 0..4000 {
            if clock.tick(Bucket::default()) {
                series.merge_pairs();
            }
            series.note(clock.current(), value(tick));
        }
        let levels = series.levels(&clock);
        assert_eq!(levels.len(), 63);
        assert_eq!(clock.bucket_of(641), 10);
        assert_eq!(
            levels[10],
            Level { low: (639..704).map(value).min().unwrap(), high: (639..704).map(value).max().unwrap() }
        );
    }
}
