//! What one process has from the CUDA driver: contexts, libraries' memory, and IPC.

mod contexts;
mod sleep;

use std::collections::BTreeMap;

pub use contexts::Context;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use vramscope_recording::{ProcessId, Time};
use vramscope_terms::Device;
use vramscope_wire::Space;
use vramscope_wire::driver::{Driver, Owner, Route};

use crate::device::{self, DeviceState};
use crate::engine::EngineSites;
use crate::heap::Block;
use crate::{Books, HeapKind, LARGEST_BLOCK, Ledger, Process, Remainder, Series, Site, Stack};

/// The driver hands out device memory in pages of this size, and packs small requests into them.
const PAGE: u64 = 2 << 20;
const STRANDED_KEPT: usize = 256;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DriverState {
    pub contexts: Vec<Context>,
    /// By the ledger's device index.
    pub remainders: BTreeMap<usize, Remainder>,
    /// By address.
    pub imports: BTreeMap<u64, Import>,
    /// Processes that it imported from, with the first import's stack.
    pub exporters: BTreeMap<ProcessId, Stack>,
    /// Imports that it still held when their exporter exited.
    pub stranded: Vec<Stranded>,
    /// The stacks from which it exported memory.
    pub exports: BTreeMap<Stack, u64>,
    pub(crate) engine_sites: EngineSites,
    pub(crate) code_loaded: Option<Time>,
    /// The ledger's device index for each of its ordinals.
    pub(crate) ordinals: BTreeMap<u8, usize>,
    blocks: FxHashMap<u64, (Block, Route)>,
    /// The context of each block that is not in a primary one.
    homes: FxHashMap<u64, u64>,
    /// The allocator's segments whose pages are unmapped, by address.
    sleepers: BTreeMap<u64, Block>,
    /// Handles by a number of our own, since the driver reuses a released one's while it is still mapped.
    handles: FxHashMap<u64, Handle>,
    handle_numbers: FxHashMap<u64, u64>,
    mappings: BTreeMap<u64, u64>,
    /// Each stream-ordered pool's ordinal and size, and how much of each ordinal's pools libraries use.
    pools: BTreeMap<u64, (u8, u64)>,
    pooled: BTreeMap<u8, u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Import {
    pub(crate) block: Block,
    exporter: Option<ProcessId>,
    /// Its index in [`DriverState::stranded`].
    stranded: Option<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stranded {
    pub exporter: ProcessId,
    pub heap: usize,
    pub site: u32,
    pub bytes: u64,
    /// The importer's tick and the time, when the exporter exited and when the import was let go.
    pub from: (u64, Time),
    pub until: Option<(u64, Time)>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Handle {
    references: u32,
    memory: HandleMemory,
    /// Where it was mapped, if something other than the allocator unmapped it.
    #[serde(default)]
    sleeps_at: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
enum HandleMemory {
    Own(Block),
    /// A tensor segment of another process. Its size shows when it is mapped.
    Imported {
        site: (u16, u32),
        exporter: Option<ProcessId>,
    },
}

impl DriverState {
    /// Without NVML, or for a snapshot, the ordinal stands in for nvidia-smi's index.
    pub(crate) fn device_index(
        &mut self,
        id: ProcessId,
        ordinal: Option<u8>,
        devices: &mut Vec<DeviceState>,
    ) -> usize {
        let Some(ordinal) = ordinal else { return device::index_of(devices, Device::Cpu) };
        let index = *self
            .ordinals
            .entry(ordinal)
            .or_insert_with(|| device::index_of(devices, Device::Gpu(ordinal.into())));
        if !devices[index].residents.contains(&id) {
            devices[index].residents.push(id);
        }
        index
    }

    /// The process's own number for the ledger's device of this index.
    pub fn ordinal_of(&self, device: usize) -> Option<u8> {
        self.ordinals.iter().find(|(_, index)| **index == device).map(|(ordinal, _)| *ordinal)
    }

    /// What it has from the driver, by address, and whether that is a mapping of virtual memory.
    pub fn ranges(&self) -> impl Iterator<Item = (u64, &Block, bool)> {
        let mapped =
            self.mappings.iter().filter_map(|(&address, number)| match &self.handles.get(number)?.memory {
                HandleMemory::Own(block) => Some((address, block, true)),
                HandleMemory::Imported { .. } => None,
            });
        self.blocks.iter().map(|(&address, (block, _))| (address, block, false)).chain(mapped)
    }

    pub fn holds(&self, address: u64) -> bool {
        self.blocks.contains_key(&address)
    }

    pub(crate) fn block_at(&self, address: u64) -> Option<Block> {
        self.blocks.get(&address).map(|(block, _)| *block)
    }

    /// The part of its stream-ordered pools that no library is using.
    pub(crate) fn spare_in_pools(&self, ordinal: u8) -> u64 {
        let total: u64 = self.pools.values().filter(|(on, _)| *on == ordinal).map(|(_, bytes)| bytes).sum();
        total.saturating_sub(self.pooled.get(&ordinal).copied().unwrap_or(0))
    }

    pub(crate) fn stranded_on(&self, device: usize, process: &Process) -> u64 {
        let stranded =
            self.imports.values().filter(|import| import.stranded.is_some()).map(|import| import.block);
        stranded
            .filter(|block| process.heaps[usize::from(block.heap)].device == device)
            .map(|block| block.size)
            .sum()
    }

    pub(crate) fn all_series(&mut self) -> impl Iterator<Item = &mut Series> {
        self.remainders.values_mut().map(|remainder| &mut remainder.unexplained_series)
    }

    pub(crate) fn forget_blocks(&mut self) -> Vec<Block> {
        let own =
            |handle: Handle| if let HandleMemory::Own(block) = handle.memory { Some(block) } else { None };
        (self.handle_numbers, self.mappings, self.pooled, self.homes, self.sleepers) = Default::default();
        let blocks = std::mem::take(&mut self.blocks).into_values().map(|(block, _)| block);
        let imports = std::mem::take(&mut self.imports).into_values().map(|import| import.block);
        blocks.chain(imports).chain(std::mem::take(&mut self.handles).into_values().filter_map(own)).collect()
    }

    pub(crate) fn close(&mut self, tick: u64, now: Time) {
        self.stranded.iter_mut().for_each(|stranded| _ = stranded.until.get_or_insert((tick, now)));
        self.forget_blocks();
    }
}

impl Ledger {
    pub(crate) fn apply_driver(&mut self, id: ProcessId, event: &Driver) {
        let exporter = match event {
            Driver::Import { token, .. } => self.exporters.get(token).copied(),
            Driver::ImportHandle { .. } => self.only_other_exporter(id),
            _ => None,
        };
        if let Driver::Export { token, .. } = event {
            self.exporters.insert(*token, id);
        }
        let (process, mut books) = self.open(id);
        process.apply_driver(event, exporter, &mut books);
        self.recount_for(id);
    }

    pub(crate) fn free_driver_block(&mut self, id: ProcessId, address: u64) {
        self.apply_driver(id, &Driver::Free { address });
    }

    fn recount_for(&mut self, id: ProcessId) {
        let devices: Vec<usize> = self.processes[id as usize].driver.ordinals.values().copied().collect();
        devices.into_iter().for_each(|device| self.recount(device));
    }

    /// A shareable handle is a descriptor, which says nothing of its sender. So that is known only if there
    /// is just one candidate.
    fn only_other_exporter(&self, id: ProcessId) -> Option<ProcessId> {
        let mut senders =
            self.processes.iter().filter(|p| p.id != id && p.ended.is_none() && !p.sends.is_empty());
        senders.next().filter(|_| senders.next().is_none()).map(|process| process.id)
    }

    pub(crate) fn strand_imports_of(&mut self, exporter: ProcessId) {
        if self.processes[exporter as usize].driver.exports.is_empty() {
            return;
        }
        for process in &mut self.processes {
            let DriverState { imports, stranded, .. } = &mut process.driver;
            for import in imports.values_mut().filter(|import| import.exporter == Some(exporter)) {
                import.stranded = Some(stranded.len());
                if stranded.len() < STRANDED_KEPT {
                    let Block { heap, site, size, .. } = import.block;
                    let from = (process.clock.ticks, self.now);
                    stranded.push(Stranded {
                        exporter,
                        heap: heap.into(),
                        site,
                        bytes: size,
                        from,
                        until: None,
                    });
                }
            }
        }
    }
}

impl Process {
    fn apply_driver(&mut self, event: &Driver, exporter: Option<ProcessId>, books: &mut Books) {
        match *event {
            Driver::Device { device, ref uuid, total } => {
                let index = device::index_of_uuid(books.devices, uuid, device, total);
                self.driver.ordinals.insert(device, index);
            }
            Driver::Context { id, device, stack, ref thread, ref native } => {
                let device = self.driver.device_index(self.id, Some(device), books.devices);
                self.open_context(Context {
                    id,
                    device,
                    stack: if stack == 0 { self.latest_stack } else { self.numbering.stack(stack) },
                    stack_is_nearby: stack == 0,
                    thread: thread.clone(),
                    native: native.clone(),
                    opened: books.now,
                    open: true,
                });
            }
            Driver::ContextEnd { id } => self.end_context(id, books),
            Driver::InContext { address, context } => _ = self.driver.homes.insert(address, context),
            Driver::Sleep { address, size } => self.begin_sleep(address, size),
            Driver::Alloc { key, size, device, route, ref owner, stack } => {
                let block =
                    self.take_from_driver(size, device, route, owner, self.numbering.stack(stack), books);
                if matches!(route, Route::Virtual | Route::PinnedVirtual) {
                    self.add_handle(key, HandleMemory::Own(block), books.sequence);
                } else if let Some((stale, route)) = self.driver.blocks.insert(key, (block, route)) {
                    self.return_to_driver(&stale, route, books);
                }
            }
            Driver::Free { address } => self.free_from_driver(address, books),
            Driver::Map { address, size, handle } => self.map(address, size, handle, books),
            Driver::Unmap { address, size } => {
                let mapped: Vec<u64> = self
                    .driver
                    .mappings
                    .range(address..address.saturating_add(size))
                    .map(|(at, _)| *at)
                    .collect();
                for address in mapped {
                    self.end_import(address, books);
                    let number = self.driver.mappings.remove(&address);
                    self.release_handle(number, books);
                }
            }
            Driver::Retain { handle } => {
                let number = self.driver.handle_numbers.get(&handle);
                number
                    .and_then(|number| self.driver.handles.get_mut(number))
                    .into_iter()
                    .for_each(|h| h.references += 1);
            }
            Driver::Release { handle } => {
                self.release_handle(self.driver.handle_numbers.get(&handle).copied(), books)
            }
            Driver::Pool { pool, device, bytes } => {
                self.driver.pools.insert(pool, (device, bytes.min(LARGEST_BLOCK)));
                self.settle_pools(device, books);
            }
            Driver::Export { stack, .. } | Driver::ExportHandle { stack, .. } => {
                *self.driver.exports.entry(self.numbering.stack(stack)).or_default() += 1;
            }
            Driver::Import { address, size, device, stack, .. } => {
                let site = self.import_site(device, self.numbering.stack(stack), exporter, books);
                self.begin_import(address, size, site, exporter, books);
            }
            Driver::ImportEnd { address } => self.end_import(address, books),
            Driver::ImportHandle { handle, device, owner: Owner::Allocator, stack } => {
                let site = self.import_site(device, self.numbering.stack(stack), exporter, books);
                self.add_handle(handle, HandleMemory::Imported { site, exporter }, books.sequence);
            }
            Driver::ImportHandle { handle, .. } => _ = self.driver.handle_numbers.remove(&handle),
            Driver::CodeLoaded => self.driver.code_loaded = Some(books.now),
        }
    }

    fn free_from_driver(&mut self, address: u64, books: &mut Books) {
        self.driver.homes.remove(&address);
        match self.driver.blocks.remove(&address) {
            Some((block, route)) => self.return_to_driver(&block, route, books),
            // Memory from a pool may also be freed the ordinary way.
            None => _ = self.free(address, books),
        }
    }

    fn take_from_driver(
        &mut self,
        size: u64,
        device: u8,
        route: Route,
        owner: &Owner,
        stack: Stack,
        books: &mut Books,
    ) -> Block {
        let size = size.min(LARGEST_BLOCK);
        let library = if let Owner::Library(name) = owner { Some(name.clone()) } else { None };
        let kind = match route {
            Route::Pinned | Route::PinnedVirtual => HeapKind::Pinned,
            Route::Managed => HeapKind::Managed(device),
            _ if library.is_none() => HeapKind::Segments(device),
            _ => HeapKind::Libraries(device),
        };
        let size = if route == Route::Linear && size > PAGE / 2 { size.next_multiple_of(PAGE) } else { size };
        let site = self.site_index(kind, Site { stack, library, ..Site::default() }, books);
        self.driver.engine_sites.note(kind, site, stack, books.code);
        let block = self.add_block(site, size, books);
        self.count_driver_block(&block, route, size as i64, books);
        block
    }

    fn return_to_driver(&mut self, block: &Block, route: Route, books: &mut Books) {
        self.heaps[usize::from(block.heap)].frees += 1;
        self.remove_block(block, books);
        self.count_driver_block(block, route, -(block.size as i64), books);
    }

    /// The allocator reports its total only with a tensor, so `empty_cache` shows only here.
    fn count_driver_block(&mut self, block: &Block, route: Route, change: i64, books: &mut Books) {
        match self.heaps[usize::from(block.heap)].kind {
            HeapKind::Segments(device) => {
                let heap = self.heap_index(HeapKind::Tensors(Space::Gpu(device)), books);
                let reserved = self.heaps[heap].reserved.saturating_add_signed(change);
                // Only the allocator's own figure may set a peak: a failing request takes and returns much.
                if change < 0 {
                    self.set_reserved(heap, reserved)
                } else {
                    self.heaps[heap].reserved = reserved
                }
            }
            HeapKind::Libraries(device) if route == Route::Pool => {
                let pooled = self.driver.pooled.entry(device).or_default();
                *pooled = pooled.saturating_add_signed(change);
                self.settle_pools(device, books);
            }
            _ => (),
        }
    }

    /// Under cudaMallocAsync the pools are the allocator's cache. With the caching allocator they are a library's.
    fn settle_pools(&mut self, device: u8, books: &mut Books) {
        if self.heap(HeapKind::Segments(device)).is_none() {
            let heap = self.heap_index(HeapKind::Tensors(Space::Gpu(device)), books);
            self.set_reserved(heap, self.driver.spare_in_pools(device));
        }
    }

    fn add_handle(&mut self, handle: u64, memory: HandleMemory, number: u64) {
        self.driver.handle_numbers.insert(handle, number);
        self.driver.handles.insert(number, Handle { references: 1, memory, sleeps_at: None });
    }

    fn map(&mut self, address: u64, size: u64, handle: u64, books: &mut Books) {
        let Some(&number) = self.driver.handle_numbers.get(&handle) else { return };
        let Some(handle) = self.driver.handles.get_mut(&number) else { return };
        (handle.references, handle.sleeps_at) = (handle.references + 1, None);
        self.driver.mappings.insert(address, number);
        match handle.memory {
            HandleMemory::Imported { site, exporter } => {
                self.begin_import(address, size, site, exporter, books)
            }
            HandleMemory::Own(_) => self.wake(address, number, books),
        }
    }

    fn release_handle(&mut self, number: Option<u64>, books: &mut Books) {
        let Some((number, handle)) =
            number.and_then(|number| Some((number, self.driver.handles.get_mut(&number)?)))
        else {
            return;
        };
        handle.references -= 1;
        if handle.references == 0
            && let Some(Handle { memory: HandleMemory::Own(block), sleeps_at, .. }) =
                self.driver.handles.remove(&number)
        {
            let is_segment = matches!(self.heaps[usize::from(block.heap)].kind, HeapKind::Segments(_));
            match sleeps_at.filter(|_| is_segment) {
                // The allocator's own total stays as it is.
                Some(address) => {
                    self.remove_block(&block, books);
                    self.driver.sleepers.insert(address, block);
                }
                None => self.return_to_driver(&block, Route::Virtual, books),
            }
        }
        if self.driver.handle_numbers.len() > 2 * self.driver.handles.len() + 1024 {
            self.driver.handle_numbers.retain(|_, number| self.driver.handles.contains_key(number));
        }
    }

    fn import_site(
        &mut self,
        device: u8,
        stack: Stack,
        exporter: Option<ProcessId>,
        books: &mut Books,
    ) -> (u16, u32) {
        if let Some(exporter) = exporter {
            self.driver.exporters.entry(exporter).or_insert(stack);
        }
        self.site_index(HeapKind::Imported(device), Site { stack, ..Site::default() }, books)
    }

    fn begin_import(
        &mut self,
        address: u64,
        size: u64,
        site: (u16, u32),
        exporter: Option<ProcessId>,
        books: &mut Books,
    ) {
        self.end_import(address, books);
        let block = self.add_block(site, size, books);
        self.driver.imports.insert(address, Import { block, exporter, stranded: None });
    }

    fn end_import(&mut self, address: u64, books: &mut Books) {
        let Some(import) = self.driver.imports.remove(&address) else { return };
        self.remove_block(&import.block, books);
        if let Some(stranded) = import.stranded.and_then(|index| self.driver.stranded.get_mut(index)) {
            stranded.until = Some((self.clock.ticks, books.now));
        }
    }
}
