//! NVML's figure is the truth, whatever the events say.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vramscope_ledger::Ledger;
use vramscope_recording::{Entry, Gpu, Job, Listed, Process, Record, Sample, Time};
use vramscope_report::{Absence, Category, DeviceReport, MIB, Moment};
use vramscope_wire::driver::{Driver, Owner, Route};
use vramscope_wire::{Alloc, Detail, Event, Oom, Space};

const CARD: u64 = 16_000;
const CONTEXT: u64 = 500;

/// One process on one card. Sizes are in MiB.
struct Recorder(Ledger);

impl Recorder {
    fn new() -> Recorder {
        let mut recorder = Recorder(Ledger::default());
        recorder.record(Record::Job(Job::default()));
        recorder.record(Record::Gpu(Gpu { total: Some(CARD * MIB), ..Gpu::default() }));
        recorder.record(Record::Process(Process { pid: Some(7), ..Process::default() }));
        recorder.open_context(0);
        recorder
    }

    fn later(&self) -> Time {
        Time(self.0.now.0 + 1)
    }

    fn record(&mut self, record: Record) {
        self.0.apply(&Entry::record(self.later(), record));
    }

    fn event(&mut self, event: impl Into<Event>) {
        self.0.apply(&Entry::Event(self.later(), 0, event.into()));
    }

    fn driver(&mut self, event: Driver) {
        self.event(Detail::Driver(event));
    }

    fn open_context(&mut self, id: u64) {
        self.driver(Driver::Context { id, device: 0, stack: 0, thread: String::new(), native: Vec::new() });
    }

    fn sample(&mut self, ours: u64, neighbour: u64) {
        let listed =
            |pid, process, mib: u64| Listed { pid, process, bytes: Some(mib * MIB), ..Listed::default() };
        let processes = vec![listed(7, Some(0), ours), listed(8, None, neighbour)];
        self.record(Record::Sample(Sample { gpu: 0, used: Some((ours + neighbour) * MIB), processes }));
    }

    fn library(&mut self, key: u64, mib: u64, route: Route) {
        self.driver(taken(key, mib, route, Owner::Library("lib".into())));
    }

    fn tensor(&mut self, address: u64, mib: u64, reserved: u64) {
        self.event(Detail::Reserved { device: 0, bytes: reserved * MIB });
        self.event(tensor(address, mib));
    }

    fn device(&self) -> DeviceReport {
        vramscope_wording::summary::of_machine(&self.0).devices.remove(0)
    }

    fn now(&self) -> Moment {
        self.device().now.unwrap()
    }
}

fn taken(key: u64, mib: u64, route: Route, owner: Owner) -> Driver {
    Driver::Alloc { key, size: mib * MIB, device: 0, route, owner, stack: 0 }
}

fn tensor(address: u64, mib: u64) -> Event {
    Event::Alloc(Alloc { address, size: mib * MIB, stack: 0, space: Space::Gpu(0), in_backward: false })
}

fn rows(moment: &Moment) -> Vec<(Category, u64)> {
    moment.rows.iter().map(|row| (row.category, row.bytes / MIB)).collect()
}

fn off_card(moment: &Moment) -> Vec<(Absence, u64)> {
    moment.off_card.iter().map(|absent| (absent.reason, absent.bytes / MIB)).collect()
}

#[test]
fn an_excess_is_shown_and_leaves_the_context_alone() {
    let mut job = Recorder::new();
    job.sample(CONTEXT, 0);
    job.library(1, 8000, Route::Linear);
    job.sample(CONTEXT + 8000, 0);
    job.sample(CONTEXT, 0);
    job.tensor(2, 12_000, 12_000);
    let peak = job.device().peak;
    assert_eq!(rows(&peak), [(Category::Context, CONTEXT), (Category::Tensors, 12_000)]);
    assert_eq!(off_card(&peak), [(Absence::Excess, 8000)]);
}

#[test]
fn memory_that_sleeps_is_off_the_card_and_wakes_as_the_allocators() {
    let (address, size) = (1 << 40, 8000 * MIB);
    let mut job = Recorder::new();
    job.sample(CONTEXT, 0);
    job.driver(taken(1, 8000, Route::Virtual, Owner::Allocator));
    job.driver(Driver::Map { address, size, handle: 1 });
    job.tensor(address, 8000, 8000);
    for handle in 1..4 {
        job.driver(Driver::Sleep { address, size });
        job.driver(Driver::Unmap { address, size });
        job.driver(Driver::Release { handle });
        job.tensor(2, 6000, 14_000);
        assert_eq!(rows(&job.now()), [(Category::Context, CONTEXT), (Category::Tensors, 6000)]);
        assert_eq!(off_card(&job.now()), [(Absence::Asleep, 8000)]);
        job.event(Event::Free { address: 2 });
        job.event(Detail::Reserved { device: 0, bytes: size });
        job.library(handle + 1, 8000, Route::Virtual);
        job.driver(Driver::Map { address, size, handle: handle + 1 });
        assert_eq!(rows(&job.now()), [(Category::Context, CONTEXT), (Category::Tensors, 8000)]);
    }
    assert_eq!(job.device().peak.used_bytes, (CONTEXT + 8000) * MIB);
}

#[test]
fn a_contexts_end_frees_its_own_blocks_and_no_others() {
    let mut job = Recorder::new();
    job.library(1, 1000, Route::Linear);
    job.library(2, 200, Route::Virtual);
    job.sample(CONTEXT + 1200, 0);
    job.open_context(0x7f00);
    job.library(3, 4000, Route::Linear);
    job.driver(Driver::InContext { address: 3, context: 0x7f00 });
    job.sample(2 * CONTEXT + 5200, 0);
    job.driver(Driver::ContextEnd { id: 0x7f00 });
    assert_eq!(rows(&job.now()), [(Category::Context, CONTEXT), (Category::Library, 1200)]);
    job.driver(Driver::ContextEnd { id: 0 });
    assert_eq!(rows(&job.now()), [(Category::Library, 200)]);
    job.open_context(0);
    job.sample(CONTEXT + 200, 0);
    assert_eq!(rows(&job.now()), [(Category::Context, CONTEXT), (Category::Library, 200)]);
}

#[test]
fn a_context_that_is_measured_late_joins_the_peak_that_it_missed() {
    let mut job = Recorder::new();
    job.tensor(1, 15_000, 15_000);
    job.event(Event::Free { address: 1 });
    job.sample(CONTEXT + 15_000, 0);
    assert_eq!(rows(&job.device().peak), [(Category::Context, CONTEXT), (Category::Tensors, 15_000)]);
}

#[test]
fn the_jobs_peak_and_the_cards_are_both_kept_in_either_order() {
    for neighbour_first in [false, true] {
        let mut job = Recorder::new();
        job.tensor(1, 64, 64);
        for crowded in [neighbour_first, !neighbour_first] {
            job.sample(CONTEXT + 64, if crowded { 12_000 } else { 0 });
            if !crowded {
                job.tensor(2, 9000, 9064);
                job.event(Event::Free { address: 2 });
                job.event(Detail::Reserved { device: 0, bytes: 64 * MIB });
            }
        }
        let (device, context) = (job.device(), (Category::Context, CONTEXT));
        assert_eq!(
            rows(&device.peak),
            [context, (Category::Tensors, 64), (Category::OtherProcesses, 12_000)]
        );
        assert_eq!(rows(device.jobs_peak()), [context, (Category::Tensors, 9064)]);
    }
}

#[test]
fn a_worker_that_has_exited_is_no_other_process() {
    let mut job = Recorder::new();
    job.sample(CONTEXT, 0);
    job.record(Record::Exit(0));
    job.sample(CONTEXT, 0);
    assert_eq!(rows(&job.now()), [(Category::Unexplained, CONTEXT)]);
}

#[test]
fn a_tenant_of_another_mig_instance_is_no_neighbour() {
    let mut job = Recorder::new();
    let listed = |pid, process, instance| Listed {
        pid,
        process,
        bytes: Some(CONTEXT * MIB),
        instance: Some(instance),
        name: None,
    };
    let processes = vec![listed(7, Some(0), 1), listed(8, None, 1), listed(9, None, 2)];
    job.record(Record::Sample(Sample { gpu: 0, used: Some(3 * CONTEXT * MIB), processes }));
    let (stack, in_backward, library, capped, free, total, native) = Default::default();
    job.event(Detail::Oom(Oom {
        space: Space::Gpu(0),
        requested: MIB,
        stack,
        in_backward,
        library,
        capped,
        free,
        total,
        native,
    }));
    let others = &job.0.processes[0].failures[0].split.others;
    assert_eq!(others.iter().map(|other| other.pid).collect::<Vec<_>>(), [8]);
}

/// What a card really holds, and the events that a complete recording would have of it.
#[derive(Default)]
struct Card {
    blocks: BTreeMap<u64, u64>,
    reserved: u64,
    neighbour: u64,
}

impl Card {
    fn ours(&self) -> u64 {
        CONTEXT + self.blocks.values().sum::<u64>()
    }

    /// Frees the slot if it is taken, and otherwise fills it. A slot's number decides its kind.
    fn toggle(&mut self, slot: u64, mib: u64) -> Vec<Event> {
        let (address, driver) = (slot << 40, |event| Event::from(Detail::Driver(event)));
        let (is_tensor, is_virtual) = (slot.is_multiple_of(2), slot % 4 >= 2);
        let mut events = Vec::new();
        if let Some(mib) = self.blocks.remove(&slot) {
            self.reserved -= if is_tensor { mib } else { 0 };
            events.extend(is_tensor.then_some(Event::Free { address }));
            let unmap = [Driver::Unmap { address, size: mib * MIB }, Driver::Release { handle: address }];
            events.extend(
                if is_virtual { unmap.into() } else { vec![Driver::Free { address }] }
                    .into_iter()
                    .map(driver),
            );
        } else if self.ours() + self.neighbour + mib <= CARD {
            self.blocks.insert(slot, mib);
            self.reserved += if is_tensor { mib } else { 0 };
            let owner = if is_tensor { Owner::Allocator } else { Owner::Library(format!("lib{slot}")) };
            events.push(driver(taken(
                address,
                mib,
                if is_virtual { Route::Virtual } else { Route::Linear },
                owner,
            )));
            events.extend(
                is_virtual.then(|| driver(Driver::Map { address, size: mib * MIB, handle: address })),
            );
            if is_tensor {
                events.extend([
                    Detail::Reserved { device: 0, bytes: self.reserved * MIB }.into(),
                    tensor(address, mib),
                ]);
            }
        }
        events
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 256, rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn rows_add_up_to_nvml_and_never_pass_the_card_whatever_events_go_missing(
        actions in prop::collection::vec((0..14u64, 1..3000u64, any::<[u8; 4]>()), 1..80),
        loss: u8,
    ) {
        let (mut job, mut card, mut highest) = (Recorder::new(), Card::default(), CONTEXT);
        job.sample(CONTEXT, 0);
        for (action, half, chances) in actions {
            match action {
                0..8 => {
                    let kept = card.toggle(action, 2 * half).into_iter().zip(chances).filter(|(_, chance)| *chance >= loss);
                    kept.for_each(|(event, _)| job.event(event));
                }
                8 => card.neighbour = (4 * half).min(CARD - card.ours()),
                9 if chances[0] < loss => job.record(Record::Dropped(0, 1)),
                _ => {
                    job.sample(card.ours(), card.neighbour);
                    highest = highest.max(card.ours() + card.neighbour);
                    let now = job.now();
                    prop_assert_eq!((now.own_bytes(), now.used_bytes), (card.ours() * MIB, (card.ours() + card.neighbour) * MIB));
                    prop_assert_eq!(rows(&now)[0], (Category::Context, CONTEXT));
                }
            }
            let device = job.device();
            prop_assert!(device.peak.used_bytes >= highest * MIB && device.peak.used_bytes >= device.jobs_peak().used_bytes);
            for moment in [&device.peak, device.jobs_peak(), &job.now()] {
                prop_assert_eq!(moment.rows.iter().map(|row| row.bytes).sum::<u64>(), moment.used_bytes);
                prop_assert!(moment.used_bytes <= CARD * MIB);
            }
        }
    }
}
