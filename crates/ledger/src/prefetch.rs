//! Brings what the next events will change into the processor's cache.
//!
//! A step touches each of a job's lines once, so by the next step they have left the cache. Applied one by one,
//! events would wait for a block, then for its site, then for the site's lists. Here many of them wait together,
//! which makes a replay about a tenth faster.

use vramscope_recording::Entry;
use vramscope_wire::Event;

use crate::{Ledger, Site};

const CACHE_LINE: usize = 64;

impl Ledger {
    /// Changes nothing. It pays for a few hundred entries that are about to be applied.
    pub fn prefetch(&self, entries: &[Entry]) {
        let site_of = |entry: &Entry| {
            let Entry::Event(_, id, event) = entry else { return None };
            let process = self.processes.get(*id as usize)?;
            let (heap, site) = match event {
                Event::Alloc(alloc) => process.known_site(alloc)?,
                Event::Free { address } | Event::Saved { address } => {
                    process.block(*address).map(|block| (block.heap, block.site))?
                }
                Event::Detail(_) => return None,
            };
            process.heaps.get(usize::from(heap))?.sites.get(site as usize)
        };
        let mut sites: Vec<&Site> = Vec::with_capacity(entries.len());
        sites.extend(entries.iter().filter_map(site_of));
        if self.skips_statistics {
            return sites.iter().for_each(|site| fetch(&site.role));
        }
        sites.iter().for_each(|site| fetch(*site));
        for site in sites {
            site.balances.iter().for_each(fetch);
            site.series.latest().into_iter().for_each(fetch);
            site.climb.latest.marks.last().into_iter().for_each(fetch);
        }
    }
}

#[inline]
fn fetch<T>(value: &T) {
    for offset in (0..size_of::<T>()).step_by(CACHE_LINE).chain([size_of::<T>() - 1]) {
        let address = std::ptr::from_ref(value).cast::<i8>().wrapping_add(offset);
        // SAFETY: a prefetch changes nothing, and cannot fault.
        unsafe { std::arch::x86_64::_mm_prefetch(address, std::arch::x86_64::_MM_HINT_T1) };
    }
}
