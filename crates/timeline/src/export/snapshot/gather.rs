//! Replays one process into what its allocator would have recorded.

use std::collections::{BTreeMap, VecDeque};

use vramscope_ledger::{Block, HeapKind, Ledger, Process, Stack};
use vramscope_recording::{Entry, Part, Record, Time};
use vramscope_wire::{Detail, Event, Space};

/// PyTorch's viewer slows to a stop on much more.
pub const ENTRIES_KEPT: usize = 200_000;

#[derive(Clone, Copy, PartialEq)]
pub struct Span {
    pub device: u8,
    pub address: u64,
    pub size: u64,
    pub stack: Stack,
}

#[derive(Clone, Copy)]
pub struct Action {
    pub name: &'static str,
    pub time: Time,
    /// For an OOM, the address is the device's free memory.
    pub span: Span,
}

#[derive(Default)]
pub struct Gathered {
    /// With whether each is a piece of an expandable segment.
    pub segments: BTreeMap<u64, (Span, bool)>,
    pub blocks: Vec<Span>,
    pub trace: VecDeque<Action>,
    /// The trace does not reach back to the process's start.
    pub is_partial: bool,
    /// The process has no GPU, so its CPU tensors stand as device 0.
    pub on_cpu: bool,
}

impl Gathered {
    fn span(&self, process: &Process, address: u64, block: &Block) -> Option<Span> {
        let heap = &process.heaps[usize::from(block.heap)];
        let device = match heap.kind {
            HeapKind::Tensors(Space::Gpu(ordinal)) | HeapKind::Segments(ordinal) => ordinal,
            HeapKind::Tensors(Space::Cpu) if self.on_cpu => 0,
            _ => return None,
        };
        Some(Span { device, address, size: block.size, stack: heap.sites[block.site as usize].stack })
    }

    fn block(&self, process: &Process, address: u64) -> Option<Span> {
        self.span(process, address, process.block(address)?)
    }

    fn push(&mut self, name: &'static str, time: Time, span: Span) {
        if self.trace.len() == ENTRIES_KEPT {
            self.trace.pop_front();
            self.is_partial = true;
        }
        self.trace.push_back(Action { name, time, span });
    }

    fn free(&mut self, time: Time, span: Span) {
        self.push("free_requested", time, span);
        self.push("free_completed", time, span);
    }

    /// Brings the segments up to date, and returns what that took.
    fn follow_segments(&mut self, process: &Process) -> Vec<(&'static str, Span)> {
        let ranges = process.driver.ranges();
        let now: BTreeMap<_, _> = ranges
            .filter_map(|(at, block, mapped)| Some((at, (self.span(process, at, block)?, mapped))))
            .collect();
        let only_in = |one: &BTreeMap<u64, (Span, bool)>,
                       other: &BTreeMap<u64, (Span, bool)>,
                       names: [&'static str; 2]| {
            let changed = one.iter().filter(|(at, segment)| other.get(at) != Some(segment));
            changed.map(|(_, &(span, mapped))| (names[usize::from(mapped)], span)).collect::<Vec<_>>()
        };
        let gone = only_in(&self.segments, &now, ["segment_free", "segment_unmap"]);
        let new = only_in(&now, &self.segments, ["segment_alloc", "segment_map"]);
        self.segments = now;
        [gone, new].concat()
    }

    fn before(&mut self, process: &Process, entry: &Entry) {
        let dying = match entry {
            Entry::Event(_, _, Event::Free { address }) => self.block(process, *address),
            Entry::Event(_, _, Event::Alloc(alloc)) => self.block(process, alloc.address),
            _ => None,
        };
        dying.into_iter().for_each(|span| self.free(entry.time(), span));
    }

    fn after(&mut self, process: &Process, time: Time, event: &Event, was_tensor: bool) {
        let moves_segments = match event {
            Event::Alloc(alloc) => {
                self.block(process, alloc.address)
                    .into_iter()
                    .for_each(|span| self.push("alloc", time, span));
                false
            }
            Event::Free { .. } => !was_tensor,
            Event::Detail(detail) => {
                if let (Detail::Oom(oom), Some(failure)) = (&**detail, process.failures.last())
                    && (self.on_cpu || matches!(oom.space, Space::Gpu(_)))
                {
                    let device = if let Space::Gpu(ordinal) = oom.space { ordinal } else { 0 };
                    self.push(
                        "oom",
                        time,
                        Span {
                            device,
                            address: oom.free.unwrap_or(0),
                            size: oom.requested,
                            stack: failure.stack,
                        },
                    );
                }
                matches!(**detail, Detail::Driver(_))
            }
            Event::Saved { .. } => false,
        };
        if moves_segments {
            self.follow_segments(process).into_iter().for_each(|(name, span)| self.push(name, time, span));
        }
    }
}

/// Stops at the process's last allocation or failure, since by its exit everything has been freed.
/// `None` if its raw events are gone.
pub fn gather(part: &Part, end: &Process) -> Option<Gathered> {
    let on_cpu = !end.heaps.iter().any(|heap| matches!(heap.kind, HeapKind::Tensors(Space::Gpu(_))));
    let (mut gathered, mut is_first) = (Gathered { on_cpu, ..Gathered::default() }, true);
    let counts = |process: &Process| {
        let is_wanted = |kind| {
            if on_cpu {
                kind == HeapKind::Tensors(Space::Cpu)
            } else {
                matches!(kind, HeapKind::Tensors(Space::Gpu(_)))
            }
        };
        process.heaps.iter().filter(|heap| is_wanted(heap.kind)).map(|heap| heap.allocations).sum::<u64>()
            + process.failure_count
    };
    let (id, goal, mut is_done) = (end.id as usize, counts(end), false);
    let last = Ledger::replay_by(part, |ledger, entry| {
        if let Some(process) = ledger.processes.get(id).filter(|_| is_first) {
            gathered.is_partial = process.clock.ticks > 0;
            gathered.follow_segments(process);
            (is_first, is_done) = (false, counts(process) >= goal);
        }
        match entry {
            _ if is_done => (),
            Entry::Event(time, of, event) if *of == end.id && id < ledger.processes.len() => {
                let was_tensor =
                    matches!(event, Event::Free { address } if !ledger.processes[id].driver.holds(*address));
                gathered.before(&ledger.processes[id], entry);
                ledger.apply(entry);
                gathered.after(&ledger.processes[id], *time, event, was_tensor);
                is_done = counts(&ledger.processes[id]) >= goal;
            }
            // The ledger forgets blocks at a gap, so what came before would not add up.
            Entry::Record(_, record) if matches!(**record, Record::Dropped(of, _) if of == end.id) => {
                ledger.apply(entry);
                gathered = Gathered { on_cpu, is_partial: true, ..Gathered::default() };
            }
            _ => ledger.apply(entry),
        }
    });
    let process = last.ledger.processes.get(id)?;
    gathered.blocks =
        process.blocks().filter_map(|(address, block)| gathered.span(process, address, block)).collect();
    gathered.blocks.sort_by_key(|block| block.address);
    (!gathered.trace.is_empty() || !gathered.blocks.is_empty()).then_some(gathered)
}
