//! The queue from a process's threads to the supervisor. Writers never wait: a full ring drops and counts.
//!
//! A writer claims words by moving `HEAD`, fills them, and publishes the first one last. The reader
//! zeroes what it has read, so a first word of zero means "claimed, not yet written".

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use rustix::thread::futex;

use crate::shared::Shared;
use crate::{Alloc, Detail, Event, Space, now};

/// 8 MiB: four seconds of a rank that makes 100,000 events a second.
const CAPACITY: usize = 1 << 20;
const LONGEST_DETAIL: usize = CAPACITY * 8 / 4;
const PAGE: usize = 512;
/// In words: about 200 allocations with their frees. Reading a clock costs as much as several events.
const BETWEEN_STAMPS: u64 = 1024;
/// In words. A writer fetches the cache line this far ahead.
const AHEAD: u64 = 24;

// The header's words. Those that each event reads share a cache line.
const HEAD: usize = 0;
/// The position from which the time is written again.
const NEXT_STAMP: usize = 1;
const TAIL: usize = 2;
const DROPPED: usize = 16;
const DRIVER_ENTERED: usize = 17;
const DRIVER_LEFT: usize = 18;
const FAILED_AT: usize = 19;
const EXITED_AT: usize = 20;
/// The exit status plus one.
const STATUS: usize = 21;
const DOORBELL: usize = 48;
const HEADER: usize = 512;

// The low byte of an event's first word. The rest of that word is payload.
const ALLOC: u64 = 1;
const FREE: u64 = 2;
const SAVED: u64 = 3;
const DETAIL: u64 = 4;
/// Stands in for the first word, with the event's length, so that a killed writer's remains can be skipped.
const UNFINISHED: u64 = 5;
/// The time in microseconds, for the events that follow.
const STAMP: u64 = 6;

pub struct Ring(Shared<{ HEADER + CAPACITY }>);

/// The job's side.
impl Ring {
    pub fn create() -> io::Result<(Ring, OwnedFd)> {
        Shared::create().map(|(shared, file)| (Ring(shared), file))
    }

    #[inline(always)]
    pub fn alloc(&self, alloc: Alloc) {
        let head = self.header(HEAD).load(Relaxed);
        if head >= self.header(NEXT_STAMP).load(Relaxed) {
            self.stamp(head);
        }
        let space = u64::from(alloc.space.to_byte());
        let first = ALLOC | space << 8 | u64::from(alloc.in_backward) << 16 | u64::from(alloc.stack) << 32;
        self.push(first, [alloc.address, alloc.size].into_iter());
    }

    #[cold]
    #[inline(never)]
    fn stamp(&self, head: u64) {
        self.header(NEXT_STAMP).store(head + BETWEEN_STAMPS, Relaxed);
        if head + BETWEEN_STAMPS < CAPACITY as u64 {
            // A fault on a read maps 16 pages at once, and one on a write maps only its own.
            std::hint::black_box(self.slot(head + BETWEEN_STAMPS).load(Relaxed));
        }
        // A stamp that finds no room is no lost event.
        if let Some(position) = self.claim(1) {
            self.slot(position).store(STAMP | (now() / 1000) << 8, Release);
        }
    }

    #[inline(always)]
    pub fn free(&self, address: u64) {
        self.push(FREE | address << 8, std::iter::empty());
    }

    #[inline(always)]
    pub fn saved(&self, address: u64) {
        self.push(SAVED | address << 8, std::iter::empty());
    }

    /// Returns whether it fitted.
    pub fn detail(&self, detail: &Detail) -> bool {
        self.encoded_detail(&Ring::encode(detail))
    }

    /// For the census, which is a library of its own and hands its results to the agent as bytes.
    pub fn encode(detail: &Detail) -> Vec<u8> {
        postcard::to_stdvec(detail).unwrap_or_default()
    }

    pub fn encoded_detail(&self, bytes: &[u8]) -> bool {
        let word = |index: usize| {
            let rest = &bytes[index * 8..];
            rest.iter().take(8).rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
        };
        let time = now();
        let words = (0..bytes.len().div_ceil(8) + 1).map(|index| index.checked_sub(1).map_or(time, word));
        bytes.len() <= LONGEST_DETAIL && self.push(DETAIL | (bytes.len() as u64) << 8, words)
    }

    /// Brackets a driver call that moves memory. NVML and the events disagree while one is under way.
    pub fn enter_driver(&self) {
        self.header(DRIVER_ENTERED).fetch_add(1, SeqCst);
    }

    pub fn leave_driver(&self) {
        self.header(DRIVER_LEFT).fetch_add(1, SeqCst);
    }

    /// In place of [`Ring::leave_driver`], for a call that turned out to move nothing.
    pub fn withdraw_from_driver(&self) {
        self.header(DRIVER_ENTERED).fetch_sub(1, SeqCst);
    }

    /// The supervisor learns of an exit late, and must still put it in order with other processes' events.
    pub fn exit(&self) {
        self.header(EXITED_AT).store(now(), Release);
    }

    pub fn set_status(&self, status: u8) {
        self.header(STATUS).store(u64::from(status) + 1, Release);
    }

    /// Gives the memory back. Whatever is written afterwards goes nowhere.
    pub fn discard(&self) {
        self.0.discard();
    }

    /// Records that the agent has turned itself off.
    pub fn fail(&self) {
        self.header(FAILED_AT).store(now(), Release);
    }

    /// Sleeps until [`Ring::request`] is called or `patience` runs out, and takes the requests.
    pub fn await_requests(&self, patience: Option<Duration>) -> u32 {
        let timeout = patience.and_then(|patience| patience.try_into().ok());
        let _ = futex::wait(self.0.futex(DOORBELL), futex::Flags::empty(), 0, timeout.as_ref());
        self.0.futex(DOORBELL).swap(0, AcqRel)
    }

    #[inline(always)]
    fn push(&self, first: u64, rest: impl ExactSizeIterator<Item = u64>) -> bool {
        let length = 1 + rest.len() as u64;
        let Some(start) = self.claim(length) else {
            crate::cold_path();
            self.count_dropped();
            return false;
        };
        crate::prefetch(self.slot(start + AHEAD));
        if length > 1 {
            self.slot(start).store(UNFINISHED | length << 8, Relaxed);
            let mut position = start;
            for word in rest {
                position += 1;
                self.slot(position).store(word, Release);
            }
        }
        self.slot(start).store(first, Release);
        true
    }

    #[inline(always)]
    fn count_dropped(&self) {
        self.header(DROPPED).fetch_add(1, Relaxed);
    }

    /// The position of so many words, if there is room for them.
    #[inline(always)]
    fn claim(&self, length: u64) -> Option<u64> {
        let tail = self.header(TAIL).load(Acquire);
        let fits = |head: u64| (head + length <= tail + CAPACITY as u64).then_some(head + length);
        self.header(HEAD).fetch_update(Relaxed, Relaxed, fits).ok()
    }

    #[inline]
    fn header(&self, word: usize) -> &AtomicU64 {
        &self.0.words()[word]
    }

    #[inline]
    fn slot(&self, position: u64) -> &AtomicU64 {
        &self.0.words()[HEADER + position as usize % CAPACITY]
    }
}

/// Takes what is drained from a ring.
pub trait Receiver {
    /// The events that follow came at this time, or a little later.
    fn time(&mut self, nanos: u64);
    fn event(&mut self, event: Event);
}

/// The supervisor's side.
impl Ring {
    pub const WORDS: u64 = CAPACITY as u64;

    pub fn open(file: impl AsFd) -> io::Result<Ring> {
        Shared::map(file).map(Ring)
    }

    /// How many words have been claimed and not yet drained.
    #[inline]
    pub fn waiting(&self) -> u64 {
        let (tail, head) = (self.header(TAIL).load(Relaxed), self.header(HEAD).load(Acquire));
        // A job that scribbles on its memory must not be able to hang the supervisor.
        head.saturating_sub(tail).min(Ring::WORDS)
    }

    /// Hands over the finished events that begin in the next so many `words`, in order, and returns how many words
    /// they took. Only one thread may drain.
    ///
    /// Once the process is gone nothing will finish an unfinished event, so `writers_gone` skips those.
    #[inline]
    pub fn drain(&self, words: u64, writers_gone: bool, receiver: &mut impl Receiver) -> u64 {
        let (tail, waiting) = (self.header(TAIL).load(Relaxed), self.waiting());
        let (head, end) = (tail.saturating_add(waiting), tail.saturating_add(waiting.min(words)));
        self.prepare_pages(head, 4 * waiting);
        let mut position = tail;
        while position < end {
            let first = self.slot(position).load(Acquire);
            let word = |offset: u64| self.slot(position + offset).load(Relaxed);
            let payload = first >> 8;
            let length = match first & 0xff {
                ALLOC => {
                    let (space, in_backward) = (Space::from_byte(payload as u8), first >> 16 & 1 == 1);
                    let stack = (first >> 32) as u32;
                    receiver.event(Event::Alloc(Alloc {
                        address: word(1),
                        size: word(2),
                        stack,
                        space,
                        in_backward,
                    }));
                    3
                }
                FREE => {
                    receiver.event(Event::Free { address: payload });
                    1
                }
                SAVED => {
                    receiver.event(Event::Saved { address: payload });
                    1
                }
                STAMP => {
                    receiver.time(payload.saturating_mul(1000));
                    1
                }
                DETAIL if payload <= LONGEST_DETAIL as u64 => {
                    let length = 2 + payload.div_ceil(8);
                    let bytes: Vec<u8> = (2..length).flat_map(|offset| word(offset).to_le_bytes()).collect();
                    match postcard::from_bytes(&bytes) {
                        Ok(detail) => {
                            receiver.time(word(1));
                            receiver.event(Event::Detail(Box::new(detail)));
                        }
                        Err(_) => self.count_dropped(),
                    }
                    length
                }
                0 | UNFINISHED if !writers_gone => break,
                UNFINISHED => payload.clamp(1, head - position),
                _ => 1,
            };
            position += length;
        }
        (tail..position).for_each(|position| self.slot(position).store(0, Relaxed));
        self.header(TAIL).store(position, Release);
        // The next event may follow a long wait, which the count of words does not show.
        self.header(NEXT_STAMP).store(0, Relaxed);
        position - tail
    }

    /// The first touch of a page can take tens of microseconds, which the job is spared.
    fn prepare_pages(&self, head: u64, words: u64) {
        for position in (head..head.saturating_add(words).min(CAPACITY as u64)).step_by(PAGE) {
            std::hint::black_box(self.slot(position).load(Relaxed));
        }
    }

    pub fn dropped(&self) -> u64 {
        self.header(DROPPED).load(Relaxed)
    }

    pub fn failed_at(&self) -> Option<u64> {
        Some(self.header(FAILED_AT).load(Acquire)).filter(|&time| time != 0)
    }

    pub fn exited_at(&self) -> Option<u64> {
        Some(self.header(EXITED_AT).load(Acquire)).filter(|&time| time != 0)
    }

    /// Absent unless the process has called `exit` or `_exit`.
    pub fn status(&self) -> Option<u8> {
        self.header(STATUS).load(Acquire).checked_sub(1).map(|status| status as u8)
    }

    /// How many driver calls have moved memory so far, or `None` during one.
    pub fn driver_calls(&self) -> Option<u64> {
        let left = self.header(DRIVER_LEFT).load(SeqCst);
        (self.header(DRIVER_ENTERED).load(SeqCst) == left).then_some(left)
    }

    /// Wakes the process's helper thread with these [`task`](crate::task) bits. Either side may call it.
    pub fn request(&self, tasks: u32) {
        self.0.futex(DOORBELL).fetch_or(tasks, AcqRel);
        let _ = futex::wake(self.0.futex(DOORBELL), futex::Flags::empty(), 1);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    impl Receiver for Vec<Event> {
        fn time(&mut self, _: u64) {}

        fn event(&mut self, event: Event) {
            self.push(event);
        }
    }

    fn pair() -> (Ring, Ring) {
        let (writer, file) = Ring::create().unwrap();
        (writer, Ring::open(file).unwrap())
    }

    fn drained(ring: &Ring, writers_gone: bool) -> Vec<Event> {
        let mut events = Vec::new();
        ring.drain(Ring::WORDS, writers_gone, &mut events);
        events
    }

    fn event() -> impl Strategy<Value = Event> {
        prop_oneof![
            any::<(u64, u64, u32, u8, bool)>().prop_map(|(address, size, stack, space, in_backward)| {
                Event::Alloc(Alloc { address, size, stack, space: Space::from_byte(space), in_backward })
            }),
            (0..1u64 << 56).prop_map(|address| Event::Free { address }),
            (0..1u64 << 56).prop_map(|address| Event::Saved { address }),
            ".{0,40}".prop_map(|name| Detail::Mark(name).into()),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn events_survive_the_wrap(events in prop::collection::vec(event(), 0..40), before_end in 0..60u64) {
            let (writer, reader) = pair();
            for word in [HEAD, TAIL] {
                writer.header(word).store(CAPACITY as u64 - before_end, Relaxed);
            }
            for event in &events {
                match event {
                    Event::Alloc(alloc) => writer.alloc(*alloc),
                    Event::Free { address } => writer.free(*address),
                    Event::Saved { address } => writer.saved(*address),
                    Event::Detail(detail) => assert!(writer.detail(detail)),
                }
            }
            prop_assert_eq!(drained(&reader, false), events);
        }
    }

    #[test]
    fn a_full_ring_drops_counts_and_recovers() {
        let (writer, reader) = pair();
        (0..CAPACITY as u64 + 5).for_each(|address| writer.free(address));
        assert_eq!((drained(&reader, false).len(), reader.dropped()), (CAPACITY, 5));
        writer.free(9);
        assert_eq!(drained(&reader, false), [Event::Free { address: 9 }]);
    }

    #[test]
    fn a_killed_writer_hides_no_later_event() {
        let (writer, reader) = pair();
        writer.header(HEAD).store(8, Relaxed);
        writer.slot(4).store(UNFINISHED | 4 << 8, Relaxed);
        writer.slot(5).store(FREE | 1 << 8, Relaxed);
        writer.free(2);
        assert_eq!(drained(&reader, false), []);
        assert_eq!(drained(&reader, true), [Event::Free { address: 2 }]);
    }

    #[test]
    fn each_thread_keeps_its_order() {
        const EACH: u64 = 50_000;
        let (writer, reader) = pair();
        let mut next = [0; 4];
        std::thread::scope(|scope| {
            for stack in 0..4 {
                let alloc = move |address| Alloc {
                    address,
                    size: !address,
                    stack,
                    space: Space::Cpu,
                    in_backward: false,
                };
                let writer = &writer;
                scope.spawn(move || (0..EACH).for_each(|address| writer.alloc(alloc(address))));
            }
            while next != [EACH; 4] {
                for event in drained(&reader, false) {
                    let Event::Alloc(alloc) = event else { panic!("{event:?}") };
                    assert_eq!((alloc.address, !alloc.size), (next[alloc.stack as usize], alloc.address));
                    next[alloc.stack as usize] += 1;
                }
            }
        });
    }
}
