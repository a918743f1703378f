//! Which changes are worth making, singly and together.
//!
//! A replay takes milliseconds, and there are thousands of sets of changes. So each change is replayed alone first.
//! That bounds what any set can save and what it must cost, and only the sets that could win are replayed.

use std::collections::{BTreeMap, BTreeSet};

use crate::changes::{Change, Results};
use crate::cost::{self, Cost, Host};
use crate::job::Job;
use crate::room::Room;
use crate::step::{Peak, Step};

/// A change that takes less than this off the peak is not worth its trouble, by itself.
const LEAST_PERCENT_SAVED: u64 = 5;
/// Sets of more changes than this are tried only if no smaller one fits.
const MOST_CHANGES: usize = 4;
/// Times within this ratio count as equal, and the effort then decides.
const TIE: f64 = 1.02;
/// The extra effort of a change for which the user must check that it keeps the results.
const EFFORT_OF_CHECKING: u32 = 3;
/// Such a change counts as this much slower if the job died before its loss. Checkpointing then comes before it.
const PRICE_OF_DOUBT: f64 = 1.35;
/// A smaller slowdown would be worded as none, or as a gain.
const CLEARLY_SLOWER: f64 = 1.1;
/// A search settles for the best set so far once it has replayed this many tensors.
const MOST_TENSORS_REPLAYED: usize = 1_000_000;

/// Changes that are made together, and the peak of tensors that they leave.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// `None` where the recording lacks what the replay needs.
    pub peak: Option<u64>,
    /// `None` also where it lacks the operators.
    pub cost: Option<Cost>,
}

impl Plan {
    /// The worst of its changes' effects.
    pub fn results(&self) -> Results {
        let all = || self.changes.iter().map(|change| change.results());
        let doubtful = || all().find(|&results| results != Results::Kept);
        all().find(|results| results.are_changed()).or_else(doubtful).unwrap_or(Results::Kept)
    }

    /// The slowdown to tell the user, which is the larger of the two hosts'. A lower bound cannot show that a
    /// change costs no time.
    pub fn slowdown(&self) -> Option<f64> {
        let is_lower_bound = self.changes.iter().any(|change| change.may_be_slower_than_replayed());
        let ratio = self.cost.map(|cost| cost.slowdown.max(cost.slowdown_on_slow_host));
        ratio.filter(|&ratio| ratio >= CLEARLY_SLOWER || !is_lower_bound)
    }

    pub fn mistake(&self) -> Option<&Change> {
        self.changes.iter().find(|change| change.mends_mistake())
    }
}

fn worthwhile_peak(need: u64) -> u64 {
    need - need / 100 * LEAST_PERCENT_SAVED
}

/// How far a change departs from what the job's author wanted. It is 0 for one that keeps the results.
fn harm(change: &Change) -> u32 {
    if change.results().are_changed() && !change.mends_mistake() { change.effort().0 } else { 0 }
}

/// For each change in a set: its index among the candidates, and the index of its degree.
type Set = Vec<(usize, usize)>;

/// For each candidate that a search may use, the indices of the degrees that it may use.
type Choices = BTreeMap<usize, Vec<usize>>;

/// What the steps are like with a set of changes made.
#[derive(Clone, Copy, Default)]
struct Replayed {
    peak: u64,
    /// What is live at the moment of the unchanged job's peak.
    at_old_peak: u64,
    seconds: f64,
    seconds_on_slow_host: f64,
    host_bytes: u64,
}

/// A set that fits.
struct Found {
    set: Set,
    slowdown: f64,
    effort: (u32, usize),
}

pub struct Search<'s, 'a> {
    job: &'s Job<'a>,
    steps: &'s [Step<'a>],
    /// The degrees of each change that applies.
    candidates: Vec<Vec<Change>>,
    /// The index of the fullest step, and its peak.
    fullest: Option<(usize, Peak)>,
    replays: BTreeMap<Set, Replayed>,
}

impl<'s, 'a> Search<'s, 'a> {
    pub fn new(job: &'s Job<'a>, steps: &'s [Step<'a>]) -> Self {
        let fullest = steps.iter().map(Step::peak).enumerate().max_by_key(|(_, peak)| peak.bytes);
        let candidates = crate::changes::find_all(job, steps);
        Search { job, steps, candidates, fullest, replays: BTreeMap::new() }
    }

    /// Each change that is worth making alone, in its usual degree. Those that keep the results come first, and then
    /// the fastest.
    pub fn singly(&mut self, need: u64) -> Vec<Plan> {
        let is_whole = self.steps.iter().all(|step| step.backward.is_none() || !step.is_cut);
        let mut plans = Vec::new();
        for index in 0..self.candidates.len() {
            let degree = self.candidates[index].iter().position(|change| change.is_usual()).unwrap_or(0);
            let (set, change) = ([(index, degree)], self.candidates[index][degree].clone());
            let is_replayed = change.can_be_replayed();
            if is_replayed && self.replay(&set).peak >= worthwhile_peak(need) {
                continue;
            }
            let unknown = Plan { changes: vec![change], peak: None, cost: None };
            plans.push(if is_replayed && is_whole { self.plan(&set) } else { unknown });
        }
        plans.sort_by_key(|plan| {
            let percent = plan.slowdown().map_or(u64::MAX, |ratio| (ratio * 100.0).round() as u64);
            (plan.results() != Results::Kept, percent, plan.peak.unwrap_or(u64::MAX))
        });
        plans
    }

    /// The fastest set of changes that fits. One that leaves no slack is the last resort.
    pub fn best(&mut self, room: Room, need: u64) -> Option<Plan> {
        // A job can fail though its tensors would just have fitted, and a change must then still save something.
        let limits = [room.with_slack(), room.for_tensors()]
            .map(|it| if need > it { it } else { worthwhile_peak(need) });
        limits.into_iter().find_map(|limit| self.fastest(limit, &|_| true, &[]))
    }

    /// The fastest set of admitted degrees that lowers the peak of tensors to `limit`, and is none of `rejected`. It has
    /// no more of any change than is needed. Sets that keep the results come first, and then those that change them least.
    pub fn fastest(
        &mut self,
        limit: u64,
        admit: &dyn Fn(&Change) -> bool,
        rejected: &[Vec<Change>],
    ) -> Option<Plan> {
        let limit = limit.min(self.replay(&[]).peak.checked_sub(1)?);
        let harms: BTreeSet<u32> = self.candidates.iter().flatten().map(harm).collect();
        let set = harms.into_iter().find_map(|most| {
            let choices = self.choices(&|change| harm(change) <= most && admit(change));
            self.fastest_of(&choices, limit, rejected)
        })?;
        Some(self.plan(&set))
    }

    /// The admitted set with the lowest peak, without the changes that add nothing to it.
    pub fn lowest(&mut self, admit: &dyn Fn(&Change) -> bool) -> Option<Plan> {
        let choices = self.choices(admit);
        let set = self.lowest_of(&choices);
        let peak = self.replay(&set).peak;
        let set = self.mildest(set, &choices, peak, 0);
        (!set.is_empty()).then(|| self.plan(&set))
    }

    fn choices(&self, admit: &dyn Fn(&Change) -> bool) -> Choices {
        let admitted = |degrees: &Vec<Change>| -> Vec<usize> {
            (0..degrees.len()).filter(|&at| degrees[at].can_be_replayed() && admit(&degrees[at])).collect()
        };
        self.candidates.iter().map(admitted).enumerate().filter(|(_, degrees)| !degrees.is_empty()).collect()
    }

    fn fastest_of(&mut self, choices: &Choices, limit: u64, rejected: &[Vec<Change>]) -> Option<Set> {
        let tensors: usize = self.steps.iter().map(|step| step.tensors.len()).sum();
        let last_replay = self.replays.len() + 2 * choices.len() + MOST_TENSORS_REPLAYED / tensors.max(1);
        let (mut found, mut lowest) = (Vec::<Found>::new(), None);
        for (least_slowdown, set) in self.promising_sets(choices, limit) {
            if let Some(best) = winner(&found) {
                if least_slowdown > best.slowdown * TIE || self.replays.len() > last_replay {
                    break;
                }
                if least_slowdown * TIE > best.slowdown && self.effort(&set) > best.effort {
                    continue;
                }
            }
            if self.replay(&set).peak <= limit {
                found.extend(self.degrees_that_fit(&set, choices, limit, rejected));
            } else if found.is_empty() {
                // If all the changes together are not enough, no smaller set is.
                let all = lowest.get_or_insert_with(|| self.lowest_of(choices)).clone();
                if self.replay(&all).peak > limit {
                    return None;
                }
                if self.replays.len() > last_replay {
                    break;
                }
            }
        }
        if found.is_empty() {
            let all = lowest.unwrap_or_else(|| self.lowest_of(choices));
            if self.replay(&all).peak <= limit {
                let needed = self.without_needless(all, limit);
                found = self.degrees_that_fit(&needed, choices, limit, rejected);
            }
        }
        winner(&found).map(|best| best.set.clone())
    }

    /// The small sets that could save enough, at their fullest, each after the least slowdown that it could have.
    fn promising_sets(&mut self, choices: &Choices, limit: u64) -> Vec<(f64, Set)> {
        let old_peak = self.replay(&[]).peak;
        let mut sets = vec![(1.0, 0, Set::new())];
        for (&index, degrees) in choices {
            let (mildest, fullest) = ((index, degrees[0]), (index, degrees[degrees.len() - 1]));
            let added_time = self.slowdown(&[mildest]) - 1.0;
            let saved = old_peak.saturating_sub(self.replay(&[fullest]).at_old_peak);
            let open = sets.iter().filter(|(.., set)| set.len() < MOST_CHANGES && self.goes_with(set, index));
            let grown: Vec<_> = open
                .map(|(time, sum, set)| (time + added_time, sum + saved, [set, &[fullest][..]].concat()))
                .collect();
            sets.extend(grown);
        }
        sets.retain(|&(_, saved, _)| old_peak.saturating_sub(saved) <= limit);
        sets.sort_by(|one, other| one.0.total_cmp(&other.0).then(one.2.len().cmp(&other.2.len())));
        sets.into_iter().map(|(slowdown, _, set)| (slowdown, set)).collect()
    }

    /// The ways to make a set that fits milder. One change can make up for another, so each is tried as the first.
    fn degrees_that_fit(
        &mut self,
        set: &Set,
        choices: &Choices,
        limit: u64,
        rejected: &[Vec<Change>],
    ) -> Vec<Found> {
        let mut sets = BTreeSet::new();
        for first in 0..set.len() {
            let mildest = self.mildest(set.clone(), choices, limit, first);
            sets.insert(self.without_needless(mildest, limit));
        }
        let (mut sets, mut found) = (Vec::from_iter(sets), Vec::new());
        while let Some(set) = sets.pop() {
            let is_this = |changes: &Vec<Change>| {
                changes.len() == set.len() && self.changes(&set).all(|change| changes.contains(change))
            };
            if rejected.iter().any(is_this) {
                sets.extend(one_degree_further(&set, choices));
            } else if self.replay(&set).peak <= limit {
                found.push(Found { slowdown: self.slowdown(&set), effort: self.effort(&set), set });
            }
        }
        found
    }

    /// The same changes, with no more of each than is needed to stay within `limit`.
    fn mildest(&mut self, mut set: Set, choices: &Choices, limit: u64, first: usize) -> Set {
        for at in (first..set.len()).chain(0..first) {
            let degrees = &choices[&set[at].0];
            let too_mild = degrees[..degrees.len() - 1].partition_point(|&degree| {
                set[at].1 = degree;
                self.replay(&set).peak > limit
            });
            set[at].1 = degrees[too_mild];
        }
        set
    }

    /// Leaves out each change that the others do without. The most harmful go first, and then the slowest.
    fn without_needless(&mut self, mut set: Set, limit: u64) -> Set {
        let mut members = set.clone();
        members.sort_by_cached_key(|&(index, degree)| {
            let percent = (self.slowdown(&[(index, degree)]) * 100.0) as u64;
            std::cmp::Reverse((harm(&self.candidates[index][degree]), percent))
        });
        for member in members {
            let others: Set = set.iter().copied().filter(|&other| other != member).collect();
            if self.replay(&others).peak <= limit {
                set = others;
            }
        }
        set
    }

    /// Every change at its fullest, but for those that exclude a better one or do not lower the peak.
    fn lowest_of(&mut self, choices: &Choices) -> Set {
        let mut sets = vec![Set::new()];
        for (&index, degrees) in choices {
            let member = (index, degrees[degrees.len() - 1]);
            let mut grown = BTreeSet::new();
            for set in sets {
                let kept = set.iter().copied().filter(|&old| self.goes_with(&[old], index));
                grown.insert(kept.chain([member]).collect());
                grown.extend((!self.goes_with(&set, index)).then_some(set));
            }
            sets = grown.into_iter().collect();
        }
        let set = sets.into_iter().min_by_key(|set| self.replay(set).peak).unwrap_or_default();
        let peak = self.replay(&set).peak;
        self.without_needless(set, peak)
    }

    fn goes_with(&self, set: &[(usize, usize)], index: usize) -> bool {
        let new = &self.candidates[index][0];
        self.changes(set).all(|old| !old.excludes(new) && !new.excludes(old))
    }

    /// Mending a mistake takes no effort. Of two sets that take the same, the one with fewer changes is easier.
    fn effort(&self, set: &[(usize, usize)]) -> (u32, usize) {
        let effort = |change: &Change| match change.results() {
            _ if change.mends_mistake() => 0,
            results if results.are_in_doubt() => change.effort().0 + EFFORT_OF_CHECKING,
            _ => change.effort().0,
        };
        (self.changes(set).map(effort).sum(), set.len())
    }

    /// As sets are ranked. The time that it takes to mend a mistake does not count. Where no time is known, all are equal.
    fn slowdown(&mut self, set: &[(usize, usize)]) -> f64 {
        let mends = |&(index, degree): &(usize, usize)| self.candidates[index][degree].mends_mistake();
        let mended: Set = set.iter().copied().filter(mends).collect();
        let before = self.replay(&[]).seconds.max(self.replay(&mended).seconds);
        let after = self.replay(set).seconds;
        let is_doubtful = self.job.loss_is_unseen && self.changes(set).any(|it| it.results().are_in_doubt());
        let ratio = if before > 0.0 { after / before } else { 1.0 };
        if is_doubtful { ratio * PRICE_OF_DOUBT } else { ratio }
    }

    fn plan(&mut self, set: &[(usize, usize)]) -> Plan {
        let (before, after) = (self.replay(&[]), self.replay(set));
        let cost =
            (self.job.is_on_gpu && self.job.operators_are_seen && before.seconds > 0.0).then(|| Cost {
                slowdown: after.seconds / before.seconds,
                slowdown_on_slow_host: after.seconds_on_slow_host / before.seconds_on_slow_host,
                host_bytes: after.host_bytes,
            });
        Plan { changes: self.changes(set).cloned().collect(), peak: Some(after.peak), cost }
    }

    fn changes(&self, set: &[(usize, usize)]) -> impl Iterator<Item = &Change> {
        set.iter().map(|&(index, degree)| &self.candidates[index][degree])
    }

    fn replay(&mut self, set: &[(usize, usize)]) -> Replayed {
        if let Some(&replayed) = self.replays.get(set) {
            return replayed;
        }
        let mut replayed = Replayed::default();
        for (index, step) in self.steps.iter().enumerate() {
            let mut step = step.clone();
            self.changes(set).for_each(|change| change.replay(self.job, &mut step));
            replayed.peak = replayed.peak.max(step.peak().bytes);
            replayed.host_bytes = replayed.host_bytes.max(step.host_bytes);
            if step.is_timed {
                replayed.seconds += cost::seconds(self.job, &step, Host::Fast);
                replayed.seconds_on_slow_host += cost::seconds(self.job, &step, Host::Slow);
            }
            if let Some((_, old)) = self.fullest.filter(|&(fullest, _)| fullest == index) {
                replayed.at_old_peak = step.small + step.bytes(|tensor| tensor.is_live_at(old.at));
            }
        }
        self.replays.insert(set.to_vec(), replayed);
        replayed
    }
}

/// The easiest of those that are about as fast as the fastest.
fn winner(found: &[Found]) -> Option<&Found> {
    let fastest = found.iter().map(|it| it.slowdown).reduce(f64::min)?;
    let tied = found.iter().filter(|it| it.slowdown <= fastest * TIE);
    tied.min_by(|one, other| one.effort.cmp(&other.effort).then(one.slowdown.total_cmp(&other.slowdown)))
}

fn one_degree_further(set: &Set, choices: &Choices) -> Vec<Set> {
    let further = |at: usize| {
        let (index, degree) = set[at];
        let mut set = set.clone();
        set[at].1 = choices[&index].iter().copied().find(|&next| next > degree)?;
        Some(set)
    };
    (0..set.len()).filter_map(further).collect()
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

    fn parts(plan: &Plan) -> Option<u64> {
        match &plan.changes[..] {
            [Change::SmallerBatch(change)] => Some(change.parts),
            _ => None,
        }
    }

    #[test]
    fn moving_a_line_beats_changes_that_save_more() {
        let (job, mut steps) = Network { clears_late: true, ranks: 2, ..Network::default() }.build();
        // This puts the peak, 68, in the forward pass.
        steps[0].add([tensor("mul", &[16, 512, 512], 150, 151)]);
        let (mut search, room) = (Search::new(&job, &steps), room(65));
        let plan = search.best(room, 68 * UNIT).unwrap();
        assert_eq!(plan.changes[0].name(), "clear-gradients");
        assert!(search.singly(68 * UNIT).iter().any(|other| other.peak < plan.peak));
    }

    #[test]
    fn the_batch_is_cut_no_further_than_it_must_be_unless_that_was_rejected() {
        let (job, steps) = Network { has_blocks: false, batch: 96, ..Network::default() }.build();
        let mut search = Search::new(&job, &steps);
        let is_batch = |change: &Change| matches!(change, Change::SmallerBatch(_));
        let first = search.fastest(30 * UNIT, &is_batch, &[]).unwrap();
        let second = search.fastest(30 * UNIT, &is_batch, std::slice::from_ref(&first.changes)).unwrap();
        assert_eq!([parts(&first), parts(&second)], [Some(3), Some(4)]);
        assert!(first.cost.unwrap().slowdown < second.cost.unwrap().slowdown);
        let smallest = search.lowest(&is_batch).unwrap();
        assert!(smallest.slowdown().unwrap() > 1.5 * smallest.cost.unwrap().slowdown);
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
    fn no_pair_of_degrees_that_keeps_the_results_is_faster_than_the_plan() {
        let (job, steps) = Network { clears_late: true, ..Network::default() }.build();
        let mut search = Search::new(&job, &steps);
        let keeps = |change: &Change| change.results() == Results::Kept;
        let choices = search.choices(&keeps);
        let members = choices.iter().flat_map(|(&index, all)| all.iter().map(move |&degree| (index, degree)));
        let members: Set = members.collect();
        for limit in (20..52).step_by(4).map(|units| units * UNIT) {
            let slowdown = search.fastest(limit, &keeps, &[]).unwrap().cost.unwrap().slowdown;
            for pair in members.iter().flat_map(|&one| members.iter().map(move |&other| vec![one, other])) {
                let is_valid = pair[0].0 < pair[1].0 && search.goes_with(&pair[..1], pair[1].0);
                if is_valid && search.replay(&pair).peak <= limit {
                    let needed = search.without_needless(pair, limit);
                    assert!(slowdown <= search.slowdown(&needed) * TIE, "{needed:?} within {limit}");
                }
            }
        }
    }

    #[test]
    fn quantising_is_never_said_to_cost_no_time() {
        let (job, steps) = Network { defined_in: "transformers.models.some", ..Network::default() }.build();
        let is_qlora = |change: &Change| matches!(change, Change::Qlora(_));
        let plan = Search::new(&job, &steps).lowest(&is_qlora).unwrap();
        let stated = |slowdown| {
            Plan {
                cost: Some(Cost { slowdown, slowdown_on_slow_host: slowdown, host_bytes: 0 }),
                ..plan.clone()
            }
            .slowdown()
        };
        assert_eq!([0.5, 1.0, 1.6].map(stated), [None, None, Some(1.6)]);
    }

    #[test]
    fn tensors_on_the_host_are_not_offloaded_and_have_no_cost() {
        let (job, steps) = Network::default().build();
        let job = Job { is_on_gpu: false, ..job };
        let plans = Search::new(&job, &steps).singly(52 * UNIT);
        assert!(!plans.is_empty());
        assert!(plans.iter().all(|plan| plan.cost.is_none() && !plan.changes[0].name().contains("offload")));
    }

    #[test]
    fn the_lowest_peak_is_the_least_limit_that_has_a_plan() {
        let (job, steps) = Network::default().build();
        let mut search = Search::new(&job, &steps);
        let lowest = search.lowest(&|_| true).unwrap().peak.unwrap();
        assert!(search.fastest(lowest, &|_| true, &[]).is_some());
        assert_eq!(search.fastest(lowest - 1, &|_| true, &[]), None);
        assert_eq!(search.lowest(&|_| false), None);
    }
}
