//! Replays a recording into who held what, where and when. It infers roles, routines and what a context
//! costs, and leaves to diagnosis whether any of that is a problem. Its size depends on how many lines allocate, not
//! on how long the job runs.
//!
//! A checkpoint is this state by its serde names. Add fields with defaults, never rename one, and raise
//! `CHECKPOINT_VERSION` once in each release that adds any.

mod allocator;
mod census;
mod code;
mod device;
mod driver;
mod earlier;
mod engine;
mod failure;
mod folding;
mod heap;
mod load;
mod migration;
mod models;
mod names;
pub mod nodes;
mod operations;
mod ownership;
mod phases;
mod process;
mod retention;
mod roaming;
mod roles;
mod routines;
mod series;
mod share;
mod site_cache;
mod steps;
mod tape;
mod turns;

pub use allocator::Allocator;
pub use census::{CensusFacts, Holder};
pub use code::{Code, Place, Stack};
pub use device::{CardPeak, DeviceState, Peak, Split};
pub use driver::{Context, DriverState, Stranded};
pub use earlier::Earlier;
pub use engine::{Division, Engine, Turns, Wakefulness};
pub use failure::{Failure, Neighbour};
pub use folding::Folding;
pub use heap::{Account, Block, Heap, HeapKind, SavedGraph, Site};
pub use load::Loaded;
pub use models::{FoundModule, LatestCall, Model, Models};
pub use names::Title;
pub use operations::{Module, Operation, Operations};
pub use ownership::Owned;
pub use phases::{Activity, Phase};
pub use process::{BackwardSite, Process};
pub use retention::{Observation, Retention, Run};
pub use routines::{Call, Routine};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
pub use series::{Bucket, Clock, Level, Series};
pub use share::{Remainder, Share};
pub use tape::{Life, Tape, Window};
pub use turns::Turn;
use vramscope_recording::{Entry, Job, ProcessId, Record, Time};
use vramscope_terms::Device;
use vramscope_wire::{Detail, Event, Space};

/// Larger sizes come only from damage, and would overflow sums.
const LARGEST_BLOCK: u64 = 1 << 44;

/// One machine's part of a job.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// Absent where the evidence is a snapshot.
    pub job: Option<Job>,
    pub exit_status: Option<i32>,
    /// The name of the signal that killed the job.
    pub fatal_signal: Option<String>,
    pub now: Time,
    /// By [`ProcessId`].
    pub processes: Vec<Process>,
    pub devices: Vec<DeviceState>,
    pub code: Code,
    pub notices: Vec<String>,
    /// A notice says that some of the job was not recorded.
    pub has_uncounted_gap: bool,
    /// Counts events, to say which of two came first.
    sequence: u64,
    /// Who exported each IPC handle.
    exporters: FxHashMap<u64, ProcessId>,
    #[serde(skip)]
    skips: Skips,
}

impl Ledger {
    /// Entries that name an unknown process or block are ignored: they follow a gap, or a fork.
    pub fn apply(&mut self, entry: &Entry) {
        self.apply_inline(entry);
    }

    pub fn apply_all(&mut self, entries: &[Entry]) {
        entries.iter().for_each(|entry| self.apply_inline(entry));
    }

    /// Counts an entry and its time, and does nothing else with it.
    #[inline]
    pub fn pass_over(&mut self, entry: &Entry) {
        self.sequence += 1;
        self.now = self.now.max(entry.time());
    }

    #[inline(always)]
    fn apply_inline(&mut self, entry: &Entry) {
        self.pass_over(entry);
        match entry {
            Entry::Record(_, record) => self.apply_record(record),
            Entry::Event(_, id, event) => {
                let Some(process) = self.processes.get_mut(*id as usize).filter(|p| p.ended.is_none()) else {
                    return;
                };
                let books = &mut Books {
                    code: &self.code,
                    devices: &mut self.devices,
                    sequence: self.sequence,
                    now: self.now,
                    skips: self.skips,
                };
                match event {
                    Event::Alloc(alloc) => process.allocate(alloc, books),
                    Event::Free { address } => {
                        if !process.free(*address, books) && process.driver.holds(*address) {
                            self.free_driver_block(*id, *address);
                        }
                    }
                    Event::Saved { .. } if books.skips.roles => (),
                    Event::Saved { address } => process.save(*address, books),
                    Event::Detail(detail) => self.apply_detail(*id, detail),
                }
            }
        }
    }

    /// From here on, keeps up only the live blocks, the totals and each device's split. Tensors'
    /// statistics by line are most of a replay's cost, and a timeline needs none. The result is unfit for diagnosis.
    ///
    /// `end` is the state that the replay will lead to. New tensors are left out altogether unless they are on one of
    /// these `devices`, so that several threads can share a replay.
    pub fn skip_statistics(&mut self, end: &Ledger, devices: &[usize], roles: Roles) {
        let wanted = devices.iter().fold(0, |set, &device| set | Skips::bit_of(device));
        self.skips = Skips {
            statistics: true,
            lifetimes: end.dropped_events() == self.dropped_events(),
            devices: !wanted,
            roles: roles == Roles::Skipped,
        };
        let heaps = self.processes.iter_mut().flat_map(|process| &mut process.heaps);
        heaps.for_each(Heap::skip_statistics);
    }

    /// A process, and the shared state that its changes touch.
    fn open(&mut self, id: ProcessId) -> (&mut Process, Books<'_>) {
        let books = Books {
            code: &self.code,
            devices: &mut self.devices,
            sequence: self.sequence,
            now: self.now,
            skips: self.skips,
        };
        (&mut self.processes[id as usize], books)
    }

    #[inline(never)]
    fn apply_detail(&mut self, id: ProcessId, detail: &Detail) {
        let (process, mut books) = self.open(id);
        match detail {
            Detail::Function(function) => {
                self.code.define_function(&mut self.processes[id as usize].numbering, function)
            }
            Detail::Frame(frame) => {
                process.operations.define_frame(frame);
                self.code.define_frame(&mut self.processes[id as usize].numbering, frame)
            }
            Detail::ModuleCall(call) => process.operations.define_module(call, &process.numbering),
            Detail::Operator(operator) => process.operations.define_operator(operator),
            Detail::Operation(operation) => process.operations.define(operation, &mut process.numbering),
            Detail::Shape { operation, shape } => process.operations.add_shape(*operation, shape),
            Detail::Reserved { device, bytes } => {
                let heap = process.heap_index(HeapKind::Tensors(Space::Gpu(*device)), &mut books);
                process.set_reserved(heap, (*bytes).min(LARGEST_BLOCK));
                let device = process.heaps[heap].device;
                self.recount(device);
            }
            Detail::Oom(oom) => self.record_failure(id, oom),
            Detail::Backward(backward) => process.begin_backward(backward, &books),
            Detail::BackwardEnd => process.end_backward(&books),
            Detail::Sent { address, stack } => process.send(*address, *stack, &books),
            Detail::Driver(event) => {
                process.allocator.note_driver(event);
                self.apply_driver(id, event)
            }
            Detail::AllocatorSettings(settings) => process.allocator.settings = Some(settings.clone()),
            Detail::Growth(growth) => process.allocator.note_growth(*growth),
            Detail::Identity(identity) => process.identity = identity.clone(),
            Detail::Attached => process.earlier = Some(Earlier::default()),
            Detail::Totals(totals) => self.take_totals(id, totals),
            Detail::Census(census) => {
                let migrated = migration::census(census, &self.code);
                let census = migrated.as_ref().unwrap_or(census);
                self.adopt(id, census);
                let (process, books) = self.open(id);
                process.join_census(census, &books);
                process.join_models(census);
                process.correct_windows();
            }
            Detail::Release(_) => (),
            Detail::Mark(name) => process.mark(name, &books),
            Detail::Notice(notice) => self.notice(notice),
        }
    }

    #[inline(never)]
    fn apply_record(&mut self, record: &Record) {
        let known = |id: &ProcessId| (*id as usize) < self.processes.len();
        match record {
            Record::Job(job) => self.job = Some(job.clone()),
            Record::Gpu(gpu) => {
                let index = device::index_of(&mut self.devices, Device::Gpu(gpu.index));
                self.devices[index].describe(gpu);
                self.devices[index].can_be_overdrawn = self.job.as_ref().is_some_and(|job| job.is_simulated);
            }
            Record::Process(about) => {
                let about =
                    vramscope_recording::Process { parent: about.parent.filter(known), ..about.clone() };
                self.processes.push(Process::new(
                    self.processes.len() as ProcessId,
                    about,
                    self.now,
                    self.sequence,
                ));
            }
            Record::Exit(id) if known(id) => self.exit(*id),
            Record::Status(id, status) if known(id) => self.processes[*id as usize].status = Some(*status),
            Record::Dropped(id, count) if known(id) => {
                let (process, mut books) = self.open(*id);
                process.lose_events(*count, &mut books);
                (0..self.devices.len()).for_each(|device| self.recount(device));
            }
            Record::HostMemory(id, memory) if known(id) => self.processes[*id as usize].sample_host(*memory),
            Record::Baseline(id) if known(id) => self.processes[*id as usize].begin_history(),
            Record::CacheBetweenBlocks { process, device, bytes } if known(process) => {
                let (process, mut books) = self.open(*process);
                let heap = process.heap_index(HeapKind::Tensors(Space::Gpu(*device)), &mut books);
                process.heaps[heap].cache_between_blocks = (*bytes).min(LARGEST_BLOCK);
            }
            Record::Exit(_)
            | Record::Status(..)
            | Record::Dropped(..)
            | Record::HostMemory(..)
            | Record::Baseline(_)
            | Record::CacheBetweenBlocks { .. } => (),
            Record::Sample(sample) => self.apply_sample(sample),
            Record::Source { file, first_line, text } => self.code.add_source(file, *first_line, text),
            Record::Installed(folders) => self.code.add_installed(folders),
            Record::Notice(notice) => self.notice(notice),
            Record::Gap(notice) => {
                self.has_uncounted_gap = true;
                self.notice(notice);
            }
            Record::SourceInDoubt(file) => self.code.remove_source(file),
            Record::Killed(signal) => self.fatal_signal = Some(signal.clone()),
            Record::End(status) => self.exit_status = Some(*status),
        }
    }

    fn exit(&mut self, id: ProcessId) {
        if self.processes[id as usize].ended.is_none() {
            self.strand_imports_of(id);
            let (process, mut books) = self.open(id);
            process.exit(&mut books);
            self.exporters.retain(|_, exporter| *exporter != id);
            (0..self.devices.len()).for_each(|device| self.recount(device));
        }
    }

    pub fn notice(&mut self, notice: &str) {
        if self.notices.len() < 100 && !self.notices.iter().any(|known| known == notice) {
            self.notices.push(notice.into());
        }
    }

    /// How many entries it has applied. Every replay of a recording counts alike.
    #[inline]
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    pub fn host(&self) -> Option<String> {
        self.job.as_ref().map(|job| job.host.clone())
    }

    pub fn is_running(&self) -> bool {
        self.job.is_some() && self.exit_status.is_none()
    }

    pub fn device_of(&self, heap: &Heap) -> &DeviceState {
        &self.devices[heap.device]
    }

    pub fn dropped_events(&self) -> u64 {
        self.processes.iter().fold(0, |sum, process| sum.saturating_add(process.dropped))
    }
}

/// What a process needs of the ledger while it applies an event.
pub(crate) struct Books<'a> {
    code: &'a Code,
    devices: &'a mut Vec<DeviceState>,
    sequence: u64,
    now: Time,
    skips: Skips,
}

/// Whether a replay follows what blocks turn out to be for. No total depends on that.
#[derive(Clone, Copy, PartialEq)]
pub enum Roles {
    Followed,
    Skipped,
}

/// What a replay leaves out. See [`Ledger::skip_statistics`].
#[derive(Clone, Copy, Default)]
struct Skips {
    statistics: bool,
    roles: bool,
    /// How long each site's blocks live, which matters only when events are dropped.
    lifetimes: bool,
    /// A bit set of devices' indexes.
    devices: u64,
}

impl Skips {
    /// The devices past the 64th have none, and so are never left out.
    #[inline]
    fn bit_of(device: usize) -> u64 {
        1u64.checked_shl(device as u32).unwrap_or(0)
    }
}
