//! Checks hosts' clocks against each other. Ranks that exchange gradients take each step together, so
//! where two hosts put the same steps at different times, the difference is their clocks'.

use crate::{Bucket, Ledger, Process};
use vramscope_terms::Role;

use crate::nodes::started;

const FEWEST_SAMPLES: usize = 4;
/// Ranks may drift apart by a few backward passes while they accumulate gradients.
const PASSES_OF_DOUBT: f64 = 4.0;
const SECONDS_OF_DOUBT: f64 = 1.0;

/// By how many seconds `other`'s clock is ahead of `reference`'s, where their steps show it beyond doubt.
pub(crate) fn skew(reference: &Ledger, other: &Ledger) -> Option<f64> {
    let (ours, theirs) = (synchronised(reference)?, synchronised(other)?);
    // Pipeline stages, and nodes that joined later, count differently.
    if ours.backwards.abs_diff(theirs.backwards) > 1 + ours.backwards / 100 {
        return None;
    }
    let (ours, theirs) = (in_training(ours), in_training(theirs));
    let (first, last) = (ours.first()?, ours.last()?);
    let pass =
        last.time.seconds_since(first.time) / last.backwards.saturating_sub(first.backwards).max(1) as f64;
    let difference = |bucket: &Bucket| {
        Some(started(other) + bucket.time.seconds() - started(reference) - time_of(&ours, bucket.backwards)?)
    };
    let mut differences: Vec<f64> = theirs.iter().filter_map(difference).collect();
    if differences.len() < FEWEST_SAMPLES {
        return None;
    }
    differences.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| differences[differences.len() * quarter / 4]);
    (median.abs() > SECONDS_OF_DOUBT.max(PASSES_OF_DOUBT * pass).max(4.0 * (high - low))).then_some(median)
}

fn synchronised(ledger: &Ledger) -> Option<&Process> {
    let communicates = |process: &&Process| {
        process.heaps.iter().flat_map(|heap| &heap.sites).any(|site| site.role == Role::Communication)
    };
    ledger.processes.iter().filter(communicates).max_by_key(|process| process.backwards)
}

fn in_training(process: &Process) -> Vec<Bucket> {
    let buckets = process.clock.buckets.iter().copied();
    buckets.filter(|bucket| (1..process.backwards).contains(&bucket.backwards)).collect()
}

fn time_of(buckets: &[Bucket], backwards: u64) -> Option<f64> {
    let pair = buckets.windows(2).find(|pair| (pair[0].backwards..pair[1].backwards).contains(&backwards))?;
    let share = (backwards - pair[0].backwards) as f64 / (pair[1].backwards - pair[0].backwards) as f64;
    Some(pair[0].time.seconds() + share * pair[1].time.seconds_since(pair[0].time))
}
