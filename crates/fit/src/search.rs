//! Finds the largest value that fits. Memory is close to linear in most settings, so it is extrapolated.

use std::ffi::{OsStr, OsString};
use std::str::FromStr;

/// A flat start, where the optimizer sets the peak, must not lead to a trial that exhausts the host.
const LARGEST_LEAP: u64 = 64;
/// After this many guesses inside a bracket, every other trial halves it, which bounds their number.
const TRUSTED_GUESSES: usize = 4;
/// Where guessing has failed, as at a jump in fragmentation, a bracket of one part in this is close enough.
const CLOSE_ENOUGH: u64 = 100;

/// `NAME=LOW..HIGH`, with both ends included.
#[derive(Clone)]
pub struct Range {
    pub name: String,
    pub low: u64,
    pub high: u64,
}

impl FromStr for Range {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Range, Self::Err> {
        let parse = || {
            let (name, range) = text.split_once('=')?;
            let (low, high) = range.split_once("..")?;
            let [low, high] = [low, high].map(|number| number.trim().parse::<u32>().ok().map(u64::from));
            Some(Range { name: name.trim().into(), low: low?, high: high? })
        };
        let range = parse().filter(|range| !range.name.is_empty() && range.low <= range.high);
        range.ok_or("give a name and two whole numbers, the lower first, such as batch=1..512")
    }
}

impl Range {
    pub fn placeholder(&self) -> String {
        format!("{{{}}}", self.name)
    }

    pub fn fill(&self, word: &OsStr, value: u64) -> OsString {
        word.to_str().map_or(word.into(), |word| word.replace(&self.placeholder(), &value.to_string()).into())
    }
}

/// A value, and the least memory that the job can do with at it.
type Point = (u64, u64);

pub struct Search {
    low: u64,
    high: u64,
    /// The most that a job can need and still fit.
    room: u64,
    /// In rising order.
    fitting: Vec<Point>,
    smallest_failure: Option<Point>,
    guesses: usize,
}

impl Search {
    pub fn new(range: &Range, room: u64) -> Search {
        Search {
            low: range.low,
            high: range.high,
            room,
            fitting: Vec::new(),
            smallest_failure: None,
            guesses: 0,
        }
    }

    pub fn record(&mut self, value: u64, least_bytes: u64, fits: bool) {
        self.guesses += usize::from(self.smallest_failure.is_some());
        match fits {
            true => self.fitting.push((value, least_bytes)),
            false => self.smallest_failure = Some((value, least_bytes)),
        }
    }

    pub fn largest(&self) -> Option<u64> {
        self.fitting.last().map(|&(value, _)| value)
    }

    /// The value to try, until the answer is known.
    pub fn next_value(&self) -> Option<u64> {
        let Some(&best) = self.fitting.last() else {
            return self.smallest_failure.is_none().then_some(self.low);
        };
        let ceiling = self.smallest_failure.map_or(self.high, |(value, _)| value - 1);
        let guess = match (self.smallest_failure, self.fitting.iter().rev().nth(1)) {
            (None, None) => best.0.saturating_mul((self.room / best.1.max(1)).clamp(2, LARGEST_LEAP)),
            (None, Some(&before)) => {
                // The need can fall for a moment, where a workspace is given up.
                let crossing = self.crossing(before, best).or_else(|| self.crossing(self.fitting[0], best));
                crossing.unwrap_or(u64::MAX).min(best.0 * LARGEST_LEAP)
            }
            (Some(failure), _) => {
                let is_trusted = self.guesses < TRUSTED_GUESSES || self.guesses % 2 == 1;
                let crossing = self.crossing(best, failure).filter(|_| is_trusted && failure.1 > self.room);
                crossing.unwrap_or(best.0.midpoint(failure.0))
            }
        };
        let slack = if self.guesses < TRUSTED_GUESSES { 0 } else { best.0 / CLOSE_ENOUGH };
        (best.0 + slack < ceiling).then(|| guess.clamp(best.0 + 1, ceiling))
    }

    /// Where the line through two points reaches the card's room.
    fn crossing(&self, from: Point, to: Point) -> Option<u64> {
        let rise = u128::from(to.1.checked_sub(from.1)?);
        let run = u128::from(self.room.checked_sub(from.1)?) * u128::from(to.0 - from.0);
        u64::try_from(run.checked_div(rise)?).ok()?.checked_add(from.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOM: u64 = 80_000;

    /// The answer, and the number of trials.
    fn search(range: &str, need: impl Fn(u64) -> u64) -> (Option<u64>, usize) {
        let (mut search, mut trials) = (Search::new(&range.parse().unwrap(), ROOM), 0);
        while let Some(value) = search.next_value() {
            search.record(value, need(value), need(value) <= ROOM);
            trials += 1;
        }
        (search.largest(), trials)
    }

    #[test]
    fn a_linear_need_takes_four_trials() {
        assert_eq!(search("b=1..512", |b| 9000 + 310 * b), (Some(229), 4));
    }

    #[test]
    fn the_ends_of_the_range_are_answers() {
        assert_eq!(search("b=4..512", |b| 80_000 + b), (None, 1));
        assert_eq!(search("b=0..9", |b| 100 + b).0, Some(9));
        assert_eq!(search("b=7..7", |_| 1), (Some(7), 1));
    }

    #[test]
    fn any_rising_need_gives_the_answer_within_a_hundredth_in_bounded_trials() {
        let shapes: [fn(u64) -> u64; 4] = [
            |b| 700 + b * b / 50,
            |b| (600 + 90 * b).max(40_000),
            |b| 1000 * (b / 37),
            |b| if b < 1234 { 5000 } else { 9_000_000 },
        ];
        for need in shapes {
            let (found, trials) = search("b=1..100000", need);
            let (found, exact) = (found.unwrap(), (1..=100_000).rfind(|&b| need(b) <= ROOM).unwrap());
            assert!((found..=found + found / 100).contains(&exact), "{found} for {exact}");
            assert!(trials <= 28, "{trials}");
        }
    }

    #[test]
    fn bad_ranges_are_refused() {
        for text in ["batch", "=1..2", "b=2..1", "b=1..", "b=-1..4", "b=0.5..4"] {
            assert!(text.parse::<Range>().is_err(), "{text}");
        }
    }
}
