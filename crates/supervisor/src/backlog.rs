//! Takes a process's events from its ring a few at a time, so that they stay in the processor's cache until the
//! journal has had them.

use std::collections::VecDeque;
use std::iter::once_with;

use vramscope_recording::{Entry, ProcessId, Time};
use vramscope_wire::{Event, Receiver, Ring};

/// In words of the ring: about 2,000 events.
const CHUNK: u64 = 4096;
/// A round that holds this many of a process's events takes no more. That bounds the round and the supervisor's memory.
const MOST_ENTRIES: usize = 1 << 20;

/// One emptying of all the rings.
#[derive(Clone, Copy, Default)]
pub struct Round {
    /// The start of the job, on the clock that stamps events.
    pub origin: u64,
    pub began: Time,
    /// A process has ended, so every event must be put in order with that exit.
    pub has_exit: bool,
}

/// The events that a round has yet to hand over, in runs. A run needs no order with other processes' events except
/// at its end, and only its last event can be a detail.
#[derive(Default)]
pub struct Backlog {
    process: ProcessId,
    round: Round,
    /// How many words the round has yet to take from the ring.
    words_due: u64,
    /// That of the events which come next.
    time: Time,
    entries: Vec<Entry>,
    /// Where in `entries` the next run starts, and where each that is left ends.
    start: usize,
    ends: VecDeque<usize>,
    /// How many events the process has lost, up to the last one that was taken.
    pub dropped: u64,
    /// Some were lost in this round.
    has_gap: bool,
}

impl Backlog {
    pub fn new(process: ProcessId) -> Backlog {
        Backlog { process, ..Backlog::default() }
    }

    /// Returns how many words are waiting. Those that come later are left for the next round.
    pub fn begin(&mut self, round: Round, ring: &Ring, writers_gone: bool) -> u64 {
        // What the last round left in the ring was written after that round began.
        self.time = self.time.max(self.round.began);
        let waiting = ring.waiting();
        (self.round, self.words_due, self.has_gap) = (round, waiting, false);
        self.refill(ring, writers_gone);
        waiting
    }

    /// The time at which the next run ends, if the round has another.
    pub fn next_time(&mut self, ring: &Ring, writers_gone: bool) -> Option<Time> {
        while self.ends.is_empty() && self.words_due > 0 {
            self.refill(ring, writers_gone);
        }
        Some(self.entries[self.ends.front()? - 1].time())
    }

    /// The run that [`Backlog::next_time`] found, or the next part of a long one.
    pub fn take_run(&mut self) -> Option<&mut [Entry]> {
        let last = *self.ends.front()?;
        let end = last.min(self.start + CHUNK as usize);
        if end == last {
            self.ends.pop_front();
        }
        Some(&mut self.entries[std::mem::replace(&mut self.start, end)..end])
    }

    pub fn has_run(&self) -> bool {
        !self.ends.is_empty()
    }

    /// Empties a ring that may overflow, which is much quicker than recording its events. Returns whether it did.
    pub fn make_room(&mut self, ring: &Ring, writers_gone: bool) -> bool {
        // No event may follow a loss, because the journal records the gap at the round's end.
        let is_due = ring.waiting() > Ring::WORDS / 2 && !self.has_gap && self.entries.len() < MOST_ENTRIES;
        if is_due {
            self.take(Ring::WORDS, ring, writers_gone);
            self.words_due = 0;
        }
        is_due
    }

    fn refill(&mut self, ring: &Ring, writers_gone: bool) {
        Entry::clear(&mut self.entries);
        self.start = 0;
        if !self.make_room(ring, writers_gone) {
            self.entries.shrink_to(2 * CHUNK as usize);
            self.take(self.words_due.min(CHUNK), ring, writers_gone);
        }
    }

    fn take(&mut self, words: u64, ring: &Ring, writers_gone: bool) {
        let taken = ring.drain(words, writers_gone, self);
        self.end_run();
        // A drain stops short at an event that is still being written.
        self.words_due = if taken < words { 0 } else { self.words_due.saturating_sub(taken) };
        let dropped = ring.dropped();
        self.has_gap |= dropped != self.dropped;
        self.dropped = dropped;
    }

    fn end_run(&mut self) {
        if self.entries.len() > self.ends.back().copied().unwrap_or(self.start) {
            self.ends.push_back(self.entries.len());
        }
    }
}

impl Receiver for Backlog {
    #[inline]
    fn time(&mut self, nanos: u64) {
        let time = Time::from_nanos(nanos.saturating_sub(self.round.origin));
        if self.round.has_exit && time > self.time {
            self.end_run();
        }
        self.time = self.time.max(time);
    }

    #[inline(always)]
    fn event(&mut self, event: Event) {
        let is_detail = matches!(event, Event::Detail(_));
        // An entry that is built first and moved later stalls the processor.
        self.entries.extend(once_with(|| Entry::Event(self.time, self.process, event)));
        if is_detail {
            self.end_run();
        }
    }
}

#[cfg(test)]
mod tests {
    use vramscope_wire::Detail;

    use super::*;

    /// Each run of one round, with what `meanwhile` does after each.
    fn runs(backlog: &mut Backlog, ring: &Ring, mut meanwhile: impl FnMut()) -> Vec<Vec<Entry>> {
        backlog.begin(Round::default(), ring, false);
        let next = || {
            backlog.next_time(ring, false)?;
            meanwhile();
            backlog.make_room(ring, false);
            backlog.take_run().map(|run| run.to_vec())
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_round_takes_what_was_waiting_and_a_detail_ends_its_run() {
        let (ring, _file) = Ring::create().unwrap();
        (0..CHUNK + 10).for_each(|address| ring.free(address));
        ring.detail(&Detail::BackwardEnd);
        ring.free(1);
        let mut backlog = Backlog::new(0);
        let first = runs(&mut backlog, &ring, || ring.free(2));
        assert_eq!(first.iter().map(Vec::len).collect::<Vec<_>>(), [CHUNK as usize, 11, 1]);
        assert!(matches!(first[1].last(), Some(Entry::Event(_, _, Event::Detail(_)))));
        assert_eq!(runs(&mut backlog, &ring, || ()).concat().len(), 3);
    }

    #[test]
    fn a_slow_round_keeps_room_in_the_ring_and_still_ends() {
        let (ring, _file) = Ring::create().unwrap();
        let (mut backlog, mut addresses) = (Backlog::new(0), 0..);
        let mut flood = || addresses.by_ref().take(3 * CHUNK as usize).for_each(|address| ring.free(address));
        (0..Ring::WORDS / CHUNK / 4).for_each(|_| flood());
        let taken = runs(&mut backlog, &ring, flood).concat();
        assert!((MOST_ENTRIES..2 * MOST_ENTRIES).contains(&taken.len()));
        let expected =
            (0..taken.len() as u64).map(|address| Entry::Event(Time(0), 0, Event::Free { address }));
        assert!(taken.into_iter().eq(expected));
        assert_eq!(backlog.dropped, 0);
    }

    #[test]
    fn a_ring_that_overflows_during_a_round_has_one_gap_at_the_rounds_end() {
        let (ring, _file) = Ring::create().unwrap();
        (0..3 * CHUNK).for_each(|address| ring.free(address));
        let (mut backlog, mut flood) = (Backlog::new(0), 3 * CHUNK..2 * Ring::WORDS);
        let taken = runs(&mut backlog, &ring, || flood.by_ref().for_each(|address| ring.free(address)));
        let expected =
            (0..CHUNK + Ring::WORDS).map(|address| Entry::Event(Time(0), 0, Event::Free { address }));
        assert!(taken.into_iter().flatten().eq(expected));
        assert_eq!(backlog.dropped, Ring::WORDS - CHUNK);
    }
}
