//! Which changes are worth making, singly and together.

use std::collections::BTreeMap;

use crate::changes::{Change, Results};
use crate::job::Job;
use crate::room::Room;
use crate::step::{self, Step};

/// A change that takes less than this off the peak is not worth its trouble, by itself.
const LEAST_PERCENT_SAVED: u64 = 5;
const MOST_CHANGES: usize = 4;
/// The extra effort of a change for which the user must check that it keeps the results.
const EFFORT_OF_CHECKING: u32 = 3;

/// Changes that are made together, and the peak of tensors that they leave.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// `None` where the recording lacks what the replay needs.
    pub peak: Option<u64>,
}

impl Plan {
    /// The worst of its changes' effects.
    pub fn results(&self) -> Results {
        let all = || self.changes.iter().map(|change| change.results());
        let doubtful = || all().find(|&results| results != Results::Kept);
        all().find(|results| results.are_changed()).or_else(doubtful).unwrap_or(Results::Kept)
    }

    pub fn mistake(&self) -> Option<&Change> {
        self.changes.iter().find(|change| change.mends_mistake())
    }
}

fn worthwhile_peak(need: u64) -> u64 {
    need - need / 100 * LEAST_PERCENT_SAVED
}

/// For each change in a set: its index among the candidates, and the index of its degree.
type Set = Vec<(usize, usize)>;

pub struct Search<'s, 'a> {
    job: &'s Job<'a>,
    steps: &'s [Step<'a>],
    /// The degrees of each change that applies.
    candidates: Vec<Vec<Change>>,
    peaks: BTreeMap<Set, u64>,
}

impl<'s, 'a> Search<'s, 'a> {
    pub fn new(job: &'s Job<'a>, steps: &'s [Step<'a>]) -> Self {
        Search { job, steps, candidates: crate::changes::find_all(job, steps), peaks: BTreeMap::new() }
    }

    /// Each change that is worth making alone, at its mildest. Those that keep the results come first, and then
    /// those with the lowest peak.
    pub fn singly(&mut self, need: u64) -> Vec<Plan> {
        let is_whole = self.steps.iter().all(|step| step.backward.is_none() || !step.is_cut);
        let mut plans = Vec::new();
        for index in 0..self.candidates.len() {
            let change = self.candidates[index][0].clone();
            let peak = change.can_be_replayed().then(|| self.peak(&[(index, 0)]));
            if peak.is_none_or(|peak| peak < worthwhile_peak(need)) {
                plans.push(Plan { changes: vec![change], peak: peak.filter(|_| is_whole) });
            }
        }
        plans.sort_by_key(|plan| (plan.results() != Results::Kept, plan.peak.unwrap_or(u64::MAX)));
        plans
    }

    /// The least troublesome set of changes that fits. One that leaves no slack is the last resort.
    pub fn best(&mut self, room: Room, need: u64) -> Option<Plan> {
        let mut sets = self.compatible_sets();
        sets.sort_by_cached_key(|set| self.cost(set));
        // A job can fail though its tensors would just have fitted, and a change must then still save something.
        let limits = [room.with_slack(), room.for_tensors()]
            .map(|it| if need > it { it } else { worthwhile_peak(need) });
        let set = limits.into_iter().find_map(|limit| self.cheapest(&sets, limit))?;
        Some(Plan { peak: Some(self.peak(&set)), changes: self.changes(&set).cloned().collect() })
    }

    /// `sets` are at their mildest, in order of cost. Of two that cost the same, the one with the lower peak wins.
    fn cheapest(&mut self, sets: &[Set], limit: u64) -> Option<Set> {
        let mut best = None;
        for set in sets {
            if best.as_ref().is_some_and(|(cost, _, _)| *cost < self.cost(set)) {
                break;
            }
            if let Some(set) = self.mildest_within(set, limit) {
                let found = (self.cost(&set), self.peak(&set), set);
                best = best.into_iter().chain([found]).min();
            }
        }
        best.map(|(_, _, set)| set)
    }

    /// The same changes, with no more of each than is needed to stay within `limit`.
    fn mildest_within(&mut self, set: &Set, limit: u64) -> Option<Set> {
        let mut set: Set = set.iter().map(|&(index, _)| (index, self.candidates[index].len() - 1)).collect();
        if self.peak(&set) > limit {
            return None;
        }
        for at in 0..set.len() {
            let milder: Vec<usize> = (0..set[at].1).collect();
            set[at].1 = milder.partition_point(|&degree| {
                set[at].1 = degree;
                self.peak(&set) > limit
            });
        }
        Some(set)
    }

    fn compatible_sets(&self) -> Vec<Set> {
        let mut sets = vec![Set::new()];
        for (index, degrees) in self.candidates.iter().enumerate().filter(|(_, it)| it[0].can_be_replayed()) {
            let new = &degrees[0];
            let admits = |set: &&Set| {
                set.len() < MOST_CHANGES
                    && self.changes(set).all(|old| !old.excludes(new) && !new.excludes(old))
            };
            let grown: Vec<Set> =
                sets.iter().filter(admits).map(|set| [set, &[(index, 0)][..]].concat()).collect();
            sets.extend(grown);
        }
        sets.split_off(1)
    }

    /// Keeping the results comes before any effort. Mending a mistake costs nothing.
    fn cost(&self, set: &[(usize, usize)]) -> (bool, u32, usize) {
        let sacrifices = || self.changes(set).filter(|change| !change.mends_mistake());
        let effort = |change: &Change| match change.results() {
            Results::KeptIfSamplesAreIndependent => change.effort().0 + EFFORT_OF_CHECKING,
            Results::Kept | Results::Changed(_) => change.effort().0,
        };
        (sacrifices().any(|change| change.results().are_changed()), sacrifices().map(effort).sum(), set.len())
    }

    fn changes(&self, set: &[(usize, usize)]) -> impl Iterator<Item = &Change> {
        set.iter().map(|&(index, degree)| &self.candidates[index][degree])
    }

    fn peak(&mut self, set: &[(usize, usize)]) -> u64 {
        if let Some(&peak) = self.peaks.get(set) {
            return peak;
        }
        let mut steps = self.steps.to_vec();
        for step in &mut steps {
            self.changes(set).for_each(|change| change.replay(self.job, step));
        }
        *self.peaks.entry(set.to_vec()).or_insert(step::highest(&steps))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Network, UNIT, tensor};

    fn room(units: u64) -> Room {
        Room { slack: 0, ..Room::at_failure(units * UNIT, units * UNIT) }
    }

    fn best(network: Network, units: u64) -> Option<Vec<Change>> {
        let (job, steps) = network.build();
        let room = room(units);
        Search::new(&job, &steps).best(room, u64::MAX).map(|plan| plan.changes)
    }

    #[test]
    fn moving_a_line_beats_changes_that_save_more() {
        let (job, mut steps) = Network { clears_late: true, ranks: 2, ..Network::default() }.build();
        // This puts the peak, 68, in the forward pass.
        steps[0].add([tensor("mul", &[16, 512, 512], 150, 151)]);
        let (mut search, room) = (Search::new(&job, &steps), room(65));
        assert_ne!(search.singly(68 * UNIT)[0].changes[0].name(), "clear-gradients");
        assert_eq!(search.best(room, 68 * UNIT).unwrap().changes[0].name(), "clear-gradients");
    }

    #[test]
    fn the_batch_is_cut_no_further_than_it_must_be() {
        let network = || Network { has_blocks: false, batch: 96, ..Network::default() };
        let (job, steps) = network().build();
        let mut search = Search::new(&job, &steps);
        let index = search.candidates.iter().position(|it| matches!(it[0], Change::SmallerBatch(_))).unwrap();
        let with_a_third = search.peak(&[(index, 1)]).div_ceil(UNIT);
        let changes = best(network(), with_a_third).unwrap();
        assert!(matches!(&changes[..], [Change::SmallerBatch(change)] if change.parts == 3), "{changes:?}");
    }

    #[test]
    fn changes_are_combined_before_the_results_are_given_up() {
        let network = || Network { batch: 128, ..Network::default() };
        let plans = (1..network().peak()).rev().filter_map(|units| best(network(), units));
        let changed: Vec<(bool, usize)> = plans
            .map(|plan| (plan.iter().any(|change| change.results().are_changed()), plan.len()))
            .collect();
        assert!(changed.is_sorted_by_key(|&(are_changed, _)| are_changed));
        assert!(changed.contains(&(false, 2)) && changed.last().unwrap().0, "{changed:?}");
    }

    #[test]
    fn there_is_no_plan_where_nothing_is_enough() {
        assert_eq!(best(Network::default(), 1), None);
    }
}
