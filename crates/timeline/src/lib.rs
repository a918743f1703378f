//! Each device's memory over time, at a bounded number of moments.
//!
//! A moment is a real instant, never an average, so its parts add up and can be traced to their lines.
//! One replay chooses the moments and a second measures them. Where the raw events have gone, the
//! ledger's own summaries stand in.

mod choose;
pub mod export;
mod measure;
pub mod page;
mod summary;
mod tracks;

use std::cmp::Reverse;
use std::ops::Range;
use std::panic::resume_unwind;
use std::thread;

pub use tracks::{Key, Owner, Track, What};
use vramscope_ledger::{HeapKind, Ledger, Roles};
use vramscope_recording::{Entry, Part, ProcessId, Reading, Time};
use vramscope_wire::Event;

use crate::tracks::Draft;

/// Each group of devices decodes every event, so a few are enough.
const MOST_GROUPS: usize = 4;

/// Applies entries to the ledger, and may look at the ledger before and after each.
pub type Apply<'a> = &'a mut dyn FnMut(&mut Ledger, &[Entry]);

/// Entries that can be replayed more than once.
pub trait History: Sync {
    /// Returns the ledger as the last entry left it. `reading` is only for speed, and may be ignored.
    fn replay(&self, reading: Reading, apply: Apply) -> Ledger;
}

impl History for Part {
    fn replay(&self, reading: Reading, apply: Apply) -> Ledger {
        Ledger::replay_batches(self, reading, apply).ledger
    }
}

/// Any function that gives out a whole history, from its first entry.
impl<F: Fn(&mut dyn FnMut(&Entry)) + Sync> History for F {
    fn replay(&self, _: Reading, apply: Apply) -> Ledger {
        let mut ledger = Ledger::default();
        self(&mut |entry| apply(&mut ledger, std::slice::from_ref(entry)));
        ledger
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moment {
    pub time: Time,
    /// The ledger's sequence number, where the raw events are still there.
    pub sequence: Option<u64>,
    /// So far, in the device's busiest process.
    pub backwards: u64,
    /// Otherwise it stands for a stretch of the run whose raw events are gone.
    pub is_exact: bool,
}

#[derive(Clone, Debug)]
pub struct Timeline {
    /// Its index among the ledger's devices.
    pub device: usize,
    pub moments: Vec<Moment>,
    /// The moment when the job itself held most.
    pub peak: usize,
    /// The moments at which an allocation failed, with the process and the index of its failure.
    pub failures: Vec<(usize, (u32, usize))>,
    pub tracks: Vec<Track>,
}

/// A timeline for each device that `end` used, in the report's order.
///
/// `end` is the state that `history` leads to. A job that is still running may have gone further, and that
/// is left out. A timeline has at most about eight times `slices` moments.
pub fn timelines(end: &Ledger, history: &dyn History, slices: usize, threads: usize) -> Vec<Timeline> {
    let groups = groups(end, threads.min(MOST_GROUPS));
    let on_one_thread = threads < 2 * groups.len();
    let mut timelines: Vec<Timeline> = thread::scope(|scope| {
        let trace = |devices| move || of_devices(&Replay { end, history, devices, on_one_thread }, slices);
        // A group that gets no thread is traced by this one.
        let start = |devices| thread::Builder::new().spawn_scoped(scope, trace(devices)).map_err(|_| devices);
        let others: Vec<_> = groups[1..].iter().map(|devices| start(&devices[..])).collect();
        let first = trace(&groups[0])();
        let others = others.into_iter().flat_map(|started| match started {
            Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
            Err(devices) => trace(devices)(),
        });
        first.into_iter().chain(others).collect()
    });
    timelines.sort_by_key(|timeline| end.devices[timeline.device].device);
    timelines
}

/// How many threads each of so many machines may take for its [`timelines`].
pub fn threads_for(machines: usize) -> usize {
    (thread::available_parallelism().map_or(1, usize::from) / machines.max(1)).max(1)
}

/// The devices that were used, in at least one group. The groups have about as many allocations each.
fn groups(end: &Ledger, most: usize) -> Vec<Vec<usize>> {
    let allocations = |device: usize| -> u64 {
        end.processes
            .iter()
            .filter_map(|process| process.tensors_on(device))
            .map(|heap| heap.allocations)
            .sum()
    };
    let used = (0..end.devices.len()).filter(|&device| end.devices[device].was_used());
    let mut loads: Vec<(u64, usize)> = used.map(|device| (allocations(device), device)).collect();
    loads.sort_by_key(|&load| Reverse(load));
    let (busiest, total) =
        (loads.first().map_or(0, |load| load.0), loads.iter().map(|load| load.0).sum::<u64>());
    // More groups than this would only wait for the busiest device.
    let count = ((total + busiest / 2) / busiest.max(1)).min(most as u64).max(1) as usize;
    let group = |first: usize| loads.iter().skip(first).step_by(count).map(|load| load.1).collect();
    (0..count).map(group).collect()
}

fn of_devices(replay: &Replay, slices: usize) -> Vec<Timeline> {
    let end = replay.end;
    let choice = choose::moments(replay, slices as u64);
    let mut drafts: Vec<Draft> = (0..end.devices.len()).map(|device| Draft::new(end, device)).collect();
    for draft in &mut drafts {
        summary::fill(draft, end, Time(0)..choice.times.start, 0..choice.sequences.start, slices);
    }
    measure::fill(&mut drafts, replay, &choice);
    // Damage can stop a replay short of the newest checkpoint.
    for draft in drafts.iter_mut().filter(|_| choice.sequences.end <= end.sequence()) {
        let rest: Range<Time> = Time(choice.times.end.0 + 1)..Time(end.now.0 + 1);
        summary::fill(draft, end, rest, choice.sequences.end..u64::MAX, slices);
    }
    drafts.retain(|draft| replay.devices.contains(&draft.device));
    drafts.into_iter().map(Draft::finish).collect()
}

/// A history, the state that it leads to, and the devices whose tensors are wanted from it.
struct Replay<'a> {
    end: &'a Ledger,
    history: &'a dyn History,
    devices: &'a [usize],
    on_one_thread: bool,
}

impl Replay<'_> {
    /// Goes as far as the end, and no further. `look` is called on both sides of each entry that is applied,
    /// as the first always is.
    fn run(&self, roles: Roles, mut look: impl FnMut(&Ledger, &Entry, Side)) -> Ledger {
        let wanted: Vec<bool> =
            self.end.processes.iter().map(|process| process.bears_on(self.devices)).collect();
        let ids: Vec<ProcessId> =
            (0..).zip(&wanted).filter_map(|(id, wanted)| wanted.then_some(id)).collect();
        let is_needed = |ledger: &Ledger, entry: &Entry| match entry {
            Entry::Event(_, _, Event::Detail(_)) | Entry::Record(..) => true,
            Entry::Event(_, id, _) if wanted.get(*id as usize) == Some(&true) => true,
            // A heap's first allocation may add a device, and devices are numbered as they come.
            Entry::Event(_, id, Event::Alloc(alloc)) => {
                let process = ledger.processes.get(*id as usize);
                process.is_some_and(|process| process.heap(HeapKind::Tensors(alloc.space)).is_none())
            }
            Entry::Event(..) => false,
        };
        let mut first = None;
        let reading = Reading { addresses_of: Some(&ids), on_one_thread: self.on_one_thread };
        self.history.replay(reading, &mut |ledger, entries| {
            let first = *first.get_or_insert_with(|| {
                ledger.skip_statistics(self.end, self.devices, roles);
                ledger.sequence()
            });
            for entry in entries {
                if ledger.sequence() >= self.end.sequence() {
                    break;
                } else if is_needed(ledger, entry) || ledger.sequence() == first {
                    look(ledger, entry, Side::Before);
                    ledger.apply(entry);
                    look(ledger, entry, Side::After);
                } else {
                    ledger.pass_over(entry);
                    look(ledger, entry, Side::PassedOver);
                }
            }
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Before,
    /// After an entry that could not change the wanted devices, and so was only counted.
    PassedOver,
    After,
}
