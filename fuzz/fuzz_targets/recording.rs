//! A segment's blocks, through the decoder and the ledger to the verdict and its timelines.

#![no_main]

use std::sync::LazyLock;

use vramscope_ledger::Ledger;
use vramscope_recording::Part;

const HEADER: &[u8] = b"\x89vramscope\r\n\x01\0\0\0";

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// Without this, nearly every mutation would be stopped by a checksum.
fn mend_checksums(mut blocks: &mut [u8]) {
    while let Some((header, rest)) = blocks.split_first_chunk_mut::<8>() {
        let length = rest.len().min(u32::from_le_bytes(*header.first_chunk().unwrap()) as usize);
        let (payload, rest) = rest.split_at_mut(length);
        *header = [length as u32, crc32fast::hash(payload)].map(u32::to_le_bytes).concat().try_into().unwrap();
        blocks = rest;
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut blocks = data.to_vec();
    mend_checksums(&mut blocks);
    let segment = FOLDER.path().join("000001.segment");
    std::fs::write(&segment, [HEADER, &zstd::bulk::compress(&blocks, -5).unwrap()].concat()).unwrap();
    let part = Part { folder: FOLDER.path().into(), segments: vec![segment] };
    let ledger = Ledger::load(&part).ledger;
    vramscope_timeline::timelines(&ledger, &part, 8);
    vramscope_fuzz::check(&vramscope_diagnose::report(&[ledger]));
});
