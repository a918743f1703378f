//! Seeded properties of the text reader. The pickle reader's are beside it, as it is private.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vramscope_import::Input;
use vramscope_import::text::{Allocation, Message, Neighbour, Text};

const MIB: u64 = 1 << 20;

fn read(text: &[u8]) -> Text {
    match vramscope_import::read(text) {
        Ok(Input::Text(text)) => text,
        other => panic!("{other:?}"),
    }
}

/// The exception's class, left alone on a line, is also noted as an unrecognised error. That has no figures, and
/// counts only in a log where nothing is recognised.
fn recognised(text: &[u8]) -> Vec<Message> {
    let messages = read(text).failures.into_iter().map(|failure| failure.message);
    messages.filter(|message| !matches!(message, Message::Unrecognised { .. })).collect()
}

fn message([request, total, free, other, live, idle]: [u64; 6], device: u32) -> String {
    format!(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {request}.00 MiB. GPU {device} has a total \
         capacity of {total}.00 GiB of which {free} bytes is free. Process 42 has {other}.00 MiB memory in use. \
         Of the allocated memory {live}.00 GiB is allocated by PyTorch, and {idle}.00 MiB is reserved by PyTorch \
         but unallocated."
    )
}

fn figures([request, total, free, other, live, idle]: [u64; 6], device: u32) -> Allocation {
    Allocation {
        device: Some(device),
        requested: Some(request * MIB),
        total: Some(total << 30),
        free: Some(free),
        allocated: Some(live << 30),
        reserved: Some((live << 30) + idle * MIB),
        processes: vec![Neighbour { pid: 42, bytes: other * MIB }],
        ..Allocation::default()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_message_reads_the_same_however_it_is_wrapped(
        sizes in prop::array::uniform6(0..1024u64),
        device in 0..16u32,
        width in 20..200usize,
        prefix in prop::sample::select(vec!["", "> ", "[rank7]: ", "12: ", "\x1b[36m(Actor pid=3)\x1b[0m "]),
        ending in prop::sample::select(vec!["\n", "\r\n", "\n\n"]),
    ) {
        let lines = message(sizes, device).into_bytes();
        let wrapped: Vec<u8> = lines.chunks(width).flat_map(|line| [prefix.as_bytes(), line, ending.as_bytes()].concat()).collect();
        prop_assert_eq!(recognised(&wrapped), [Message::Allocator(figures(sizes, device))]);
    }

    #[test]
    fn a_message_that_is_cut_short_gives_no_wrong_figure(sizes in prop::array::uniform6(0..1024u64), length in 0..280usize) {
        let (text, whole) = (message(sizes, 13), figures(sizes, 13));
        for message in recognised(&text.as_bytes()[..length.min(text.len())]) {
            let Message::Allocator(part) = message else { panic!("{message:?}") };
            let all = |read: &Allocation| [read.requested, read.total, read.free, read.allocated, read.reserved, read.device.map(u64::from)];
            for (part, whole) in all(&part).into_iter().zip(all(&whole)) {
                prop_assert!(part.is_none() || part == whole);
            }
        }
    }

    #[test]
    fn noise_around_a_message_does_not_change_it(before: Vec<u8>, after: Vec<u8>) {
        let sizes = [20, 80, 0, 500, 70, 300];
        let text = [b"log\n", &before[..], b"\n", message(sizes, 2).as_bytes(), b"\n", &after].concat();
        prop_assert_eq!(&read(&text).failures[0].message, &Message::Allocator(figures(sizes, 2)));
    }
}
