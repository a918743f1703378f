use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vramscope_recording::{Entry, Part, ReadError, Readers, Reading, Record, Segment, Time, Writer};
use vramscope_wire::{Alloc, Detail, Event, Space};

fn entry() -> impl Strategy<Value = Entry> {
    let address = || prop_oneof![0..8u64, any::<u64>()];
    let event = prop_oneof![
        (address(), any::<(u64, u32, u8, bool)>()).prop_map(
            |(address, (size, stack, space, in_backward))| {
                Event::Alloc(Alloc { address, size, stack, space: Space::from_byte(space), in_backward })
            }
        ),
        address().prop_map(|address| Event::Free { address }),
        address().prop_map(|address| Event::Saved { address }),
        ".{0,9}".prop_map(|name| Detail::Mark(name).into()),
    ];
    prop_oneof![
        9 => (any::<u64>(), 0..70u32, event).prop_map(|(time, process, event)| Entry::Event(Time(time), process, event)),
        1 => any::<i32>().prop_map(|status| Entry::record(Time(1), Record::End(status))),
    ]
}

fn written(blocks: &[Vec<Entry>]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = Writer::create(&folder.path().join("part"), u64::MAX, Readers::Owner).unwrap();
    for block in blocks {
        block.iter().for_each(|entry| writer.write(entry).unwrap());
        writer.flush().unwrap();
    }
    // Never finished, as after a kill.
    std::fs::read(&Part::find(folder.path()).unwrap()[0].segments[0]).unwrap()
}

fn read(bytes: &[u8]) -> (Vec<Entry>, Result<(), ReadError>) {
    let (mut all, mut block) = (Vec::new(), Vec::new());
    let result = Segment::from_reader(bytes, Path::new("x")).and_then(|mut segment| {
        while segment.next_batch(&mut block)? {
            all.append(&mut block);
        }
        Ok(())
    });
    (all, result)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn whole_cut_or_corrupted_it_never_reads_wrongly(
        blocks in prop::collection::vec(prop::collection::vec(entry(), 1..50), 1..5),
        place: prop::sample::Index,
        flip in 1..=255u8,
    ) {
        let (expected, mut bytes) = (blocks.concat(), written(&blocks));
        let (whole, result) = read(&bytes);
        prop_assert!(result.is_ok());
        prop_assert_eq!(&whole, &expected);
        let place = place.index(bytes.len());
        prop_assert!(expected.starts_with(&read(&bytes[..place]).0));
        bytes[place] ^= flip;
        prop_assert!(expected.starts_with(&read(&bytes).0));
    }

    #[test]
    fn leaving_out_other_addresses_changes_nothing_of_the_wanted_processes(
        entries in prop::collection::vec(entry(), 1..200),
        wanted in prop::collection::vec(0..70u32, 0..30),
        on_one_thread: bool,
    ) {
        let (bytes, mut read) = (written(std::slice::from_ref(&entries)), Vec::new());
        let mut segment = Segment::from_reader(&bytes[..], Path::new("x")).unwrap();
        let reading = Reading { addresses_of: Some(&wanted), on_one_thread };
        segment.read_all(reading, |batch| read.extend_from_slice(batch)).unwrap();
        prop_assert_eq!(read.len(), entries.len());
        for (read, entry) in read.iter().zip(&entries) {
            match entry {
                Entry::Event(time, process, _) if !wanted.contains(process) => prop_assert_eq!(read.time(), *time),
                _ => prop_assert_eq!(read, entry),
            }
        }
    }
}

#[test]
fn a_newer_format_is_named() {
    let mut bytes = written(&[]);
    bytes[12] = 9;
    assert!(matches!(read(&bytes).1, Err(ReadError::Newer { format: 9, .. })));
}

#[test]
fn old_segments_go_at_the_cap() {
    const CAP: u64 = 200_000;
    let folder = tempfile::tempdir().unwrap();
    let part = folder.path().join("part");
    let mut writer = Writer::create(&part, CAP, Readers::Owner).unwrap();
    assert!(Writer::create(&part, CAP, Readers::Owner).is_err());
    let segments = || Part::find(&part).unwrap().remove(0).segments;
    for round in 0..200u64 {
        for index in round * 300..(round + 1) * 300 {
            let address = index.wrapping_pow(7) ^ index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            writer.write(&Entry::Event(Time(index), 0, Event::Free { address })).unwrap();
        }
        writer.flush().unwrap();
        if writer.segment_is_full() {
            writer.start_segment(b"state").unwrap();
        }
        assert!(segments().iter().map(|path| path.metadata().unwrap().len()).sum::<u64>() <= CAP);
    }
    let mut oldest = Segment::open(&segments()[0]).unwrap();
    oldest.next_batch(&mut Vec::new()).unwrap();
    assert!(!oldest.is_first());
    assert_eq!(oldest.checkpoint.as_deref(), Some(&b"state"[..]));
}

#[test]
fn a_state_too_large_for_the_cap_stops_the_recording_under_it() {
    const CAP: u64 = 200_000;
    let noise = |length: u64| -> Vec<u8> {
        let scramble = |index: u64| (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20).wrapping_pow(3) >> 40;
        (0..length).map(|index| scramble(index) as u8).collect()
    };
    let folder = tempfile::tempdir().unwrap();
    let part = folder.path().join("part");
    let segments = || Part::find(&part).unwrap().remove(0).segments;
    let size = || segments().iter().map(|path| path.metadata().unwrap().len()).sum::<u64>();
    let mut writer = Writer::create(&part, CAP, Readers::Owner).unwrap();
    writer.start_segment(&noise(120_000)).unwrap();
    assert_eq!(writer.start_segment(&noise(120_000)).unwrap_err().kind(), Writer::FULL);
    let huge = Entry::record(Time(5), Record::Notice("x".repeat(CAP as usize)));
    assert_eq!(writer.write(&huge).unwrap_err().kind(), Writer::FULL);
    let last = Entry::record(Time(7), Record::Notice("stopped".into()));
    writer.stop(&last).unwrap();
    assert_eq!(read(&std::fs::read(segments().pop().unwrap()).unwrap()).0, [last]);
    assert!(size() <= CAP);
    writer.replace_with(&noise(150_000)).unwrap();
    let mut only = Segment::open(&segments()[0]).unwrap();
    only.next_batch(&mut Vec::new()).unwrap();
    assert!(only.checkpoint == Some(noise(150_000)) && size() <= CAP);
}
