//! One process's part of a device, and how it is squared with NVML's figure.
//!
//! What the events leave over is the context when one has just been opened or kernels have just been
//! loaded, and is otherwise unexplained. What they count too much is the excess, and is taken off.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vramscope_recording::{ProcessId, Time};
use vramscope_terms::LARGEST_CONTEXT;

use crate::{Account, HeapKind, Process, Series};

/// A kernel takes its stack memory when it is first launched, soon after it is loaded.
const SECONDS_AFTER_LOADING: f64 = 0.5;
const IDLE_POOLS: &str = "stream-ordered pools, idle";

/// All figures but `asleep` and `excess` are of memory that is on the card.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Share {
    pub process: ProcessId,
    pub context: u64,
    pub libraries: BTreeMap<String, u64>,
    /// The allocator's: live tensors and idle cache.
    pub reserved: u64,
    /// Imported from processes that have exited.
    pub inherited: u64,
    pub unexplained: u64,
    /// What the allocator counts though its pages are unmapped, and the live tensors in that.
    pub asleep: u64,
    pub asleep_tensors: Vec<Account>,
    /// What the events count and the driver does not.
    pub excess: u64,
}

/// How NVML's figure for a process differs from what its allocations add up to.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Remainder {
    pub context: u64,
    pub peak_context: u64,
    /// What the first sample gave.
    pub first_context: Option<u64>,
    /// Imports that NVML charges to it, since their exporter has gone.
    pub inherited: u64,
    pub unexplained: u64,
    pub unexplained_series: Series,
    pub peak_asleep: u64,
    /// Which instance of a MIG card it is on.
    pub(crate) instance: Option<u32>,
    /// What its contexts took when they were opened. Kernels can be unloaded, but this much stays.
    pub(crate) least_context: u64,
    /// The excess that is taken off its libraries, and off its allocator.
    pub(crate) excess: (u64, u64),
    pub(crate) sampled: Option<Time>,
    /// A context has been opened since the last sample.
    pub(crate) awaits_context: bool,
    /// NVML has stopped listing it.
    pub(crate) gone: bool,
}

/// Takes as much as there is of `wanted` out of `from`.
pub(crate) fn take(from: &mut u64, wanted: &mut u64) -> u64 {
    let taken = (*from).min(*wanted);
    *from -= taken;
    *wanted -= taken;
    taken
}

impl Share {
    pub fn total(&self) -> u64 {
        self.allocated() + self.context + self.inherited + self.unexplained
    }

    /// The part that events account for.
    pub(crate) fn allocated(&self) -> u64 {
        self.reserved + self.libraries.values().sum::<u64>()
    }

    /// The part of these live tensors that is on the card. It never passes `reserved`.
    pub fn on_card(&self, mut accounts: Vec<Account>) -> Vec<Account> {
        for asleep in &self.asleep_tensors {
            let of_site = accounts.iter_mut().filter(|account| account.site == asleep.site);
            let mut wanted = asleep.bytes;
            of_site.for_each(|account| _ = take(&mut account.bytes, &mut wanted));
        }
        let mut beyond =
            accounts.iter().map(|account| account.bytes).sum::<u64>().saturating_sub(self.reserved);
        if beyond > 0 {
            accounts.sort_by_key(|account| Reverse(account.bytes));
            accounts.iter_mut().for_each(|account| _ = take(&mut account.bytes, &mut beyond));
        }
        accounts.retain(|account| account.bytes > 0);
        accounts
    }

    /// The same, for a total.
    pub fn live_on_card(&self, live: u64) -> u64 {
        live.saturating_sub(self.asleep_tensors.iter().map(|account| account.bytes).sum()).min(self.reserved)
    }

    /// Nothing says whose memory went unseen. An idle pool shrinks by itself, and after that the largest
    /// library is the likeliest.
    pub(crate) fn trim_libraries(&mut self, wanted: &mut u64) {
        if *wanted > 0 {
            let mut libraries: Vec<_> = self.libraries.iter_mut().collect();
            libraries.sort_by_key(|(name, bytes)| Reverse((*name == IDLE_POOLS, **bytes)));
            self.excess += libraries.into_iter().map(|(_, bytes)| take(bytes, wanted)).sum::<u64>();
            self.libraries.retain(|_, bytes| *bytes > 0);
        }
    }

    pub(crate) fn trim_allocator(&mut self, wanted: &mut u64) {
        self.excess += take(&mut self.reserved, wanted);
    }
}

impl Process {
    /// By the events alone.
    fn allocations_on(&self, device: usize) -> Share {
        let (asleep, asleep_tensors) = self.asleep_on(device);
        let mut share = Share { process: self.id, asleep_tensors, ..Share::default() };
        for heap in self.heaps.iter().filter(|heap| heap.device == device) {
            match heap.kind {
                // The allocator's total may have been lost in a gap.
                HeapKind::Tensors(_) => share.reserved += heap.reserved.max(heap.live),
                HeapKind::Libraries(_) => {
                    let sites = heap.sites.iter().filter(|site| site.live > 0);
                    for (library, bytes) in sites.filter_map(|site| Some((site.library.as_ref()?, site.live)))
                    {
                        *share.libraries.entry(library.clone()).or_default() += bytes;
                    }
                }
                HeapKind::Segments(ordinal) if self.driver.spare_in_pools(ordinal) > 0 => {
                    share.libraries.insert(IDLE_POOLS.into(), self.driver.spare_in_pools(ordinal));
                }
                _ => (),
            }
        }
        share.asleep = take(&mut share.reserved, &mut { asleep });
        share
    }

    pub(crate) fn share(&self, device: usize) -> Share {
        let mut share = self.allocations_on(device);
        if let Some(&Remainder { context, inherited, unexplained, mut excess, .. }) =
            self.driver.remainders.get(&device)
        {
            (share.context, share.inherited, share.unexplained) = (context, inherited, unexplained);
            share.trim_libraries(&mut excess.0);
            share.trim_allocator(&mut excess.1);
        }
        share
    }

    /// Makes its share add up to `listed`.
    pub(crate) fn reconcile(&mut self, device: usize, listed: u64, now: Time) {
        let counted = self.allocations_on(device);
        let (stranded, code_loaded) = (self.driver.stranded_on(device, self), self.driver.code_loaded);
        let remainder = self.driver.remainders.entry(device).or_default();
        let left_over = listed.saturating_sub(counted.allocated()).max(remainder.least_context.min(listed));
        let excess = counted.allocated() + left_over - listed;
        // An excess that is too large to be the libraries' is the allocator's before it is theirs.
        let in_libraries = counted.allocated() - counted.reserved;
        let of_allocator = if excess <= in_libraries { 0 } else { excess.min(counted.reserved) };
        remainder.excess = (excess - of_allocator, of_allocator);
        let since = remainder.sampled.replace(now).unwrap_or_default();
        let is_new = std::mem::take(&mut remainder.awaits_context);
        if is_new || code_loaded.is_some_and(|loaded| since.seconds_since(loaded) < SECONDS_AFTER_LOADING) {
            let growth = left_over.saturating_sub(remainder.context + remainder.unexplained + stranded);
            remainder.context += growth;
            remainder.least_context += if is_new { growth.min(LARGEST_CONTEXT) } else { 0 };
        }
        remainder.context = remainder.context.max(remainder.least_context).min(left_over);
        remainder.inherited = stranded.min(left_over - remainder.context);
        remainder.unexplained = left_over - remainder.context - remainder.inherited;
        remainder.first_context.get_or_insert(remainder.context);
        remainder.peak_context = remainder.peak_context.max(remainder.context);
        remainder.unexplained_series.note(self.clock.current(), remainder.unexplained);
    }
}
