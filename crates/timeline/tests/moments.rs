//! Every moment of a timeline is a state that the ledger really passed through.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vramscope_ledger::Ledger;
use vramscope_recording::{Entry, Listed, Process, Reading, Record, Sample, Time};
use vramscope_report::Role;
use vramscope_timeline::{Apply, History, Timeline, What, timelines};
use vramscope_wire::driver::{Driver, Owner, Route};
use vramscope_wire::{Alloc, Detail, Event, Space};

/// Each entry has a time of its own, so a moment names one state.
fn entries(actions: &[(u32, u64, u64)]) -> Vec<Entry> {
    let start = (0..2).map(|_| Entry::record(Time(0), Record::Process(Process::default())));
    let entry = |(&(process, address, size), time): (&(u32, u64, u64), u64)| {
        let event = match size {
            0 => return Entry::record(Time(time), Record::Dropped(process, 1)),
            1..10 => Event::Saved { address },
            10..50 => Event::Free { address },
            _ => Event::Alloc(Alloc {
                address,
                size: size << 20,
                stack: 0,
                space: Space::Cpu,
                in_backward: size % 2 == 0,
            }),
        };
        Entry::Event(Time(time), process, event)
    };
    start.chain(actions.iter().zip(1..).map(entry)).collect()
}

/// A history of which only `entries[from..until]` can still be read.
struct Window<'a> {
    entries: &'a [Entry],
    from: usize,
    until: usize,
}

impl History for Window<'_> {
    fn replay(&self, _: Reading, apply: Apply) -> Ledger {
        let mut ledger = after(&self.entries[..self.from]);
        apply(&mut ledger, &self.entries[self.from..self.until]);
        ledger
    }
}

fn after(entries: &[Entry]) -> Ledger {
    let mut ledger = Ledger::default();
    entries.iter().for_each(|entry| ledger.apply(entry));
    ledger
}

fn totals(timeline: &Timeline) -> Vec<u64> {
    timeline.sums(|_| Some(())).remove(&()).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn exact_moments_match_the_ledger(
        actions in prop::collection::vec((0..2u32, 0..12u64, 0..100u64), 100..400),
        from in prop_oneof![Just(0), 0..60usize],
        lost_at_end in prop_oneof![Just(0), 0..40usize],
    ) {
        let entries = entries(&actions);
        let end = after(&entries);
        let history = Window { entries: &entries, from, until: entries.len() - lost_at_end };
        let mut timeline = timelines(&end, &history, 8, 1).remove(0);
        let before = totals(&timeline);
        prop_assert!(timeline.moments.len() < 90 && timeline.moments.is_sorted_by_key(|moment| moment.time));
        prop_assert_eq!(before[timeline.peak], vramscope_wording::summary::of_machine(&end).devices[0].jobs_peak().used_bytes);
        for (moment, total) in timeline.moments.iter().zip(&before).filter(|(moment, _)| moment.is_exact) {
            prop_assert_eq!(*total, after(&entries[..moment.time.0 as usize + 2]).devices[0].live);
        }
        timeline.simplify(20);
        prop_assert_eq!(totals(&timeline), before);
    }

    #[test]
    fn threads_that_share_the_devices_draw_the_same(
        actions in prop::collection::vec((0..2u32, 0..12u64, 0..100u64), 100..400),
        from in prop_oneof![Just(0), 0..60usize],
    ) {
        let mut entries = entries(&actions);
        for entry in &mut entries {
            if let Entry::Event(_, process, Event::Alloc(alloc)) = entry {
                // The two processes share one device, and each has another to itself.
                let index = *process as usize + alloc.address as usize % 2;
                alloc.space = [Space::Cpu, Space::Gpu(0), Space::Gpu(1)][index];
            }
        }
        let (end, history) = (after(&entries), Window { entries: &entries, from, until: entries.len() });
        let [alone, shared] = [1, 3].map(|threads| format!("{:?}", timelines(&end, &history, 8, threads)));
        prop_assert_eq!(alone, shared);
    }
}

#[test]
fn a_block_has_its_final_role_from_birth() {
    let entries = entries(&[(0, 1, 51), (0, 2, 51), (0, 2, 10), (0, 1, 1)]);
    let history = |each: &mut dyn FnMut(&Entry)| entries.iter().for_each(each);
    let timeline = timelines(&after(&entries), &history, 8, 1).remove(0);
    let roles =
        timeline.sums(|key| if let What::Tensors { role, .. } = key.what { Some(role) } else { None });
    assert_eq!(roles[&Role::Activation], [51 << 20; 4]);
    assert_eq!(roles[&Role::Other], [0, 51 << 20, 0, 0]);
}

#[test]
fn tensors_that_sleep_leave_the_timeline_until_they_wake() {
    let (address, size, space) = (1 << 40, 8 << 30, Space::Gpu(0));
    let map = |handle, owner| {
        let pages = Driver::Alloc { key: handle, size, device: 0, route: Route::Virtual, owner, stack: 0 };
        [pages, Driver::Map { address, size, handle }].map(|event| Event::from(Detail::Driver(event)))
    };
    let sleep =
        [Driver::Sleep { address, size }, Driver::Unmap { address, size }, Driver::Release { handle: 1 }];
    let events = (map(1, Owner::Allocator).into_iter())
        .chain([Event::Alloc(Alloc { address, size, stack: 0, space, in_backward: false })])
        .chain(sleep.map(|event| Detail::Driver(event).into()))
        .chain(map(2, Owner::Library("engine".into())));
    let events = events.zip(1..).map(|(event, time)| Entry::Event(Time(time), 0, event));
    let entries: Vec<Entry> = entries(&[]).into_iter().chain(events).collect();
    let history = Window { entries: &entries, from: 0, until: entries.len() };
    let timeline = timelines(&after(&entries), &history, 100, 1).remove(0);
    let mut tensors =
        timeline.sums(|key| matches!(key.what, What::Tensors { .. }).then_some(())).remove(&()).unwrap();
    tensors.dedup();
    assert_eq!(tensors, [0, size, 0, size]);
    assert_eq!(totals(&timeline).into_iter().max(), Some(size));
}

#[test]
fn a_context_is_drawn_from_its_opening_though_it_was_measured_later() {
    let context = Driver::Context { id: 0, device: 0, stack: 0, thread: String::new(), native: Vec::new() };
    let tensor = |address| {
        Event::Alloc(Alloc { address, size: 1000, stack: 0, space: Space::Gpu(0), in_backward: false })
    };
    let reserved = Detail::Reserved { device: 0, bytes: 2000 };
    let events =
        [Detail::Driver(context).into(), reserved.into(), tensor(1), tensor(2), Event::Free { address: 2 }];
    let listed = Listed { process: Some(0), bytes: Some(2500), ..Listed::default() };
    let sample = Record::Sample(Sample { gpu: 0, used: Some(2500), processes: vec![listed] });
    let events = events.into_iter().zip(1..).map(|(event, time)| Entry::Event(Time(time), 0, event));
    let entries: Vec<Entry> =
        entries(&[]).into_iter().chain(events).chain([Entry::record(Time(9), sample)]).collect();
    let history = Window { entries: &entries, from: 0, until: entries.len() };
    let timeline = timelines(&after(&entries), &history, 100, 1).remove(0);
    assert!(timeline.moments[timeline.peak].time < Time(9));
    assert_eq!(totals(&timeline), vec![2500; timeline.moments.len()]);
}
