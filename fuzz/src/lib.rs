//! What the fuzzers run. A test in `crates/cli` compiles this too, so that it keeps up with the crates.

use std::sync::LazyLock;

use vramscope_import::Input;
use vramscope_ledger::Ledger;
use vramscope_recording::Part;
use vramscope_report::Report;
use vramscope_wording::logs::{self, Log, Replayed};

const SEGMENT_HEADER: &[u8] = b"\x89vramscope\r\n\x01\0\0\0";

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// Logs and tables.
pub fn text(data: &[u8]) -> Option<Report> {
    let Ok(Input::Text(text)) = vramscope_import::read(data) else { return None };
    Some(checked(logs::report(&[Log { name: "log".into(), text }], Vec::new(), &[])))
}

/// Pickles, through the ledger.
pub fn snapshot(data: &[u8]) -> Option<Report> {
    // With a header before it, no input is spent on the text reader.
    let input = vramscope_import::read(&[b"\x80\x04", data].concat()[..]);
    let Ok(Input::Snapshot(snapshot)) = input else { return None };
    Some(checked(logs::report(&[], vec![Replayed::new("snapshot".into(), &snapshot, |_| ())], &[])))
}

/// A segment's blocks before compression, through the decoder and the ledger to the verdict and its timelines.
pub fn recording(data: &[u8]) -> Report {
    let mut blocks = data.to_vec();
    mend_checksums(&mut blocks);
    let segment = FOLDER.path().join("000001.segment");
    std::fs::write(&segment, [SEGMENT_HEADER, &zstd::bulk::compress(&blocks, -5).unwrap()].concat()).unwrap();
    let part = Part { folder: FOLDER.path().into(), segments: vec![segment] };
    let ledger = Ledger::load(&part).ledger;
    vramscope_timeline::timelines(&ledger, &part, 8, 1);
    checked(vramscope_wording::report(&[ledger]))
}

/// Without this, nearly every mutation would be stopped by a checksum.
fn mend_checksums(mut blocks: &mut [u8]) {
    while let Some((header, rest)) = blocks.split_first_chunk_mut::<8>() {
        let length = rest.len().min(u32::from_le_bytes(*header.first_chunk().unwrap()) as usize);
        let (payload, rest) = rest.split_at_mut(length);
        *header =
            [length as u32, crc32fast::hash(payload)].map(u32::to_le_bytes).concat().try_into().unwrap();
        blocks = rest;
    }
}

/// What must hold of a report, whatever it was made from.
fn checked(report: Report) -> Report {
    for device in &report.devices {
        assert_eq!(device.peak.rows.iter().map(|row| row.bytes).sum::<u64>(), device.peak.used_bytes);
    }
    let text = vramscope_report::render::text(&report, &Default::default(), &Default::default());
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
    report
}
