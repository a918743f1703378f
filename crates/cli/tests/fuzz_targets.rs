//! Each fuzzer's target reaches a verdict, and so is worth fuzzing.

#[path = "../../../fuzz/src/lib.rs"]
mod targets;

use vramscope_report::Kind;

#[test]
fn a_log_reaches_a_finding() {
    let log =
        b"RuntimeError: CUDA out of memory. Tried to allocate 900.00 GiB (GPU 0; 15.90 GiB total capacity; \
        1.00 GiB already allocated; 14.00 GiB free; 1.10 GiB reserved in total by PyTorch)\n";
    assert_eq!(targets::text(log).unwrap().findings[0].kind, Kind::OomGiantRequest);
}

#[test]
fn a_pickle_is_read_as_a_snapshot() {
    assert!(targets::snapshot(b"}\x8c\x08segments]s.").is_some());
}

#[test]
fn a_kept_recording_reaches_its_finding() {
    let segment = include_bytes!("../../../tests/cases/kept/graph_running_center/000001.segment");
    let blocks = zstd::decode_all(&segment[16..]).unwrap();
    assert_eq!(targets::recording(&blocks).findings[0].kind, Kind::GraphRetained);
}
