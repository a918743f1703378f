//! One rank needs much more memory than its peers.
//!
//! The job fits only if its heaviest rank does. The usual causes are batches split by length, and work
//! that only rank 0 does.
//!
//! ```python
//! mine = by_length[rank * n:(rank + 1) * n]  # the last rank gets all the long ones
//! mine = by_length[rank::world_size]
//! ```
//!
//! It is reported when a rank's live tensors are half as much again as its peers' for much of the run,
//! or repeatedly double, and no other finding explains it. A single high peak, such as saving a
//! checkpoint, is a note. Ranks that run different modules, as a pipeline's stages do, are not peers. Nor are
//! a learner and its actors, which run no backward pass.

use std::collections::{BTreeMap, BTreeSet};

use vramscope_ledger::{Heap, Place, Process, Routine};
use vramscope_libraries::Purpose;
use vramscope_report::{Kind, Percent, Role, Severity};

use super::Evidence;
use crate::case::{Case, alarm_if};
use crate::finding::Finding;
use crate::holders::held_by;
use crate::lines::{Label, Line, in_order};
use crate::thresholds::WORTH_AN_ALARM;

/// The heavy rank's peak, and its usual level, are at least this many times a typical peer's.
const HEAVIER: f64 = 1.5;
/// Its usual level is the one that it stays under for this share of the run.
const USUALLY: f64 = 0.8;
/// Or, on so many occasions, it needs so many times a peer's peak.
const SPIKES: usize = 2;
const SPIKE_HEIGHT: u64 = 2;
/// Something that is this much of the excess explains it.
const EXPLAINING: Percent = Percent(33.3);
const WORTH_A_LINE: Percent = Percent(10.0);
/// A peer is comparable if it has made this share of the heavy rank's allocations, or a few over half as long.
const COMPARABLE_WORK: Percent = Percent(10.0);
const A_FEW_ALLOCATIONS: u64 = 4;
const COMPARABLE_TIME: f64 = 0.5;
const LEAST_USUAL_EXCESS: u64 = WORTH_AN_ALARM / 2;

pub struct RankImbalance<'a> {
    pub heavy: Rank<'a>,
    /// The median of its peers.
    pub typical: Rank<'a>,
    pub peers: usize,
    pub excess: Excess,
}

/// What the heavy rank has more of.
pub enum Excess {
    /// Parameters, buffers or optimizer state.
    Weights,
    /// Tensors from lines that its peers run too.
    Inputs,
    /// Tensors from a line that only it runs.
    OwnWork,
}

#[derive(Clone, Copy)]
pub struct Rank<'a> {
    pub case: &'a Case<'a>,
    pub process: &'a Process,
    pub heap: &'a Heap,
}

/// Which modules a rank runs.
struct Work<'a> {
    is_a_stage: bool,
    trains: bool,
    classes: BTreeSet<&'a str>,
    /// The lines that call its models.
    callers: BTreeSet<Place<'a>>,
}

impl<'a> Work<'a> {
    fn of(Rank { case, process, heap }: &Rank<'a>) -> Work<'a> {
        let code = &case.ledger.code;
        let calls =
            heap.sites.iter().filter_map(|site| site.call).filter(|it| it.routine == Routine::Forward);
        Work {
            is_a_stage: heap.sites.iter().any(|site| code.passes_through(site.stack, Purpose::Pipeline)),
            trains: process.backwards > 0,
            classes: process.operations.modules.iter().map(|module| module.class.as_str()).collect(),
            callers: calls.filter_map(|call| code.blame(call.caller)).collect(),
        }
    }

    /// A rank that does all that another does, and more, is still its peer. A parameter server, which runs no
    /// module, is no peer of its workers.
    fn is_like(&self, other: &Work<'a>) -> bool {
        fn nest<T: Ord>(one: &BTreeSet<T>, other: &BTreeSet<T>) -> bool {
            one.is_subset(other) || other.is_subset(one)
        }
        !self.is_a_stage
            && self.trains == other.trains
            && self.callers.is_empty() == other.callers.is_empty()
            && nest(&self.classes, &other.classes)
            && nest(&self.callers, &other.callers)
    }
}

/// `found` holds the job's other findings.
pub(crate) fn check<'a>(cases: &'a [Case<'a>], found: &[Finding]) -> Option<Finding<'a>> {
    let mut ranks = Vec::new();
    for case in cases {
        for process in case
            .ledger
            .processes
            .iter()
            .filter(|process| case.ledger.rank_of(process).is_some() && process.dropped == 0)
        {
            let heaps = process.heaps.iter().filter(|heap| heap.is_tensors() && heap.peak > 0);
            let main = heaps.max_by_key(|heap| (heap.peak_reserved > 0, heap.allocations));
            ranks.extend(main.map(|heap| Rank { case, process, heap }));
        }
    }
    ranks.sort_by_key(|rank| rank.heap.peak);
    let (heavy, others) = ranks.split_last()?;
    let work = Work::of(heavy);
    let peers: Vec<&Rank> = others.iter().filter(|other| work.is_like(&Work::of(other))).collect();
    let typical = *peers.get(peers.len().checked_sub(1)? / 2)?;
    let (excess, device) = (heavy.heap.peak - typical.heap.peak, heavy.case.device(heavy.heap));
    let mut alarms = found.iter().filter(|finding| finding.is_alarm() && finding.concerns(heavy.process));
    let is_explained =
        alarms.any(|it| it.kind() != Kind::StrayContext && it.bytes >= Some(EXPLAINING.of(excess)));
    // A rank that has only just started, or died early, is no measure of the others.
    let at_work = |rank: &Rank| {
        rank.process.ended.unwrap_or(rank.case.ledger.now).seconds_since(
            rank.process.clock.buckets.first().map_or(rank.process.started, |first| first.time),
        )
    };
    let is_comparable = COMPARABLE_WORK.is_reached(typical.process.clock.ticks, heavy.process.clock.ticks)
        || (typical.process.clock.ticks >= A_FEW_ALLOCATIONS
            && at_work(typical) >= at_work(heavy) * COMPARABLE_TIME);
    if excess < WORTH_AN_ALARM
        || (heavy.heap.peak as f64) < typical.heap.peak as f64 * HEAVIER
        || is_explained
        || !is_comparable
    {
        return None;
    }
    let (heavy_lines, typical_lines) = (lines(heavy), lines(typical));
    let usual = |place: &Place| typical_lines.get(place).map_or(0, |&(bytes, _)| bytes);
    let mut differences: Vec<_> = heavy_lines
        .iter()
        .map(|(place, &(bytes, stack))| (bytes.saturating_sub(usual(place)), *place, bytes, stack))
        .collect();
    differences.sort_by_key(|&(difference, ..)| std::cmp::Reverse(difference));
    differences.retain(|&(difference, ..)| WORTH_A_LINE.is_reached(difference, excess));
    let peers_run_it = differences.first().is_some_and(|(_, place, ..)| {
        typical.heap.sites.iter().any(|site| typical.case.ledger.code.blame(site.stack) == Some(*place))
    });
    let weights = |rank: &Rank| {
        let accounts = rank.heap.accounts_at_peak().into_iter();
        accounts
            .filter(|account| matches!(account.role, Role::Parameter | Role::Buffer | Role::OptimizerState))
            .map(|account| account.bytes)
            .sum::<u64>()
    };
    let source = match peers_run_it {
        _ if EXPLAINING.is_reached(weights(heavy).saturating_sub(weights(typical)), excess) => {
            Excess::Weights
        }
        true => Excess::Inputs,
        false => Excess::OwnWork,
    };
    let at_line = |&(_, place, bytes, _): &(u64, Place<'a>, u64, _)| {
        let sizes = [(heavy, bytes), (typical, usual(&place))];
        Some(Line::at(place, Label::Differs(sizes.map(|(rank, bytes)| ((rank.case, rank.process), bytes)))))
    };
    let sites_on = |stack| heavy.heap.sites.iter().filter(move |site| site.stack == stack);
    let holder =
        differences.iter().flat_map(|&(.., stack)| sites_on(stack)).find_map(|site| site.holders.first());
    let caller = differences.first().and_then(|&(.., stack)| Line::caller(heavy.case, stack));
    let is_habitual = usual_level(heavy)
        >= (usual_level(typical) as f64 * HEAVIER) as u64 + LEAST_USUAL_EXCESS
        || rises_above(heavy, typical.heap.peak * SPIKE_HEIGHT + WORTH_AN_ALARM) >= SPIKES;
    let evidence = RankImbalance { heavy: *heavy, typical: *typical, peers: peers.len(), excess: source };
    let severity = alarm_if(is_habitual, excess, Severity::Warning);
    Some(Finding {
        bytes: Some(excess),
        holder: holder.map(|holder| held_by(heavy.case, holder)),
        lines: in_order(differences.iter().take(2).map(at_line).chain([caller])),
        processes: vec![heavy.process],
        ..Finding::new(heavy.case, Evidence::RankImbalance(evidence), severity, device)
    })
}

fn usual_level(rank: &Rank) -> u64 {
    let mut highs: Vec<u64> =
        rank.heap.series.levels(&rank.process.clock).iter().map(|level| level.high).collect();
    highs.sort();
    highs.get((highs.len() as f64 * USUALLY) as usize).copied().unwrap_or(rank.heap.live)
}

/// On how many separate occasions it needed more than `bytes`.
fn rises_above(rank: &Rank, bytes: u64) -> usize {
    let levels = rank.heap.series.levels(&rank.process.clock);
    levels.windows(2).filter(|pair| pair[0].high <= bytes && pair[1].high > bytes).count()
}

fn lines<'a>(rank: &Rank<'a>) -> BTreeMap<Place<'a>, (u64, vramscope_ledger::Stack)> {
    let mut lines = BTreeMap::new();
    for account in rank.heap.accounts_at_peak() {
        let stack = rank.heap.sites[account.site as usize].stack;
        if let Some(place) = rank.case.ledger.code.blame(stack) {
            lines.entry(place).or_insert((0, stack)).0 += account.bytes;
        }
    }
    lines
}
