//! Where a card's memory was, by the figures in an out-of-memory message.

use vramscope_import::text::{Allocation, Neighbour};
use vramscope_report::GIB;

use crate::occupancy::{IMPRECISION, LARGEST_CONTEXT, Occupancy, ROUNDING, SMALLEST_CONTEXT};

/// A bare context is at most this share of the process that failed.
const SMALL_NEIGHBOUR_PERCENT: u64 = 25;
/// The least that a process with gigabytes of tensors holds beside them.
const CONTEXT_AND_LIBRARIES: u64 = GIB / 2;
/// Sizes that differ by no more than this are alike.
const ALIKE_PERCENT: u64 = 4;

#[derive(Clone, Debug)]
pub struct Card {
    pub request: u64,
    pub total: u64,
    pub free: Option<u64>,
    pub live: u64,
    /// Not known for cudaMallocAsync.
    pub idle: Option<u64>,
    pub graph_pools: u64,
    pub limit: Option<u64>,
    /// The message says that the limit refused it.
    was_capped: bool,
    /// What the failing process holds outside the allocator, where NVML's list shows that.
    pub own_outside: Option<u64>,
    /// The listed process that was taken for the failing one, where none is named so.
    pub assumed_self: Option<u32>,
    /// The listed processes other than the failing one.
    pub neighbours: Vec<Neighbour>,
    /// What is left of the card: neither free, nor the allocator's, nor in the figures above.
    pub unaccounted: u64,
    /// The allocator counts more than is on the card.
    pub overcommitted: bool,
}

impl Card {
    pub fn new(message: &Allocation) -> Option<Card> {
        let (request, total, allocated) = (message.requested?, message.total?, message.allocated?);
        let graph_pools = message.private_pools.unwrap_or(0).min(allocated);
        let reserved = message.reserved.unwrap_or(allocated).max(allocated);
        // Under WSL and in some containers, the driver reports more free than the card has.
        let free = message.free.filter(|&free| free <= total);
        let used = total.saturating_sub(free.unwrap_or(0));
        let mut neighbours = message.processes.clone();
        let mut assumed_self = None;
        // PyTorch prints 0 where NVML has no figure for the process.
        let own = message.this_process.filter(|&own| own > 0).or_else(|| {
            let found = neighbours.remove(likely_self(&neighbours, reserved, used)?);
            assumed_self = Some(found.pid);
            Some(found.bytes)
        });
        let listed: u64 = neighbours.iter().map(|neighbour| neighbour.bytes).sum();
        Some(Card {
            request,
            total,
            free,
            live: allocated - graph_pools,
            idle: message.reserved.map(|_| reserved - allocated),
            graph_pools,
            limit: message.limit.filter(|&limit| limit < total),
            was_capped: message.refused_by_limit,
            own_outside: own.map(|own| own.saturating_sub(reserved)),
            assumed_self,
            neighbours,
            unaccounted: used.saturating_sub(own.unwrap_or(reserved) + listed),
            overcommitted: reserved > own.unwrap_or(used).saturating_add(total / IMPRECISION),
        })
    }

    pub fn reserved(&self) -> u64 {
        self.live + self.graph_pools + self.idle.unwrap_or(0)
    }

    pub fn neighbours_bytes(&self) -> u64 {
        self.neighbours.iter().map(|neighbour| neighbour.bytes).sum()
    }

    /// All that is in use and is not this allocator's.
    pub fn foreign(&self) -> u64 {
        self.own_outside.unwrap_or(0) + self.neighbours_bytes() + self.unaccounted
    }

    /// What would have had to be free as well.
    pub fn shortfall(&self) -> u64 {
        self.request.saturating_sub(self.free.unwrap_or(0))
    }

    /// Where the process's own figure is known, what no listed process owns is an unlisted one's.
    pub fn others_bytes(&self) -> u64 {
        let is_large = self.own_outside.is_some() && self.unaccounted > GIB;
        self.neighbours_bytes() + if is_large { self.unaccounted } else { 0 }
    }

    pub fn bare_contexts(&self) -> Vec<Neighbour> {
        let own = self.reserved() + self.own_outside.unwrap_or(0);
        // Copies of a job that share a card are alike too, but as large as the one that failed.
        let small = self
            .neighbours
            .iter()
            .filter(|other| other.bytes <= own * SMALL_NEIGHBOUR_PERCENT / 100)
            .copied();
        like_sized_contexts(&small.collect::<Vec<_>>())
    }

    pub fn occupancy(&self) -> Occupancy {
        Occupancy {
            request: self.request,
            total: Some(self.total),
            free: self.free,
            live: self.live,
            idle: self.idle,
            graph_pools: self.graph_pools,
            limit: self.limit,
            was_capped: self.was_capped.then_some(true),
            outside: self.own_outside,
            others: self.others_bytes(),
            bare_contexts: self.bare_contexts().iter().map(|context| context.bytes).sum(),
            bare_context_count: self.bare_contexts().len(),
            unowned: self.unaccounted,
            overcommitted: self.overcommitted,
            ..Occupancy::default()
        }
    }
}

/// In a container NVML's PIDs are the host's, so the failing process is listed like any other.
fn likely_self(listed: &[Neighbour], reserved: u64, used: u64) -> Option<usize> {
    let by_size = |&index: &usize| listed[index].bytes;
    let large_enough =
        (0..listed.len()).filter(|&index| listed[index].bytes + ROUNDING >= reserved).min_by_key(by_size);
    let unlisted = used.saturating_sub(listed.iter().map(|process| process.bytes).sum());
    match large_enough {
        // The list may leave it out, and what the list does not cover may then be the closer fit.
        Some(index)
            if unlisted >= reserved + CONTEXT_AND_LIBRARIES
                && reserved > GIB
                && unlisted < listed[index].bytes =>
        {
            None
        }
        Some(index) => Some(index),
        None if unlisted >= reserved => None,
        None => (0..listed.len()).max_by_key(by_size),
    }
}

/// Contexts of one program differ by the few kernels that each has loaded.
pub(super) fn are_alike(model: u64, other: u64) -> bool {
    other.abs_diff(model) <= model * ALIKE_PERCENT / 100
}

/// The largest group of two or more processes that are of one size, and no larger than a context.
pub(super) fn like_sized_contexts(processes: &[Neighbour]) -> Vec<Neighbour> {
    let small =
        || processes.iter().filter(|process| (SMALLEST_CONTEXT..=LARGEST_CONTEXT).contains(&process.bytes));
    let alike = |model: &Neighbour| -> Vec<Neighbour> {
        small().filter(|other| are_alike(model.bytes, other.bytes)).copied().collect()
    };
    small().map(alike).filter(|group| group.len() > 1).max_by_key(Vec::len).unwrap_or_default()
}
