//! Segments that PyTorch still counts, though a library has taken their pages away to map them again later.
//! Serving engines do this to lend the GPU to training.

use std::collections::BTreeMap;

use vramscope_wire::driver::Route;

use super::HandleMemory;
use crate::{Account, Books, HeapKind, Process, Site};

impl Process {
    /// Marks the allocator's mappings in this range, which are about to be unmapped from outside it.
    pub(super) fn begin_sleep(&mut self, address: u64, size: u64) {
        for (&address, number) in self.driver.mappings.range(address..address.saturating_add(size)) {
            if let Some(handle) = self.driver.handles.get_mut(number) {
                handle.sleeps_at = Some(address);
            }
        }
    }

    /// Pages that are mapped where a segment sleeps are the allocator's again, whoever made them.
    pub(super) fn wake(&mut self, address: u64, number: u64, books: &mut Books) {
        let Some(sleeper) = self.driver.sleepers.remove(&address) else { return };
        let Some(HandleMemory::Own(pages)) =
            self.driver.handles.get(&number).map(|handle| handle.memory.clone())
        else {
            return;
        };
        if matches!(self.heaps[usize::from(pages.heap)].kind, HeapKind::Libraries(_)) {
            self.return_to_driver(&pages, Route::Virtual, books);
            let heap = &self.heaps[usize::from(sleeper.heap)];
            let site = Site { stack: heap.sites[sleeper.site as usize].stack, ..Site::default() };
            let site = self.site_index(heap.kind, site, books);
            let segment = HandleMemory::Own(self.add_block(site, pages.size, books));
            self.driver.handles.entry(number).and_modify(|handle| handle.memory = segment);
        }
    }

    /// How much of its allocator's memory on this device sleeps, and the live tensors that lie in that.
    pub(crate) fn asleep_on(&self, device: usize) -> (u64, Vec<Account>) {
        let sleepers = &self.driver.sleepers;
        let is_here = |heap: u16| self.heaps[usize::from(heap)].device == device;
        let bytes =
            sleepers.values().filter(|segment| is_here(segment.heap)).map(|segment| segment.size).sum();
        if bytes == 0 {
            return (0, Vec::new());
        }
        let mut accounts = BTreeMap::<_, u64>::new();
        for (address, block) in self.blocks().filter(|(_, block)| is_here(block.heap)) {
            let end = address.saturating_add(block.size);
            let overlaps = sleepers.range(..end).rev().map(|(&start, segment)| {
                start.saturating_add(segment.size).min(end).saturating_sub(start.max(address))
            });
            *accounts.entry((block.site, block.role)).or_default() +=
                overlaps.take_while(|&bytes| bytes > 0).sum::<u64>();
        }
        let accounts = accounts.into_iter().map(|((site, role), bytes)| Account { site, role, bytes });
        (bytes, accounts.filter(|account| account.bytes > 0).collect())
    }
}
