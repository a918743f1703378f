//! A snapshot as the entries that a recording of the same process would hold.

use vramscope_recording::{self as recording, Process, ProcessId, Record, Time};
use vramscope_wire::driver::{Driver, Owner, Route};
use vramscope_wire::{Alloc, Detail, Event, Frame, Function, Oom, Space};

use crate::snapshot::backward::Passes;
use crate::snapshot::{Action, Entry, Snapshot};

const PROCESS: ProcessId = 0;

/// How far one device's history has been replayed.
struct Cursor<'a> {
    device: u8,
    entries: &'a [Entry],
    next: usize,
    reserved: u64,
}

impl Cursor<'_> {
    /// Traces without times are spread evenly over each other.
    fn order(&self) -> Option<(u64, u64)> {
        Some((self.entries.get(self.next)?.time, ((self.next as u64) << 32) / self.entries.len() as u64))
    }

    #[inline]
    fn emit(&mut self, entry: &Entry, passes: &mut Passes, mut emit: impl FnMut(Event)) {
        let (&Entry { action, address, size, origin, .. }, device) = (entry, self.device);
        let space = Space::Gpu(device);
        let (stack, in_backward) = match action {
            Action::Alloc | Action::Reserve | Action::Oom => {
                passes.place(origin, |detail| emit(detail.into()))
            }
            _ => Default::default(),
        };
        match action {
            Action::Alloc => {
                let in_backward = in_backward && !passes.is_workspace(size);
                return emit(Event::Alloc(Alloc { address, size, stack, space, in_backward }));
            }
            Action::Free => return emit(Event::Free { address }),
            Action::Oom => {
                let (library, capped, total, native) = Default::default();
                let oom = Oom {
                    space,
                    requested: size,
                    stack,
                    in_backward,
                    library,
                    capped,
                    free: Some(address),
                    total,
                    native,
                };
                return emit(Detail::Oom(oom).into());
            }
            Action::Reserve => {
                let (route, owner) = (Route::Linear, Owner::Allocator);
                emit(
                    Detail::Driver(Driver::Alloc { key: address, size, device, route, owner, stack }).into(),
                );
            }
            Action::Release => emit(Detail::Driver(Driver::Free { address }).into()),
            Action::Map | Action::Unmap => {}
        }
        self.reserved = match action {
            Action::Reserve | Action::Map => self.reserved.saturating_add(size),
            _ => self.reserved.saturating_sub(size),
        };
        emit(Detail::Reserved { device, bytes: self.reserved }.into());
    }
}

impl Snapshot {
    /// How many events its traces hold.
    pub fn events(&self) -> usize {
        self.devices.values().map(|history| history.entries.len()).sum()
    }

    /// Gives `apply` the whole history of one process.
    pub fn replay(&self, mut apply: impl FnMut(&recording::Entry)) {
        apply(&recording::Entry::record(Time(0), Record::Process(Process::default())));
        self.first_state(|event| apply(&recording::Entry::Event(Time(0), PROCESS, event)));
        apply(&recording::Entry::record(Time(0), Record::Baseline(PROCESS)));
        for (&device, history) in &self.devices {
            apply(&recording::Entry::record(
                Time(0),
                Record::CacheBetweenBlocks { process: PROCESS, device, bytes: history.cache_between_blocks },
            ));
        }

        let mut cursors: Vec<Cursor> = (self.devices.iter())
            .map(|(&device, history)| Cursor {
                device,
                entries: &history.entries,
                next: 0,
                reserved: history.first_reserved,
            })
            .filter(|cursor| !cursor.entries.is_empty())
            .collect();
        let start = cursors.iter().map(|cursor| cursor.entries[0].time).min().unwrap_or(0);
        let (mut passes, mut now) = (Passes::new(&self.stacks), Time(0));
        while let Some(cursor) = cursors
            .iter_mut()
            .filter(|cursor| cursor.next < cursor.entries.len())
            .min_by_key(|cursor| cursor.order())
        {
            let entry = &cursor.entries[cursor.next];
            cursor.next += 1;
            now = Time::from_nanos(entry.time.saturating_sub(start).saturating_mul(1000));
            cursor.emit(entry, &mut passes, |event| apply(&recording::Entry::Event(now, PROCESS, event)));
        }
        // A pass that a failure broke off has left no gradients to speak of.
        let failed = cursors.iter().any(|cursor| {
            cursor
                .entries
                .iter()
                .rev()
                .take_while(|e| e.action != Action::Alloc)
                .any(|e| e.action == Action::Oom)
        });
        if passes.is_open() && !failed {
            apply(&recording::Entry::Event(now, PROCESS, Detail::BackwardEnd.into()));
        }
    }

    fn first_state(&self, mut emit: impl FnMut(Event)) {
        for (function, id) in self.stacks.functions.iter().zip(0..) {
            emit(
                Detail::Function(Function { id, file: function.file.clone(), name: function.name.clone() })
                    .into(),
            );
        }
        for (site, id) in self.stacks.sites.iter().zip(1..) {
            emit(
                Detail::Frame(Frame {
                    id,
                    caller: site.caller,
                    function: site.function,
                    line: site.line,
                    instruction: 0,
                })
                .into(),
            );
        }
        for (&device, history) in &self.devices {
            emit(Detail::Reserved { device, bytes: history.first_reserved }.into());
            for block in &history.first_blocks {
                let (address, size, stack) = (block.address, block.size, block.origin.stack);
                emit(Event::Alloc(Alloc {
                    address,
                    size,
                    stack,
                    space: Space::Gpu(device),
                    in_backward: block.origin.in_engine,
                }));
            }
        }
    }
}
