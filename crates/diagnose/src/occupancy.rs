//! The one classifier of failed allocations. A recording, a snapshot and a log each say what they know of
//! the card at that moment, and get the same verdict from the same figures.

use crate::thresholds::{is_half_or_more, is_most};
pub use vramscope_report::LARGEST_CONTEXT;
use vramscope_report::{GIB, Kind, MIB};

/// A GiB figure with two decimals is good to half of this, so a difference of two is good to this.
pub const ROUNDING: u64 = 11 * MIB;
/// No context, with its kernels loaded, is smaller than this.
pub const SMALLEST_CONTEXT: u64 = 64 * MIB;
/// What a process must be allowed for its own context, where that was not measured.
const USUAL_CONTEXT: u64 = 300 * MIB;
/// The allocator asks the driver for up to this much more than the tensor needs.
pub const SEGMENT_ROUNDING: u64 = 32 * MIB;
/// A request of this many times a cap is at fault itself.
const TIMES_THE_CAP: u64 = 4;
/// Where only live tensors are known, the context and the cache may take a seventh of the card, up to a limit.
const UNSEEN_PART: u64 = 7;
const MOST_UNSEEN: u64 = 2 * LARGEST_CONTEXT;
/// A message's figures may disagree by the card's size divided by this.
pub const IMPRECISION: u64 = 50;
const LEAST_MARGIN: u64 = 128 * MIB;
/// Divisors of the card's size. Idle cache is large from 5% of the card.
pub const MUCH_IDLE: u64 = 20;
/// Another process's memory is notable from 10%.
pub const NOTABLE_PART: u64 = 10;
/// A need that is only a lower bound counts as fitting if a further 10% of it would fit too.
const UNCOUNTED_PART: u64 = 10;
/// Memory outside tensors is abnormal from 20%.
const ABNORMAL_PART: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The request alone is more than the card.
    GiantRequest,
    Capacity,
    Cap,
    Fragmentation,
    /// Free blocks that only CUDA graphs may use.
    GraphPools,
    StrayContexts,
    OtherProcesses,
    OutsideAllocator,
    /// Much is not this allocator's, and the evidence does not say whose it is.
    Foreign,
    /// The card had room, so the figures explain nothing.
    RoomLeft,
    /// The evidence lacks a figure that would decide.
    TooFewFigures,
}

impl Cause {
    pub fn kind(self) -> Kind {
        match self {
            Cause::GiantRequest => Kind::OomGiantRequest,
            Cause::Capacity => Kind::OomCapacity,
            Cause::Cap => Kind::OomMemoryCap,
            Cause::Fragmentation | Cause::GraphPools => Kind::Fragmentation,
            Cause::StrayContexts => Kind::StrayContext,
            Cause::OtherProcesses | Cause::Foreign => Kind::OomOtherProcesses,
            Cause::OutsideAllocator => Kind::OutsideAllocator,
            Cause::RoomLeft | Cause::TooFewFigures => Kind::Undetermined,
        }
    }
}

/// Where a card's memory was when a request failed. What the evidence does not give is `None`, or 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct Occupancy {
    /// 0 where it was a context that did not fit.
    pub request: u64,
    pub total: Option<u64>,
    pub free: Option<u64>,
    pub live: u64,
    /// The peak of live tensors that the job was heading for, where that can be projected.
    pub needs: Option<u64>,
    /// More was to come than the projection could count.
    pub needs_more: bool,
    pub idle: Option<u64>,
    pub graph_pools: u64,
    /// The most that the allocator may reserve, and whether that is what refused the request.
    pub limit: Option<u64>,
    pub was_capped: Option<bool>,
    /// The process's own context, as measured.
    pub context: Option<u64>,
    /// What else it holds outside the allocator. That includes its context where that was not measured.
    pub outside: Option<u64>,
    pub others: u64,
    /// The part of `others` that is in processes which have nothing but a context.
    pub bare_contexts: u64,
    pub bare_context_count: usize,
    /// In use, and known to be neither this process's nor another's.
    pub unowned: u64,
    /// The allocator counts more than is on the card.
    pub overcommitted: bool,
}

impl Occupancy {
    fn reserved(&self) -> u64 {
        self.live + self.graph_pools + self.idle.unwrap_or(0)
    }

    fn needs(&self) -> u64 {
        self.needs.unwrap_or(0).max(self.live + self.request)
    }

    fn is_capped(&self) -> bool {
        self.was_capped == Some(true)
    }

    /// What the allocator could still have reserved.
    fn spare(&self) -> u64 {
        match self.is_capped() {
            true => self.limit.map_or(0, |limit| limit.saturating_sub(self.reserved())),
            false => self.free.unwrap_or(0),
        }
    }

    /// What would have had to be free as well, for the job to reach its peak.
    fn lacking(&self) -> u64 {
        self.needs().saturating_sub(self.live + self.spare())
    }

    /// The size that a part is large or small beside. A snapshot shows only what the allocator could reach.
    fn scale(&self) -> u64 {
        self.limit.filter(|_| self.is_capped()).or(self.total).unwrap_or(self.reserved() + self.spare())
    }

    /// The most that the allocator could have had, were the process alone on the card.
    pub fn whole(&self) -> Option<u64> {
        self.total.map(|total| total.saturating_sub(self.context.unwrap_or(0)))
    }

    pub fn cause(&self) -> Cause {
        let Occupancy { request, free, .. } = *self;
        // Under a cap, a request that the card itself could hold is the cap's doing, unless it is far above the cap.
        let is_far_above_cap =
            self.is_capped() && self.limit.is_some_and(|limit| request > TIMES_THE_CAP * limit);
        if self.whole().is_some_and(|whole| request > whole) || is_far_above_cap {
            return Cause::GiantRequest;
        }
        let has_room = free.is_none_or(|free| free >= request);
        if self.is_capped() {
            return match () {
                _ if self.limit.is_some() && self.is_fragmented() => Cause::Fragmentation,
                _ if has_room || self.context.is_none() => Cause::Cap,
                _ => Cause::Capacity,
            };
        }
        // With the counters in doubt, a neighbour that NVML has measured is the better evidence.
        if self.whole().is_some_and(|whole| self.needs() > whole)
            && !(self.overcommitted && self.outside.is_some())
        {
            return Cause::Capacity;
        }
        let at_limit = self.limit.is_some_and(|limit| self.reserved() + request + ROUNDING > limit);
        if self.was_capped.is_none() && at_limit && has_room {
            return Cause::Cap;
        }
        if free.is_some_and(|free| free > request + self.margin()) {
            return Cause::RoomLeft;
        }
        if self.idle.is_none() || free.is_none() {
            let is_full = self.live + request + (self.scale() / UNSEEN_PART).min(MOST_UNSEEN) >= self.scale();
            return match self.is_fragmented() {
                true => Cause::Fragmentation,
                false if is_full => Cause::Capacity,
                false => Cause::TooFewFigures,
            };
        }
        let largest = self.obstacles().into_iter().max_by_key(|&(_, bytes)| bytes);
        largest.map_or(Cause::Capacity, |(cause, _)| cause)
    }

    /// How much more than the request can be free without that proving anything.
    fn margin(&self) -> u64 {
        match self.context {
            _ if self.request == 0 => LARGEST_CONTEXT + USUAL_CONTEXT,
            Some(_) => SEGMENT_ROUNDING,
            // A message's figures are rounded, and were read a moment later.
            None => (self.scale() / IMPRECISION).max(LEAST_MARGIN),
        }
    }

    /// Idle cache is to blame if there is much of it, and the job would fit were it in one piece.
    fn is_fragmented(&self) -> bool {
        let uncounted = if self.needs_more { self.needs() / UNCOUNTED_PART } else { 0 };
        self.idle.is_some_and(|idle| {
            idle >= self.scale() / MUCH_IDLE
                && idle + self.spare() >= self.needs() - self.live + uncounted
                && is_half_or_more(idle, self.request)
        })
    }

    /// Each part, other than live tensors, that is abnormally large and without which the job would fit.
    pub fn obstacles(&self) -> Vec<(Cause, u64)> {
        let (idle, total, is_measured) = (self.idle.unwrap_or(0), self.scale(), self.context.is_some());
        let suffices = |bytes: u64| bytes + idle >= self.lacking();
        // A context, NCCL and cuBLAS take their share in every job.
        let is_abnormal = |bytes: u64| match is_measured {
            true => bytes >= total / ABNORMAL_PART && suffices(bytes),
            false => {
                (bytes >= LARGEST_CONTEXT + total / NOTABLE_PART
                    || (is_half_or_more(bytes, total) && bytes >= GIB))
                    && suffices(bytes - USUAL_CONTEXT)
            }
        };
        let Occupancy { others, bare_contexts, graph_pools, unowned, .. } = *self;
        let outside = self.outside.unwrap_or(0);
        let mostly_contexts = is_most(bare_contexts, others);
        let least_others =
            if self.request == 0 { 1 } else { (total / NOTABLE_PART).max(if is_measured { 0 } else { GIB }) };
        let candidates = [
            (Cause::Fragmentation, idle, self.is_fragmented()),
            (Cause::GraphPools, graph_pools, graph_pools >= total / ABNORMAL_PART && suffices(graph_pools)),
            (Cause::StrayContexts, bare_contexts, mostly_contexts && bare_contexts >= self.lacking()),
            (Cause::OtherProcesses, others, !mostly_contexts && others >= least_others && suffices(others)),
            (Cause::OutsideAllocator, outside, is_abnormal(outside)),
            (Cause::Foreign, unowned, self.outside.is_none() && is_abnormal(unowned)),
        ];
        let blocking = candidates.into_iter().filter(|&(_, bytes, blocks)| blocks && bytes > 0);
        blocking.map(|(cause, bytes, _)| (cause, bytes)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tries every way to divide a full card of 16 GiB in halves of a GiB, as a log and as a recording see it.
    #[test]
    fn the_part_that_is_blamed_would_have_let_the_job_fit() {
        let halves = |most: u64| (0..=most / (GIB / 2)).map(|count| count * GIB / 2);
        let (total, mut seen) = (16 * GIB, Vec::new());
        for (live, request) in
            halves(total).flat_map(|live| [GIB / 2, 3 * GIB, 9 * GIB].map(|request| (live, request)))
        {
            for (idle, others) in halves(total - live)
                .flat_map(|idle| halves(total - live - idle).map(move |others| (idle, others)))
            {
                let outside = total - live - idle - others;
                for to_come in [None, Some(0), Some(4 * GIB)] {
                    let needs = live + request + to_come.unwrap_or(0);
                    let card = Occupancy {
                        request,
                        total: Some(total),
                        free: Some(0),
                        live,
                        needs: to_come.map(|_| needs),
                        idle: Some(idle),
                        context: to_come.map(|_| 0),
                        outside: Some(outside),
                        others,
                        ..Occupancy::default()
                    };
                    let freed = match card.cause() {
                        Cause::Capacity => continue,
                        Cause::Fragmentation => idle,
                        Cause::OtherProcesses => idle + others,
                        Cause::OutsideAllocator => idle + outside,
                        _ => 0,
                    };
                    assert!(live + freed >= needs, "{:?} for {card:?}", card.cause());
                    if !seen.contains(&card.cause()) {
                        seen.push(card.cause());
                    }
                }
            }
        }
        assert_eq!(seen.len(), 3);
    }

    #[test]
    fn idle_cache_is_not_blamed_for_a_job_that_needs_more_than_the_card() {
        let (total, free, idle) = (Some(16 * GIB), Some(0), Some(3 * GIB));
        let card = Occupancy { request: GIB, total, free, live: 13 * GIB, idle, ..Occupancy::default() };
        assert_eq!(card.cause(), Cause::Fragmentation);
        assert_eq!(Occupancy { needs: Some(22 * GIB), ..card }.cause(), Cause::Capacity);
        let tight = Occupancy { needs: Some(15 * GIB), ..card };
        assert_eq!(tight.cause(), Cause::Fragmentation);
        assert_eq!(Occupancy { needs_more: true, ..tight }.cause(), Cause::Capacity);
    }
}
