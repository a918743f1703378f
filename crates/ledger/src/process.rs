//! One process: its tensors and its backward passes.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use vramscope_recording::{HostMemory, ProcessId, Time};
use vramscope_terms::Role;
use vramscope_wire::{Alloc, Backward, Identity, Space, StackId};

use crate::census::CensusFacts;
use crate::code::Numbering;
use crate::driver::DriverState;
use crate::heap::Block;
use crate::phases::{Hint, Request};
use crate::roaming::Roaming;
use crate::routines::{self, Calls};
use crate::site_cache::{KnownSite, SiteCache};
use crate::{
    Allocator, Books, Bucket, Call, Clock, Earlier, Failure, Heap, HeapKind, LARGEST_BLOCK, Models,
    Observation, Operations, Routine, Site, Skips, Stack, roles,
};

/// In `x + 1` the number becomes a tensor too, of at most this size, and that is no turn of its own.
const WRAPPED_NUMBER: u64 = 16;
const MARKS_KEPT: usize = 1000;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub id: ProcessId,
    pub about: vramscope_recording::Process,
    pub identity: Identity,
    pub started: Time,
    pub ended: Option<Time>,
    /// Its exit status, as a shell gives it.
    pub status: Option<i32>,
    pub clock: Clock,
    pub heaps: Vec<Heap>,
    pub driver: DriverState,
    pub backwards: u64,
    /// Runs of backward passes that an optimizer's step or the freeing of their gradients has followed. A step
    /// that allocates nothing and keeps its gradients is not seen.
    pub optimizer_steps: u64,
    /// How many backward passes came before the latest of those steps.
    pub(crate) backwards_stepped: u64,
    pub backward_sites: BTreeMap<Stack, BackwardSite>,
    /// The ticks at which the first and the latest backward pass began.
    pub training: Option<(u64, u64)>,
    /// The first, and the latest few.
    pub failures: Vec<Failure>,
    pub failure_count: u64,
    pub census: CensusFacts,
    pub operations: Operations,
    pub models: Models,
    pub allocator: Allocator,
    /// Its first sample, and the one with the most private memory.
    pub host: Option<(HostMemory, HostMemory)>,
    pub marks: Vec<(Time, String)>,
    /// The stacks from which it sent tensors by CUDA IPC, with how many.
    pub sends: BTreeMap<Stack, u64>,
    pub dropped: u64,
    /// Present if it was running before it was recorded.
    pub earlier: Option<Earlier>,
    /// The latest allocation's stack, as a stand-in for threads that have none.
    pub(crate) latest_stack: Stack,
    pub(crate) numbering: Numbering,
    pub(crate) blocks: FxHashMap<u64, Block>,
    /// The ledger's sequence numbers at its start and end.
    pub(crate) lifetime: (u64, u64),
    sites: FxHashMap<(StackId, u8, bool), (u16, u32)>,
    #[serde(skip)]
    site_cache: SiteCache,
    born_in_backward: Vec<u64>,
    passes_running: u32,
    /// The latest pass keeps its graph, so what is freed while it runs is not its doing.
    pass_retains: bool,
    has_fresh_gradients: bool,
    pub(crate) calls: Calls,
    pub(crate) roaming: Roaming,
}

/// A line that calls `backward()` or `autograd.grad()`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct BackwardSite {
    pub calls: u64,
    pub retain_graph: bool,
    pub create_graph: bool,
    pub accumulates: bool,
}

#[inline]
fn site_key(alloc: &Alloc) -> (StackId, u8, bool) {
    (alloc.stack, alloc.space.to_byte(), alloc.in_backward)
}

impl Process {
    pub(crate) fn new(
        id: ProcessId,
        about: vramscope_recording::Process,
        now: Time,
        sequence: u64,
    ) -> Process {
        Process { id, about, started: now, lifetime: (sequence, u64::MAX), ..Process::default() }
    }

    /// Launchers and pools end their workers with SIGTERM when the work is done.
    pub fn has_died(&self) -> bool {
        const TERMINATED: i32 = 128 + 15;
        self.status.is_some_and(|status| status != 0 && status != TERMINATED)
    }

    pub fn heap(&self, kind: HeapKind) -> Option<&Heap> {
        self.heaps.iter().find(|heap| heap.kind == kind)
    }

    /// At this sequence number of the ledger's.
    pub fn was_alive_at(&self, sequence: u64) -> bool {
        (self.lifetime.0..self.lifetime.1).contains(&sequence)
    }

    /// Its tensors on the ledger's device of this index.
    #[inline]
    pub fn tensors_on(&self, device: usize) -> Option<&Heap> {
        self.heaps.iter().find(|heap| heap.is_tensors() && heap.device == device)
    }

    #[inline]
    pub fn block(&self, address: u64) -> Option<&Block> {
        self.blocks.get(&address)
    }

    /// Its live tensors' blocks and their addresses, in no order.
    pub fn blocks(&self) -> impl Iterator<Item = (u64, &Block)> {
        self.blocks.iter().map(|(&address, block)| (address, block))
    }

    /// The heap of the live block at this address.
    pub fn heap_of(&self, address: u64) -> Option<&Heap> {
        self.blocks.get(&address).map(|block| &self.heaps[usize::from(block.heap)])
    }

    /// The stack that allocated the live block at this address.
    pub fn origin_of(&self, address: u64) -> Option<Stack> {
        self.blocks
            .get(&address)
            .map(|block| self.heaps[usize::from(block.heap)].sites[block.site as usize].stack)
    }

    pub(crate) fn heap_index(&mut self, kind: HeapKind, books: &mut Books) -> usize {
        self.heaps.iter().position(|heap| heap.kind == kind).unwrap_or_else(|| {
            let ordinal = match kind {
                HeapKind::Tensors(Space::Cpu | Space::Shared) | HeapKind::Pinned => None,
                HeapKind::Tensors(Space::Gpu(ordinal))
                | HeapKind::Segments(ordinal)
                | HeapKind::Libraries(ordinal)
                | HeapKind::Managed(ordinal)
                | HeapKind::Imported(ordinal) => Some(ordinal),
            };
            let mut heap = Heap::new(kind, self.driver.device_index(self.id, ordinal, books.devices));
            if books.skips.statistics {
                heap.skip_statistics();
            }
            self.heaps.push(heap);
            self.heaps.len() - 1
        })
    }

    pub(crate) fn site_index(&mut self, kind: HeapKind, site: Site, books: &mut Books) -> (u16, u32) {
        let heap = self.heap_index(kind, books);
        (heap as u16, self.heaps[heap].site_index(Site { first_tick: self.clock.ticks + 1, ..site }))
    }

    #[inline(never)]
    fn find_site(&mut self, alloc: &Alloc, books: &mut Books) -> KnownSite {
        let (heap, site) =
            self.sites.get(&site_key(alloc)).copied().unwrap_or_else(|| self.new_site(alloc, books));
        let known = self.known_site(heap, site);
        self.site_cache.insert(alloc, known);
        known
    }

    fn known_site(&self, heap: u16, site: u32) -> KnownSite {
        let Site { stack, role, in_backward, .. } = self.heaps[usize::from(heap)].sites[site as usize];
        KnownSite { heap, site, stack, role, in_backward }
    }

    #[cold]
    fn new_site(&mut self, alloc: &Alloc, books: &mut Books) -> (u16, u32) {
        let stack = self.numbering.stack(alloc.stack);
        let role = if alloc.in_backward { Role::Other } else { roles::from_stack(books.code, stack) };
        let call = Call::on(books.code, stack, alloc.in_backward);
        let in_thread = routines::is_in_thread(books.code, stack);
        let hint = Hint::of(books.code, stack, call.map(|call| call.routine));
        let site =
            Site { stack, in_backward: alloc.in_backward, role, call, in_thread, hint, ..Site::default() };
        let site = self.site_index(HeapKind::Tensors(alloc.space), site, books);
        *self.sites.entry(site_key(alloc)).or_insert(site)
    }

    #[inline(always)]
    pub(crate) fn allocate(&mut self, alloc: &Alloc, books: &mut Books) {
        let site = self.site_cache.get(alloc).unwrap_or_else(|| self.find_site(alloc, books));
        if alloc.stack != 0 {
            self.latest_stack = site.stack;
        }
        // After an attach, the free of an unknown block means something.
        if books.skips.devices & Skips::bit_of(self.heaps[usize::from(site.heap)].device) != 0
            && self.earlier.is_none()
        {
            return;
        }
        let block = Block { origin: alloc.stack, ..self.add_to_site(site, alloc.size, books) };
        if let Some(stale) = self.blocks.insert(alloc.address, block) {
            self.remove_stale_block(stale, books);
        }
        if !books.skips.statistics {
            self.follow(&block, alloc.space, books);
        }
        let heap = &self.heaps[usize::from(block.heap)];
        if heap.is_tensors() {
            books.devices[heap.device].tensors_grew(block.size, books.sequence, books.now);
        }
        if alloc.in_backward && !books.skips.roles && self.born_in_backward.len() < 1 << 20 {
            self.born_in_backward.push(alloc.address);
        }
    }

    /// Its free was not seen, and its address is in use again.
    #[cold]
    fn remove_stale_block(&mut self, block: Block, books: &mut Books) {
        self.remove_block(&block, books);
    }

    /// Keeps up which phase the process is in, and which GPU it is on.
    #[inline(always)]
    fn follow(&mut self, block: &Block, space: Space, books: &Books) {
        let heap = usize::from(block.heap);
        let Site { hint, call, in_thread, .. } = self.heaps[heap].sites[block.site as usize];
        // A thread that prefetches has its own grad mode, which says nothing about the work.
        if !in_thread || call.is_some() {
            let call = call.filter(|it| it.routine == Routine::Forward).map(|_| self.calls.latest(in_thread));
            self.follow_phase(
                heap,
                Request { origin: block.origin, site: Some(block.site), hint, call },
                books.code,
                books.sequence,
            );
        }
        let heap = &mut self.heaps[heap];
        heap.phases.note_level(heap.live);
        if matches!(space, Space::Gpu(_)) {
            self.follow_gpu(block.heap);
        }
    }

    /// Counts an allocation on its clock.
    #[inline(always)]
    pub(crate) fn tick(&mut self, time: Time) {
        if self.clock.tick(Bucket { time, backwards: self.backwards }) {
            self.merge_buckets();
        }
    }

    #[cold]
    fn merge_buckets(&mut self) {
        let in_heaps = self.heaps.iter_mut().flat_map(Heap::all_series);
        in_heaps.chain(self.driver.all_series()).for_each(|series| series.merge_pairs());
    }

    pub(crate) fn add_block(&mut self, (heap, site): (u16, u32), size: u64, books: &Books) -> Block {
        self.add_to_site(self.known_site(heap, site), size, books)
    }

    #[inline(always)]
    fn add_to_site(&mut self, known: KnownSite, size: u64, books: &Books) -> Block {
        let KnownSite { heap: heap_index, site, role, in_backward, .. } = known;
        self.tick(books.now);
        if !books.skips.statistics {
            self.take_turn(heap_index, site, size, books);
        }
        let heap = &mut self.heaps[usize::from(heap_index)];
        let role = if size == roles::WORKSPACE_SIZES[0] { Role::Workspace } else { role };
        let (size, step) = (size.min(LARGEST_BLOCK), self.backwards as u32);
        let block = Block {
            size,
            born: books.sequence,
            site,
            origin: 0,
            step,
            saved_in: None,
            heap: heap_index,
            role,
            in_backward,
        };
        heap.add(
            &block,
            books.devices[heap.device].peak.mark,
            self.clock.ticks,
            self.clock.current(),
            books.now,
        );
        block
    }

    #[inline(always)]
    fn take_turn(&mut self, heap: u16, site: u32, size: u64, books: &Books) {
        let heap = &mut self.heaps[usize::from(heap)];
        let site = &mut heap.sites[site as usize];
        // The driver's calls come amid the allocator's, and some threads have no frames.
        let shows_progress = matches!(heap.kind, HeapKind::Tensors(_)) && site.stack != Stack::default();
        let call = match site.call.map(|call| call.routine) {
            Some(Routine::Backward) => Some(self.backwards),
            routine if shows_progress => {
                if routine == Some(Routine::OptimizerStep) && std::mem::take(&mut self.has_fresh_gradients) {
                    (self.optimizer_steps, self.backwards_stepped) =
                        (self.optimizer_steps + 1, self.backwards);
                }
                Some(self.calls.enter(site.call, site.in_thread)).filter(|_| routine.is_some())
            }
            _ => None,
        };
        if size <= WRAPPED_NUMBER {
            return;
        }
        let (bytes, blocks, tick, time) = (site.live, site.live_blocks, self.clock.ticks, books.now);
        let (backwards, forwards) = (self.backwards, self.calls.forwards);
        site.retention.allocate(
            call,
            books.sequence,
            Observation { iteration: 0, bytes, blocks, tick, time, backwards, forwards },
        );
    }

    #[inline(always)]
    pub(crate) fn remove_block(&mut self, block: &Block, books: &mut Books) {
        let heap = &mut self.heaps[usize::from(block.heap)];
        let device = &mut books.devices[heap.device];
        heap.remove(block, device.peak.mark, self.clock.current());
        if heap.is_tensors() {
            device.live = device.live.saturating_sub(block.size);
        }
    }

    /// Returns whether it was a known tensor.
    #[inline(always)]
    pub(crate) fn free(&mut self, address: u64, books: &mut Books) -> bool {
        let Some(block) = self.blocks.remove(&address) else {
            self.earlier.iter_mut().for_each(|earlier| earlier.note_free(self.clock.ticks));
            return false;
        };
        if let Some(earlier) = &mut self.earlier
            && self.heaps[usize::from(block.heap)].sites[block.site as usize].earlier.is_some()
        {
            earlier.note_free(self.clock.ticks);
        }
        let heap = &mut self.heaps[usize::from(block.heap)];
        heap.frees += 1;
        if !books.skips.lifetimes {
            let longest_life = &mut heap.sites[block.site as usize].longest_life;
            *longest_life = books.sequence.saturating_sub(block.born).max(*longest_life);
        }
        if books.skips.statistics {
            self.remove_block(&block, books);
            return true;
        }
        if block.role == Role::Activation && block.saved_in == Some(self.backwards as u32) {
            heap.drop_unused(block.site, block.size, self.backwards as u32);
        } else if block.saved_in.is_some() && self.passes_running > 0 && !self.pass_retains {
            let site = &mut heap.sites[block.site as usize];
            site.used += 1;
            site.retention.latest.used += block.size;
            site.used_later += u64::from(block.born < site.retention.turn_began && !site.in_backward);
        } else if block.role == Role::Gradient
            && self.passes_running == 0
            && std::mem::take(&mut self.has_fresh_gradients)
        {
            (self.optimizer_steps, self.backwards_stepped) = (self.optimizer_steps + 1, self.backwards);
        }
        heap.phases.note_free(&block);
        let is_full = heap.is_tensors() && heap.tape.note_free(&block, books.sequence);
        self.remove_block(&block, books);
        if is_full {
            self.close_window(usize::from(block.heap), books.code, books.sequence, true);
        }
        true
    }

    #[inline(always)]
    pub(crate) fn save(&mut self, address: u64, books: &Books) {
        let Some(block) = self.blocks.get_mut(&address) else { return };
        let heap = &mut self.heaps[usize::from(block.heap)];
        let (step, mark) = (self.backwards as u32, books.devices[heap.device].peak.mark);
        if !books.skips.statistics {
            if heap.is_tensors() {
                heap.tape.note_save(block, books.sequence);
            }
            heap.phases.note_save();
            if block.saved_in.is_none()
                && (block.in_backward || matches!(block.role, Role::Other | Role::Input))
            {
                heap.sites[block.site as usize].saved += 1;
            }
        }
        match block.saved_in.replace(step) {
            // What a backward pass makes and saves is for a later one, or for itself when it recomputes.
            None if block.in_backward => block.saved_in = Some(step.wrapping_sub(1)),
            None if block.role == Role::Other => heap.change_role(block, Role::Activation, mark),
            // Saved again a step later, it is something lasting, such as a weight or a table.
            Some(earlier) if earlier != step && block.role == Role::Activation => {
                heap.change_role(block, Role::Other, mark)
            }
            _ => (),
        }
    }

    pub(crate) fn send(&mut self, address: u64, stack: StackId, books: &Books) {
        *self.sends.entry(self.numbering.stack(stack)).or_default() += 1;
        let Some(block) = self.blocks.get_mut(&address) else { return };
        let heap = &mut self.heaps[usize::from(block.heap)];
        heap.sites[block.site as usize].sent += 1;
        heap.change_role(block, Role::Sent, books.devices[heap.device].peak.mark);
    }

    pub(crate) fn set_reserved(&mut self, heap: usize, bytes: u64) {
        let heap = &mut self.heaps[heap];
        heap.reserved = bytes;
        heap.peak_reserved = heap.peak_reserved.max(bytes);
        heap.reserved_series.note(self.clock.current(), bytes);
    }

    pub(crate) fn begin_backward(&mut self, backward: &Backward, books: &Books) {
        let stack = self.numbering.stack(backward.stack);
        self.heaps.iter_mut().for_each(|heap| heap.tape.note_backward(stack, books.sequence));
        self.backwards += 1;
        self.has_fresh_gradients |= backward.accumulates;
        self.pass_retains = backward.retain_graph;
        self.calls.interrupt();
        self.passes_running = self.passes_running.saturating_add(1);
        self.training = Some((self.training.map_or(self.clock.ticks, |(first, _)| first), self.clock.ticks));
        let site = self.backward_sites.entry(stack).or_default();
        let Backward { retain_graph, create_graph, accumulates, .. } = *backward;
        *site = BackwardSite { calls: site.calls + 1, retain_graph, create_graph, accumulates };
        self.heaps.iter_mut().for_each(|heap| heap.peak_in_training = heap.peak_in_training.max(heap.live));
    }

    /// What a backward pass leaves behind is gradients.
    pub(crate) fn end_backward(&mut self, books: &Books) {
        self.passes_running = self.passes_running.saturating_sub(1);
        for address in self.born_in_backward.drain(..) {
            let Some(block) = self.blocks.get_mut(&address) else { continue };
            let heap = &mut self.heaps[usize::from(block.heap)];
            if block.role == Role::Other && block.in_backward {
                heap.change_role(block, Role::Gradient, books.devices[heap.device].peak.mark);
            }
        }
        self.close_windows(books.code, books.sequence, false);
        if self.backwards == 1 {
            self.heaps.iter_mut().for_each(|heap| heap.first_step = heap.accounts_at_peak());
        }
    }

    pub(crate) fn mark(&mut self, name: &str, books: &Books) {
        self.close_spans(Some(name), books.code, books.sequence);
        if self.marks.len() == MARKS_KEPT {
            self.marks = self.marks.drain(..).step_by(2).collect();
        }
        self.marks.push((books.now, name.into()));
    }

    pub(crate) fn sample_host(&mut self, memory: HostMemory) {
        let (_, highest) = self.host.get_or_insert((memory, memory));
        if memory.private > highest.private {
            *highest = memory;
        }
    }

    /// Whether a live block is taken to last through a gap at this sequence number.
    ///
    /// Any block may have been freed in the gap, and a lost free would look like a leak. But forgetting them all
    /// would forget the model, and all that has leaked so far. So a block stays if it is much older than any that
    /// its line has freed. If that is wrong, the block goes when its address is used again.
    pub fn outlasts_gap(&self, block: &Block, sequence: u64) -> bool {
        let site = &self.heaps[usize::from(block.heap)].sites[block.site as usize];
        sequence.saturating_sub(block.born) > site.longest_life.saturating_mul(2)
    }

    pub(crate) fn lose_events(&mut self, count: u64, books: &mut Books) {
        self.dropped = self.dropped.saturating_add(count);
        // A pass's end may be among them.
        self.passes_running = 0;
        self.close_windows(books.code, books.sequence, true);
        let mut blocks = std::mem::take(&mut self.blocks);
        let forgotten: Vec<_> =
            blocks.extract_if(|_, block| !self.outlasts_gap(block, books.sequence)).collect();
        self.blocks = blocks;
        for block in forgotten.into_iter().map(|(_, block)| block).chain(self.driver.forget_blocks()) {
            self.remove_block(&block, books);
        }
        for heap in &mut self.heaps {
            heap.current_graph = Default::default();
            for site in heap.sites.iter_mut().filter(|site| site.live_blocks == 0) {
                (site.series, site.retention) = Default::default();
            }
        }
    }

    /// Makes what is live now the starting level, so that it does not look like growth.
    pub(crate) fn begin_history(&mut self) {
        self.clock = Clock::default();
        self.born_in_backward.clear();
        self.heaps.iter_mut().for_each(Heap::begin_history);
    }

    /// Gives the live blocks what a checkpoint leaves out of them.
    pub(crate) fn complete_blocks(&mut self) {
        for block in self.blocks.values_mut() {
            let site =
                self.heaps.get(usize::from(block.heap)).and_then(|heap| heap.sites.get(block.site as usize));
            block.in_backward = site.is_some_and(|site| site.in_backward);
        }
    }

    /// Whether its tensors' events can matter to a replay of the ledger's devices of these indexes.
    pub fn bears_on(&self, devices: &[usize]) -> bool {
        let mut used = self.heaps.iter().map(|heap| &heap.device).chain(self.driver.ordinals.values());
        // What it held before an attach moves the sequence numbers, and depends on which of its blocks are known.
        self.earlier.is_some() || used.any(|device| devices.contains(device))
    }

    pub(crate) fn exit(&mut self, books: &mut Books) {
        self.close_windows(books.code, books.sequence, false);
        self.close_spans(None, books.code, books.sequence);
        (self.ended, self.lifetime.1) = (Some(books.now), books.sequence);
        for heap in &mut self.heaps {
            heap.close();
            if heap.is_tensors() {
                books.devices[heap.device].live = books.devices[heap.device].live.saturating_sub(heap.live);
            }
        }
        books.devices.iter_mut().for_each(|device| device.residents.retain(|&id| id != self.id));
        self.driver.close(self.clock.ticks, books.now);
        (self.blocks, self.sites, self.numbering, self.born_in_backward) = Default::default();
        self.site_cache = SiteCache::default();
    }
}
