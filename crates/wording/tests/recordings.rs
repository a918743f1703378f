//! Released recordings keep opening, and damaged ones never panic.

use std::fs;
use std::path::{Path, PathBuf};

use vramscope_ledger::Ledger;
use vramscope_recording::{
    Entry, Gpu, HostMemory, Job, Listed, Part, Process, Readers, Record, Sample, Time, Writer,
};
use vramscope_report::{Category, Kind, MIB, Report, Role};
use vramscope_wire::census::{self, Census, Holding, Root, Seen, Step};
use vramscope_wire::driver::{Driver, Owner, Route};
use vramscope_wire::{Alloc, Backward, Detail, Event, Frame, Function, Identity, Oom, Space, task};

/// Rank 0 leaks 4 MiB a step until it runs out, while a loader worker has a context for nothing.
fn story() -> Vec<Entry> {
    let source = "for step in range(99):\n    out = model(x)\n    out.sum().backward()\n    kept.append(out.detach())\n";
    let gpu = Gpu { index: 1, uuid: "GPU-1".into(), name: Some("Card".into()), total: Some(1200 * MIB) };
    let process = |pid, parent| Record::Process(Process { pid: Some(pid), parent, ..Process::default() });
    let source = Record::Source { file: "train.py".into(), first_line: 1, text: source.into() };
    let records =
        [Record::Job(Job::default()), Record::Gpu(gpu), process(10, None), process(11, Some(0)), source];
    let mut entries: Vec<Entry> = records.into_iter().map(|record| Entry::record(Time(0), record)).collect();
    let mut events: Vec<(u32, Event)> = Vec::new();
    let mut detail = |process, detail: Detail| events.push((process, detail.into()));
    for id in 0..2 {
        detail(
            id,
            Detail::Identity(Identity {
                rank: Some(0),
                loader_worker: id.checked_sub(1),
                ..Identity::default()
            }),
        );
        detail(id, Detail::Driver(Driver::Device { device: 0, uuid: "GPU-1".into(), total: 1200 * MIB }));
        detail(
            id,
            Detail::Driver(Driver::Context {
                id: 0,
                device: 0,
                stack: 0,
                thread: "python".into(),
                native: Vec::new(),
            }),
        );
    }
    detail(0, Detail::Function(Function { id: 1, file: "train.py".into(), name: "<module>".into() }));
    (2..4).for_each(|line| {
        detail(0, Detail::Frame(Frame { id: line, caller: 0, function: 1, line, instruction: line }))
    });
    let owner = Owner::Library("libnccl.so.2".into());
    for event in [
        Driver::Alloc { key: 7, size: 20 * MIB, device: 0, route: Route::Virtual, owner, stack: 2 },
        Driver::Map { address: 1 << 40, size: 20 * MIB, handle: 7 },
        Driver::Release { handle: 7 },
        Driver::Export { address: 1 << 40, token: 9, stack: 2 },
    ] {
        detail(0, Detail::Driver(event));
    }
    detail(
        1,
        Detail::Driver(Driver::Import { address: 1 << 41, size: 20 * MIB, token: 9, device: 0, stack: 0 }),
    );
    detail(1, Detail::Driver(Driver::ImportEnd { address: 1 << 41 }));
    entries.extend(events.drain(..).map(|(process, event)| Entry::Event(Time(1), process, event)));
    let listed =
        |id, mib| Listed { pid: 10 + id, process: Some(id), bytes: Some(mib * MIB), ..Listed::default() };
    let sample = Sample { gpu: 1, used: Some(1020 * MIB), processes: vec![listed(0, 520), listed(1, 500)] };
    entries.push(Entry::record(Time(2), Record::Sample(sample)));
    entries.push(Entry::record(Time(2), Record::HostMemory(1, HostMemory::default())));
    let address = |step: u64| (step + 1) << 24;
    for step in 0..44 {
        let alloc = |address, size, stack| {
            Event::Alloc(Alloc { address, size, stack, space: Space::Gpu(0), in_backward: stack == 3 })
        };
        let backward = Backward { stack: 3, accumulates: true, ..Backward::default() };
        let reserved = Detail::Reserved { device: 0, bytes: (4 * step + 6) * MIB };
        let forward = [reserved.into(), alloc(address(step), 4 * MIB, 2), Detail::Backward(backward).into()];
        let rest = [
            alloc(64, 512, 3),
            Event::Saved { address: 64 },
            Event::Free { address: 64 },
            Detail::BackwardEnd.into(),
        ];
        entries.extend(
            forward.into_iter().chain(rest).map(|event| Entry::Event(Time(100 * step + 3), 0, event)),
        );
    }
    let seen = |step| Seen {
        ordinal: 0,
        owners: None,
        address: address(step),
        size: 4 * MIB,
        on_gpu: true,
        viewed: None,
        usage: None,
        shape: None,
        stale: false,
    };
    let root = Root::Global { name: "kept".into(), module: "__main__".into(), file: "train.py".into() };
    let path = census::Path { root, steps: vec![Step::Item { container: "list".into() }] };
    let holdings = vec![Holding {
        path,
        lengths: Vec::new(),
        contents: Default::default(),
        blocks: (0..44).map(seen).collect(),
    }];
    let (free, total) = (Some(2 * MIB), Some(1200 * MIB));
    let (space, native) = (Space::Gpu(0), Vec::new());
    let oom = Oom {
        space,
        requested: 4 * MIB,
        stack: 2,
        in_backward: false,
        library: None,
        capped: false,
        free,
        total,
        native,
    };
    let census = Census { tasks: task::CENSUS, holdings, ..Census::default() };
    let last = [Detail::Census(census), Detail::Mark("epoch".into()), Detail::Oom(oom)];
    entries.extend(last.map(|detail| Entry::Event(Time(5000), 0, detail.into())));
    entries.extend(
        [Record::Exit(1), Record::Exit(0), Record::End(1)].map(|record| Entry::record(Time(5001), record)),
    );
    entries
}

/// The second segment holds a checkpoint, and the end.
fn write_story(folder: &Path) {
    let (mut writer, mut ledger) =
        (Writer::create(folder, u64::MAX, Readers::Owner).unwrap(), Ledger::default());
    for entry in story() {
        if matches!(&entry, Entry::Record(_, record) if **record == Record::Exit(1)) {
            writer.start_segment(&ledger.checkpoint()).unwrap();
        }
        ledger.apply(&entry);
        writer.write(&entry).unwrap();
    }
    writer.finish().unwrap();
}

fn released(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/released/{format}"))
}

fn check(report: &Report) {
    let kinds: Vec<Kind> = report.findings.iter().map(|finding| finding.kind).collect();
    assert_eq!(kinds, [Kind::StrayContext, Kind::TensorAccumulation]);
    let leak = &report.findings[1];
    assert_eq!((leak.bytes, leak.holder.as_deref()), (Some(176 * MIB), Some("kept[*] (global)")));
    assert_eq!(leak.locations.iter().map(|at| at.line).collect::<Vec<_>>(), [2, 4]);
    assert_eq!(report.processes[1].role, "loader worker 0 of rank 0");
    let peak = &report.devices[0].peak;
    assert_eq!(peak.used_bytes, 1198 * MIB);
    assert!(peak.rows.iter().any(|row| (row.category, row.bytes) == (Category::Library, 20 * MIB)));
    assert_eq!(report.notices, [""; 0]);
}

/// A new format's first run writes its recording. Commit it, and never change it.
#[test]
fn every_released_format_opens_from_its_events_and_from_its_checkpoint() {
    if !released(vramscope_recording::FORMAT).exists() {
        write_story(&released(vramscope_recording::FORMAT));
    }
    for format in 1..=vramscope_recording::FORMAT {
        let part = &Part::find(&released(format)).unwrap()[0];
        for loaded in [Ledger::load(part), Ledger::replay(part, |_, _| ())] {
            assert!(loaded.errors.is_empty(), "{:?}", loaded.errors);
            check(&vramscope_wording::report(&[loaded.ledger]));
        }
    }
}

#[test]
fn a_segment_that_is_being_written_is_never_damaged() {
    let scratch = tempfile::tempdir().unwrap();
    write_story(&scratch.path().join("part"));
    let newest = scratch.path().join("part/000002.segment");
    let whole = fs::read(&newest).unwrap();
    for length in (0..64).chain((64..whole.len()).step_by(97)) {
        fs::write(&newest, &whole[..length]).unwrap();
        let loaded = Ledger::load(&Part::find(scratch.path()).unwrap()[0]);
        assert!(loaded.errors.is_empty(), "at {length} bytes: {:?}", loaded.errors);
        assert_eq!(loaded.ledger.processes.len(), 2);
    }
}

#[test]
fn a_segment_that_the_writer_deletes_after_the_listing_is_not_missed() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("part");
    write_story(&folder);
    let listed = Part { segments: vec![folder.join("000001.segment")], folder };
    fs::remove_file(&listed.segments[0]).unwrap();
    let loaded = Ledger::load(&listed);
    assert!(loaded.errors.is_empty(), "{:?}", loaded.errors);
    check(&vramscope_wording::report(&[loaded.ledger]));
}

/// The checksum is made good again, so that the damage reaches the decoder, the ledger and the checks.
/// `FUZZ_ROUNDS` makes it longer.
#[test]
fn mutated_recordings_never_panic() {
    const HEADER: usize = 16;
    let scratch = tempfile::tempdir().unwrap();
    write_story(&scratch.path().join("whole"));
    let whole = fs::read(scratch.path().join("whole/000001.segment")).unwrap();
    let block = zstd::decode_all(&whole[HEADER..]).unwrap().split_off(8);
    let part = Part { folder: scratch.path().into(), segments: vec![scratch.path().join("000001.segment")] };
    let (mut random, mut diagnosed) = (fastrand::Rng::with_seed(1), 0);
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(1000, |rounds| rounds.parse().unwrap());
    for _ in 0..rounds {
        let mut block = block.clone();
        for _ in 0..random.usize(1..6) {
            let (at, from) = (random.usize(..block.len()), random.usize(..block.len()));
            block[at] = [random.u8(..), block[from], 0, 0xff, block[at] ^ 1][random.usize(..5)];
        }
        let framed =
            [&(block.len() as u32).to_le_bytes()[..], &crc32fast::hash(&block).to_le_bytes(), &block]
                .concat();
        fs::write(
            &part.segments[0],
            [&whole[..HEADER], &zstd::encode_all(&framed[..], -5).unwrap()].concat(),
        )
        .unwrap();
        diagnosed +=
            usize::from(!vramscope_wording::report(&[Ledger::load(&part).ledger]).findings.is_empty());
    }
    assert!(diagnosed * 4 > rounds, "only {diagnosed} got as far as a finding");
}

#[test]
fn a_checkpoint_in_the_middle_of_a_backward_pass_loses_no_gradient() {
    let folder = tempfile::tempdir().unwrap();
    let part = folder.path().join("part");
    let alloc = Alloc { address: 64, size: MIB, stack: 0, space: Space::Cpu, in_backward: true };
    let before = [
        Entry::record(Time(0), Record::Process(Process::default())),
        Entry::Event(Time(0), 0, Detail::Backward(Backward::default()).into()),
        Entry::Event(Time(0), 0, Event::Alloc(alloc)),
    ];
    let mut ledger = Ledger::default();
    ledger.apply_all(&before);
    let mut writer = Writer::create(&part, u64::MAX, Readers::Owner).unwrap();
    writer.start_segment(&ledger.checkpoint()).unwrap();
    writer.write(&Entry::Event(Time(0), 0, Detail::BackwardEnd.into())).unwrap();
    writer.finish().unwrap();
    let loaded = Ledger::load(&Part::find(&part).unwrap()[0]).ledger;
    assert_eq!(loaded.processes[0].block(64).unwrap().role, Role::Gradient);
}
