//! Which of a job's ranks ran, and which stood for the others. python/vramscope_fit/ranks.py picks them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::notes::Place;

/// The most GPUs that a job can be given, on all its nodes.
pub const MOST_GPUS: u32 = 1024;
/// The GPUs of each node, for a job that has more than the simulated machine can.
pub const USUAL_NODE: u32 = 8;
/// The ranks that run at first. Rank 0 often does more than the others.
pub const FIRST_RANKS: [u32; 2] = [0, 1];

pub struct Layout {
    pub world: u32,
    pub node_size: u32,
    /// The ranks that run, in order, and the simulated GPU of each.
    pub running: Vec<(u32, u32)>,
}

impl Layout {
    pub fn is_whole(&self) -> bool {
        self.running.len() as u32 == self.world
    }

    /// The absent ranks that follow one that runs, and are taken to be like it.
    pub fn absent_after(&self, rank: u32) -> Range<u32> {
        let next = self.running.iter().map(|(other, _)| *other).find(|other| *other > rank);
        rank + 1..next.unwrap_or(self.world)
    }

    /// How many of those share its node, and so would leave on the node's other GPUs what it does.
    pub fn absent_beside(&self, rank: u32) -> u64 {
        let shares_node = |other: &u32| other / self.node_size == rank / self.node_size;
        self.absent_after(rank).filter(shares_node).count() as u64
    }
}

/// The job's comparisons and lookups, by place and column. Their side is python/vramscope_fit/rank_tests.py.
#[derive(Default)]
pub struct RankTests {
    /// Those that rank 1 took to be of the rank, with an absent rank for which the result would be new.
    pub unlike: BTreeMap<(Place, u32), u32>,
    /// Those that rank 0 found to be of something else.
    pub of_other_numbers: BTreeSet<(Place, u32)>,
}

impl RankTests {
    /// The absent ranks that are not like those which ran, each with the line that tells it from them.
    pub fn unlike_ranks(&self) -> impl Iterator<Item = (&Place, u32)> {
        let of_the_rank = self.unlike.iter().filter(|(test, _)| !self.of_other_numbers.contains(test));
        of_the_rank.map(|((place, _), rank)| (place, *rank))
    }
}

pub fn parse_list(text: &str) -> Option<Vec<u32>> {
    text.split(',').map(|number| number.parse().ok()).collect()
}
