//! The memory that a process held before `vramscope attach` came.
//!
//! No line is known for it. The first censuses say what holds it, and each holder gets a site. On a GPU the
//! allocator's own total says how much more there is, which is kept as one block with no holder.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use vramscope_recording::ProcessId;
use vramscope_terms::Role;
use vramscope_wire::allocator::Totals;
use vramscope_wire::census::{Census, Module, Step};
use vramscope_wire::{Space, task};

use crate::{Block, Books, HeapKind, Holder, LARGEST_BLOCK, Ledger, Process, Site, Tape};

/// A census of a huge heap is never whole, so only this many look for earlier blocks.
const MOST_CENSUSES: u32 = 4;
/// The CUDA allocator rounds each request up to this.
const GRANULE: u64 = 512;
const FREES_KEPT: usize = 1024;
const HOLDERS_KEPT: usize = 1000;
const DEEPEST_MODULE: usize = 64;
const UNTRACED: &str = "no holder found";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Earlier {
    censuses: u32,
    /// A census has found all that Python holds.
    pub is_whole: bool,
    /// Each holder as it was first seen.
    first_seen: Vec<Holder>,
    /// The GPUs whose totals now come with the events.
    counted: BTreeSet<u8>,
    frees: u64,
    /// The tick of every 2^`shift`th of those.
    free_ticks: Vec<u64>,
    shift: u32,
}

impl Earlier {
    pub(crate) fn note_free(&mut self, tick: u64) {
        self.frees += 1;
        if self.frees.is_multiple_of(1 << self.shift) {
            self.free_ticks.push(tick);
        }
        if self.free_ticks.len() == FREES_KEPT {
            self.free_ticks = self.free_ticks.iter().skip(1).step_by(2).copied().collect();
            self.shift += 1;
        }
    }

    /// About how many earlier blocks were freed between two ticks.
    pub fn freed_between(&self, from: u64, to: u64) -> u64 {
        (self.free_ticks.iter().filter(|tick| (from..=to).contains(tick)).count() as u64) << self.shift
    }

    /// Whether a container or an autograd chain on the way is longer than when it was first seen.
    pub fn has_lengthened(&self, holder: &Holder) -> bool {
        let lengths = |holder: &Holder| {
            let chains = holder.path.steps.iter().filter_map(|step| match step {
                Step::Graph { repeats, .. } => Some(u64::from(*repeats)),
                _ => None,
            });
            holder.lengths.iter().map(|length| length.items).chain(chains).collect::<Vec<_>>()
        };
        let first = self.first_seen.iter().find(|first| first.is_like(holder));
        first.is_some_and(|first| {
            lengths(first).into_iter().zip(lengths(holder)).any(|(then, now)| now > then)
        })
    }
}

/// No real block lies here.
fn untraced_address(ordinal: u8) -> u64 {
    u64::MAX - u64::from(ordinal)
}

/// Such as `model.layers.*.mlp`. The shortest path to a weight is often through its optimizer, and says less.
fn modules_by_parameter(census: &Census) -> FxHashMap<u64, String> {
    let by_address: FxHashMap<u64, &Module> =
        census.modules.iter().map(|module| (module.address, module)).collect();
    let mut names = FxHashMap::default();
    for module in census.modules.iter().filter(|module| !module.parameters.is_empty()) {
        let lineage = std::iter::successors(Some(module), |module| by_address.get(&module.parent?).copied());
        let mut steps: Vec<&str> = lineage.take(DEEPEST_MODULE).map(|module| module.name.as_str()).collect();
        steps.reverse();
        steps.iter_mut().filter(|step| step.parse::<u32>().is_ok()).for_each(|index| *index = "*");
        if steps.iter().all(|step| !step.is_empty()) {
            names.extend(module.parameters.iter().map(|parameter| (parameter.address, steps.join("."))));
        }
    }
    names
}

impl Process {
    /// The earlier memory that has no holder. Each total and each census replaces these blocks with new ones.
    pub fn untraced_blocks(&self) -> impl Iterator<Item = (u8, &Block)> {
        self.heaps.iter().filter_map(|heap| match heap.kind {
            HeapKind::Tensors(Space::Gpu(ordinal)) => Some((ordinal, self.block(untraced_address(ordinal))?)),
            _ => None,
        })
    }

    fn remove_untraced(&mut self, books: &mut Books) -> BTreeMap<u8, u64> {
        let blocks: Vec<(u8, Block)> =
            self.untraced_blocks().map(|(ordinal, block)| (ordinal, *block)).collect();
        for (ordinal, block) in &blocks {
            self.blocks.remove(&untraced_address(*ordinal));
            self.remove_block(block, books);
        }
        blocks.into_iter().map(|(ordinal, block)| (ordinal, block.size)).collect()
    }

    fn add_untraced(&mut self, untraced: BTreeMap<u8, u64>, books: &mut Books) {
        for (ordinal, bytes) in untraced.into_iter().filter(|&(_, bytes)| bytes > 0) {
            self.add_earlier(untraced_address(ordinal), bytes, Space::Gpu(ordinal), UNTRACED, books);
        }
    }

    /// It is no allocation, so it takes no turn and moves no clock.
    fn add_earlier(&mut self, address: u64, size: u64, space: Space, holder: &str, books: &mut Books) {
        let site = Site { earlier: Some(holder.into()), ..Site::default() };
        let (heap, site) = self.site_index(HeapKind::Tensors(space), site, books);
        // Blocks are told apart by when they were born.
        books.sequence += 1;
        let (born, role) = (books.sequence, Role::Other);
        let block =
            Block { size, born, site, origin: 0, step: 0, saved_in: None, heap, role, in_backward: false };
        let heap = &mut self.heaps[usize::from(heap)];
        let allocations = heap.allocations;
        heap.add(
            &block,
            books.devices[heap.device].peak.mark,
            self.clock.ticks,
            self.clock.current(),
            books.now,
        );
        heap.allocations = allocations;
        let site = &mut heap.sites[site as usize];
        (site.allocations, site.first_tick, site.last_tick) = (0, 0, 0);
        books.devices[heap.device].live += size;
        self.blocks.insert(address, block);
    }

    fn take_totals(&mut self, totals: &Totals, books: &mut Books) {
        let Some(Earlier { counted, .. }) = &mut self.earlier else { return };
        let is_stale = !totals.is_exact && counted.contains(&totals.device);
        counted.extend(totals.is_exact.then_some(totals.device));
        let mut untraced = self.remove_untraced(books);
        if !is_stale {
            let index = self.heap_index(HeapKind::Tensors(Space::Gpu(totals.device)), books);
            self.set_reserved(index, totals.reserved.min(LARGEST_BLOCK));
            let heap = &mut self.heaps[index];
            if heap.first_reserved == 0 {
                heap.first_reserved = heap.reserved;
            }
            untraced.insert(totals.device, totals.live.min(LARGEST_BLOCK).saturating_sub(heap.live));
        }
        self.add_untraced(untraced, books);
    }

    /// Makes blocks of the storages that the census lists and no event has.
    fn adopt(&mut self, census: &Census, books: &mut Books) {
        let Some(earlier) = &mut self.earlier else { return };
        let is_census = census.tasks & task::CENSUS != 0;
        let adopts = is_census && !earlier.is_whole && earlier.censuses < MOST_CENSUSES;
        let is_first = adopts && earlier.censuses == 0;
        earlier.censuses += u32::from(adopts);
        earlier.is_whole |= adopts && !census.partial;
        let mut untraced = self.remove_untraced(books);
        if is_first {
            // Otherwise the peak of a job that is idle would be a moment at which nothing had a holder.
            self.heaps.iter_mut().for_each(|heap| heap.peak = 0);
            self.heaps.iter().for_each(|heap| books.devices[heap.device].forget_peak());
        }
        let modules = if adopts { modules_by_parameter(census) } else { FxHashMap::default() };
        for holding in census.holdings.iter().filter(|_| adopts) {
            let holder = holding.path.to_string();
            for seen in holding.blocks.iter().filter(|seen| seen.size > 0) {
                if self.blocks.contains_key(&seen.address) || self.is_shared(seen) {
                    continue;
                }
                let (space, size) = match seen.size.min(LARGEST_BLOCK) {
                    size if seen.on_gpu => (Space::Gpu(seen.ordinal), size.next_multiple_of(GRANULE)),
                    size => (Space::Cpu, size),
                };
                if seen.on_gpu {
                    // What the allocator's total has no room for is not its own, such as another process's tensor.
                    let Some(room) = untraced.get_mut(&seen.ordinal).filter(|room| **room >= size) else {
                        continue;
                    };
                    *room -= size;
                }
                self.add_earlier(
                    seen.address,
                    size,
                    space,
                    modules.get(&seen.address).unwrap_or(&holder),
                    books,
                );
            }
        }
        self.add_untraced(untraced, books);
        if is_first {
            self.heaps.iter_mut().for_each(|heap| heap.tape = Tape::from_midway(heap.live, books.sequence));
            self.begin_history();
        }
    }

    /// Shares out a holding's earlier bytes among the lines that have added to it since.
    pub(crate) fn credit_earlier(&mut self, holders: &mut FxHashMap<(u16, u32), Holder>) {
        let Some(earlier) = &mut self.earlier else { return };
        let is_earlier =
            |&(heap, site): &(u16, u32)| self.heaps[usize::from(heap)].sites[site as usize].earlier.is_some();
        let mut totals = BTreeMap::<(u16, bool), u64>::new();
        for (key, holder) in holders.iter() {
            *totals.entry((key.0, is_earlier(key))).or_default() += holder.bytes;
            let is_new = !earlier.first_seen.iter().any(|first| first.is_like(holder));
            if is_new && earlier.first_seen.len() < HOLDERS_KEPT {
                earlier.first_seen.push(holder.clone());
            }
        }
        for ((heap, _), holder) in holders.iter_mut().filter(|(key, _)| !is_earlier(key)) {
            let [old, new] =
                [true, false].map(|is_old| u128::from(totals.get(&(*heap, is_old)).copied().unwrap_or(0)));
            holder.earlier = (old * u128::from(holder.bytes)).checked_div(new).unwrap_or(0) as u64;
        }
    }
}

impl Ledger {
    pub(crate) fn take_totals(&mut self, id: ProcessId, totals: &Totals) {
        self.change_earlier(id, |process, books| process.take_totals(totals, books));
    }

    pub(crate) fn adopt(&mut self, id: ProcessId, census: &Census) {
        self.change_earlier(id, |process, books| process.adopt(census, books));
    }

    fn change_earlier(&mut self, id: ProcessId, change: impl FnOnce(&mut Process, &mut Books)) {
        let (process, mut books) = self.open(id);
        if process.earlier.is_some() {
            change(process, &mut books);
            self.sequence = books.sequence;
            let heaps = self.processes[id as usize].heaps.iter().filter(|heap| heap.is_tensors());
            for device in heaps.map(|heap| heap.device).collect::<Vec<_>>() {
                self.recount(device);
                self.devices[device].tensors_grew(0, self.sequence, self.now);
            }
        }
    }
}
