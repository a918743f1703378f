//! One process's memory of one kind on one device, divided by the stack that allocated it.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use vramscope_recording::Time;
use vramscope_terms::Role;
use vramscope_wire::{Space, StackId};

use crate::phases::{Hint, Phases};
use crate::{Call, Holder, Retention, Series, Stack, Tape};

/// GPUs are the process's own ordinals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HeapKind {
    Tensors(Space),
    /// What PyTorch's allocator took from the driver.
    Segments(u8),
    /// What other libraries took from the driver.
    Libraries(u8),
    Managed(u8),
    Pinned,
    /// Other processes' memory, mapped by CUDA IPC.
    Imported(u8),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Heap {
    pub kind: HeapKind,
    /// Its index among the ledger's devices.
    pub device: usize,
    pub allocations: u64,
    pub frees: u64,
    pub live: u64,
    pub peak: u64,
    pub peak_time: Time,
    pub series: Series,
    /// What the caching allocator holds, live or idle.
    pub reserved: u64,
    pub peak_reserved: u64,
    pub reserved_series: Series,
    /// What it held already when its history began. The peak that needed this was not seen.
    #[serde(default)]
    pub first_reserved: u64,
    /// Idle cache that live blocks keep from being given back. Only a snapshot shows it.
    #[serde(default)]
    #[serde(rename = "splinters")]
    pub cache_between_blocks: u64,
    /// The most that was live at the start of a backward pass, or during one.
    pub peak_in_training: u64,
    /// What was live at the peak of the first step.
    pub first_step: Vec<Account>,
    /// The largest autograd graph that was dropped with no backward pass.
    pub unused_graph: SavedGraph,
    pub sites: Vec<Site>,
    /// The ledger's sequence number at its peak.
    pub peak_mark: u64,
    #[serde(default)]
    pub tape: Tape,
    #[serde(default)]
    pub(crate) phases: Phases,
    #[serde(rename = "burst")]
    pub(crate) current_graph: SavedGraph,
    site_index: FxHashMap<(Stack, bool, Option<String>), u32>,
    /// See [`crate::Ledger::skip_statistics`].
    #[serde(skip)]
    pub(crate) skips_statistics: bool,
}

/// Saved blocks that were freed one after another.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedGraph {
    pub bytes: u64,
    pub blocks: u64,
    pub largest: u64,
    /// The heap's live bytes just before.
    pub live: u64,
    pub by_site: FxHashMap<u32, u64>,
    /// Another of about its size was dropped too, with no backward pass between them.
    pub is_repeated: bool,
    /// Backward passes so far.
    step: u32,
}

/// What a free changes comes first, in one cache line. A job has more sites than the cache has room for.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[repr(C, align(64))]
pub struct Site {
    pub stack: Stack,
    pub in_backward: bool,
    /// What its new blocks are taken to be.
    pub role: Role,
    /// The longest that any of its freed blocks lived, in the ledger's sequence numbers.
    pub(crate) longest_life: u64,
    /// Blocks that autograd saved, and of those, the ones that were freed with no backward pass in between.
    pub saved: u64,
    pub saved_in_vain: u64,
    pub allocations: u64,
    pub live_blocks: u64,
    pub live: u64,
    pub most_blocks: u64,
    pub first_block: u64,
    pub smallest_block: u64,
    pub largest_block: u64,
    pub first_tick: u64,
    pub last_tick: u64,
    pub(crate) balances: Vec<Balance>,
    pub series: Series,
    pub call: Option<Call>,
    pub(crate) in_thread: bool,
    pub(crate) hint: Hint,
    #[serde(rename = "climb")]
    pub retention: Retention,
    /// Saved blocks that a backward pass freed, and of those, the ones whose line had begun its next turn.
    pub used: u64,
    pub used_later: u64,
    pub sent: u64,
    pub holders: Vec<Holder>,
    /// The most live bytes that a complete census could not trace to any holder.
    pub untraced: u64,
    pub library: Option<String>,
    /// For memory from before the recording began, which has no stack: what holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earlier: Option<String>,
}

/// A site's live bytes in one role.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub site: u32,
    pub role: Role,
    pub bytes: u64,
}

/// The sequence numbers of the heap's own peak and of its device's.
pub(crate) type Marks = [u64; 2];

/// Peaks are set too often to copy every balance each time. Instead a balance puts its value aside at
/// its first change after a peak.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Balance {
    role: Role,
    live: u64,
    marks: Marks,
    at_marks: [u64; 2],
}

impl Balance {
    fn at(&self, which: usize, mark: u64) -> u64 {
        if self.marks[which] == mark { self.at_marks[which] } else { self.live }
    }
}

impl Site {
    #[inline(always)]
    fn balance(&mut self, role: Role, marks: Marks) -> &mut Balance {
        let index = self
            .balances
            .iter()
            .position(|balance| balance.role == role)
            .unwrap_or_else(|| self.open_balance(role));
        let balance = &mut self.balances[index];
        if balance.marks[0] != marks[0] || balance.marks[1] != marks[1] {
            balance.at_marks = [balance.at(0, marks[0]), balance.at(1, marks[1])];
            balance.marks = marks;
        }
        balance
    }

    #[cold]
    fn open_balance(&mut self, role: Role) -> usize {
        self.balances.reserve_exact(1);
        self.balances.push(Balance { role, live: 0, marks: [0; 2], at_marks: [0; 2] });
        self.balances.len() - 1
    }

    pub fn live_as(&self, role: Role) -> u64 {
        self.balances.iter().find(|balance| balance.role == role).map_or(0, |balance| balance.live)
    }
}

/// A live allocation. In this order its fields are copied whole, so reading one just after a move does not stall.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[repr(C)]
pub struct Block {
    pub size: u64,
    /// The ledger's sequence number when it was allocated.
    pub born: u64,
    /// The count of backward passes when it was last saved, and when it was allocated.
    pub saved_in: Option<u32>,
    pub step: u32,
    pub site: u32,
    /// The process's own number for the stack or operation that allocated it.
    #[serde(default)]
    pub origin: StackId,
    pub heap: u16,
    pub role: Role,
    /// As its site says. The site would miss the processor's cache in a timeline's replay.
    #[serde(skip)]
    pub(crate) in_backward: bool,
}

impl Heap {
    pub fn new(kind: HeapKind, device: usize) -> Heap {
        Heap {
            kind,
            device,
            allocations: 0,
            frees: 0,
            live: 0,
            peak: 0,
            peak_time: Time(0),
            series: Series::default(),
            reserved: 0,
            peak_reserved: 0,
            reserved_series: Series::default(),
            first_reserved: 0,
            cache_between_blocks: 0,
            peak_in_training: 0,
            first_step: Vec::new(),
            unused_graph: SavedGraph::default(),
            sites: Vec::new(),
            peak_mark: 0,
            tape: Tape::default(),
            phases: Phases::default(),
            current_graph: SavedGraph::default(),
            site_index: FxHashMap::default(),
            skips_statistics: false,
        }
    }

    /// The driver's heaps go on as before, since a device's split is made from their sites.
    pub(crate) fn skip_statistics(&mut self) {
        self.skips_statistics = self.is_tensors();
    }

    /// Whether its bytes are tensors that count towards its device's total.
    #[inline]
    pub fn is_tensors(&self) -> bool {
        matches!(self.kind, HeapKind::Tensors(Space::Cpu | Space::Gpu(_)))
    }

    pub(crate) fn site_index(&mut self, site: Site) -> u32 {
        let name = site.library.clone().or_else(|| site.earlier.clone());
        *self.site_index.entry((site.stack, site.in_backward, name)).or_insert_with(|| {
            self.sites.push(site);
            self.sites.len() as u32 - 1
        })
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, block: &Block, device_mark: u64, tick: u64, bucket: usize, now: Time) {
        match self.skips_statistics {
            true => self.live += block.size,
            false => self.add_with_statistics(block, device_mark, tick, bucket, now),
        }
    }

    #[inline(always)]
    fn add_with_statistics(&mut self, block: &Block, device_mark: u64, tick: u64, bucket: usize, now: Time) {
        self.end_burst();
        let site = &mut self.sites[block.site as usize];
        site.balance(block.role, [self.peak_mark, device_mark]).live += block.size;
        site.allocations += 1;
        site.live_blocks += 1;
        site.most_blocks = site.most_blocks.max(site.live_blocks);
        site.first_block = if site.allocations == 1 { block.size } else { site.first_block };
        site.smallest_block =
            if site.allocations == 1 { block.size } else { site.smallest_block.min(block.size) };
        site.live += block.size;
        site.largest_block = site.largest_block.max(block.size);
        site.last_tick = tick;
        site.series.note(bucket, site.live);
        self.allocations += 1;
        self.live += block.size;
        self.series.note(bucket, self.live);
        self.tape.note_level(self.live, block.born);
        if site.in_backward {
            self.peak_in_training = self.peak_in_training.max(self.live);
        }
        if self.live > self.peak {
            (self.peak, self.peak_mark, self.peak_time) = (self.live, block.born, now);
        }
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, block: &Block, device_mark: u64, bucket: usize) {
        self.live -= block.size;
        if self.skips_statistics {
            return;
        }
        let site = &mut self.sites[block.site as usize];
        site.balance(block.role, [self.peak_mark, device_mark]).live -= block.size;
        site.live_blocks -= 1;
        site.live -= block.size;
        site.series.note(bucket, site.live);
        self.series.note(bucket, self.live);
    }

    /// What a block is for comes out after it is made, so the change reaches back to peaks that it lived through.
    pub(crate) fn change_role(&mut self, block: &mut Block, role: Role, device_mark: u64) {
        if self.skips_statistics {
            block.role = role;
            return;
        }
        let (site, marks) = (&mut self.sites[block.site as usize], [self.peak_mark, device_mark]);
        let at_marks = marks.map(|mark| if block.born <= mark { block.size } else { 0 });
        let old = site.balance(block.role, marks);
        old.live -= block.size;
        old.at_marks = [0, 1].map(|which| old.at_marks[which].saturating_sub(at_marks[which]));
        let new = site.balance(role, marks);
        new.live += block.size;
        new.at_marks = [0, 1].map(|which| new.at_marks[which] + at_marks[which]);
        block.role = role;
    }

    /// A block that was saved in this step has been freed with no backward pass.
    pub(crate) fn drop_unused(&mut self, site: u32, size: u64, step: u32) {
        self.sites[site as usize].saved_in_vain += 1;
        self.current_graph.live = self.current_graph.live.max(self.live);
        self.current_graph.step = step;
        self.current_graph.bytes += size;
        self.current_graph.blocks += 1;
        self.current_graph.largest = self.current_graph.largest.max(size);
        *self.current_graph.by_site.entry(site).or_default() += size;
    }

    #[inline(always)]
    pub(crate) fn end_burst(&mut self) {
        if self.current_graph.blocks > 0 {
            self.compare_dropped_graph();
        }
    }

    #[inline(never)]
    fn compare_dropped_graph(&mut self) {
        let (graph, largest) = (std::mem::take(&mut self.current_graph), &mut self.unused_graph);
        let is_alike = graph.bytes.abs_diff(largest.bytes) * 2 <= graph.bytes.max(largest.bytes);
        let is_repeated = is_alike && (largest.is_repeated || graph.step == largest.step);
        largest.is_repeated |= is_repeated;
        if (graph.bytes, graph.live) > (largest.bytes, largest.live) {
            *largest = SavedGraph { is_repeated, ..graph };
        }
    }

    pub(crate) fn all_series(&mut self) -> impl Iterator<Item = &mut Series> {
        self.sites
            .iter_mut()
            .map(|site| &mut site.series)
            .chain([&mut self.series, &mut self.reserved_series])
    }

    pub(crate) fn begin_history(&mut self) {
        self.tape.begin_history();
        (self.allocations, self.first_reserved) = (0, self.reserved);
        (self.series, self.reserved_series) = (Series::level(self.live), Series::level(self.reserved));
        for site in &mut self.sites {
            (site.allocations, site.first_tick, site.last_tick, site.series) =
                (0, 0, 0, Series::level(site.live));
            site.retention = Retention::default();
        }
    }

    /// Lets go of what only new events need.
    pub(crate) fn close(&mut self) {
        self.end_burst();
        self.site_index = FxHashMap::default();
        self.sites.shrink_to_fit();
        self.tape.shrink_to_fit();
    }

    pub fn live_accounts(&self) -> Vec<Account> {
        self.accounts(|balance| balance.live)
    }

    pub fn accounts_at_peak(&self) -> Vec<Account> {
        self.accounts(|balance| balance.at(0, self.peak_mark))
    }

    pub fn accounts_at_device_peak(&self, mark: u64) -> Vec<Account> {
        self.accounts(|balance| balance.at(1, mark))
    }

    fn accounts(&self, bytes: impl Fn(&Balance) -> u64) -> Vec<Account> {
        let balances = (0..)
            .zip(&self.sites)
            .flat_map(|(site, Site { balances, .. })| balances.iter().map(move |b| (site, b)));
        let accounts =
            balances.map(|(site, balance)| Account { site, role: balance.role, bytes: bytes(balance) });
        accounts.filter(|account| account.bytes > 0).collect()
    }
}
