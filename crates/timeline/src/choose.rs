//! The first replay: which moments to keep.
//!
//! The run is cut into slices both by time and by count of changes, so that a burst after a long import
//! gets its share. Each slice gives its fullest, its emptiest and its last moment.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use vramscope_ledger::{DeviceState, Ledger, Roles, Split};
use vramscope_recording::{Entry, Record, Time};
use vramscope_wire::{Detail, Event};

use crate::{Replay, Side};

/// So many processes on a device get the moment of their own peak.
const OWN_PEAKS: usize = 32;
/// In a run of more steps, those around the peak are sliced finely.
const MANY_STEPS: u64 = 50;

pub(crate) struct Choice {
    /// The span of the raw events.
    pub sequences: Range<u64>,
    pub times: Range<Time>,
    /// For each of the ledger's devices, sequence numbers in order.
    pub moments: Vec<Vec<u64>>,
    /// The sequence number of each failure that the ledger kept, with its process and its index there.
    pub failures: Vec<(u64, (u32, usize))>,
}

#[derive(Clone, Copy, Default)]
struct Point {
    sequence: u64,
    /// The job's part of the device, its live tensors, and the device's total.
    level: (u64, u64, u64),
}

#[derive(Clone, Copy)]
struct Slice {
    /// Its number by count, by time, and by place near the peak.
    cell: (u64, u64, u64),
    low: Point,
    high: Point,
    last: Point,
}

impl Slice {
    #[inline(always)]
    fn extend(&mut self, later: Point) {
        if later.level.1 < self.low.level.1 {
            self.low = later;
        }
        if later.level > self.high.level {
            self.high = later;
        }
        self.last = later;
    }

    fn absorb(&mut self, later: &Slice) {
        [later.high, later.low, later.last].into_iter().for_each(|point| self.extend(point));
    }

    /// Whether both cover the same swing, as slices do that each hold whole steps.
    fn repeats(&self, other: &Slice) -> bool {
        let swing = self.high.level.1.saturating_sub(self.low.level.1);
        let is_near = |one: Point, other: Point| one.level.1.abs_diff(other.level.1) * 4 < swing;
        is_near(self.low, other.low) && is_near(self.high, other.high)
    }
}

#[derive(Clone, Default)]
struct Slicer {
    level: (u64, u64, u64),
    /// The split changes seldom, so its sum is kept.
    split: (Arc<Split>, u64),
    changes: u64,
    shift: u32,
    near_peak: Range<u64>,
    slices: Vec<Slice>,
}

impl Slicer {
    #[inline(always)]
    fn look_at(&mut self, device: &DeviceState, sequence: u64, by_time: u64, most: u64) {
        if !Arc::ptr_eq(&self.split.0, &device.split) {
            self.split = (device.split.clone(), device.split.ours());
        }
        let level = (self.split.1, device.live, device.split.used);
        if level != self.level {
            self.note(Point { sequence, level }, by_time, most);
        }
    }

    #[inline(always)]
    fn note(&mut self, point: Point, by_time: u64, most: u64) {
        (self.level, self.changes) = (point.level, self.changes + 1);
        if self.changes >> self.shift >= 2 * most {
            self.merge_pairs();
        }
        let Range { start, end } = self.near_peak;
        let near_peak = if self.near_peak.contains(&point.sequence) {
            1 + (point.sequence - start) * most / 2 / (end - start)
        } else {
            0
        };
        let cell = (self.changes >> self.shift, by_time, near_peak);
        match self.slices.last_mut() {
            Some(slice) if slice.cell == cell => slice.extend(point),
            _ => self.slices.push(Slice { cell, low: point, high: point, last: point }),
        }
    }

    #[cold]
    fn merge_pairs(&mut self) {
        self.shift += 1;
        self.slices.iter_mut().for_each(|slice| slice.cell.0 /= 2);
        self.slices
            .dedup_by(|later, earlier| (later.cell == earlier.cell).then(|| earlier.absorb(later)).is_some());
    }

    /// Where steps are too many to draw, their lows would only stripe the picture, so the peaks stand alone.
    fn sequences(&self) -> Vec<u64> {
        let mut sequences = Vec::new();
        for (index, slice) in self.slices.iter().enumerate() {
            let around = &self.slices[index.saturating_sub(4)..self.slices.len().min(index + 5)];
            let is_dense =
                slice.cell.2 == 0 && around.windows(2).filter(|pair| pair[0].repeats(&pair[1])).count() >= 4;
            let then_rests = self.slices.get(index + 1).is_none_or(|next| next.cell.1 > slice.cell.1 + 1);
            // A sliver between a cut by time and a cut by count may hold no step's peak.
            let is_sliver = is_dense
                && !around
                    .iter()
                    .any(|other| other.cell != slice.cell && other.repeats(slice) && slice.repeats(other));
            sequences.extend((!is_sliver).then_some(slice.high.sequence));
            sequences.extend((!is_dense).then_some(slice.low.sequence));
            sequences.extend(then_rests.then_some(slice.last.sequence));
        }
        sequences
    }
}

pub(crate) fn moments(replay: &Replay, most: u64) -> Choice {
    let end = replay.end;
    let steps = end.processes.iter().map(|process| process.backwards).max().unwrap_or(0);
    let reach = if steps > MANY_STEPS { 2 * end.sequence() / steps } else { 0 };
    let slicer =
        |mark: u64| Slicer { near_peak: mark.saturating_sub(reach)..mark + reach, ..Slicer::default() };
    let mut slicers: Vec<Slicer> = end.devices.iter().map(|device| slicer(device.peak.mark)).collect();
    let (mut first, mut failures) = (None, Vec::new());
    let mut time_slice = (Time(0), 0);
    let last = replay.run(Roles::Skipped, |ledger, entry, side| {
        let (start, began) = *first.get_or_insert((ledger.sequence() + 1, ledger.now));
        if side != Side::After {
            return;
        }
        if ledger.now != time_slice.0 {
            time_slice =
                (ledger.now, (ledger.now.0 - began.0) / (end.now.0.saturating_sub(began.0) / most + 1));
        }
        let (sequence, by_time) = (ledger.sequence(), time_slice.1);
        match entry {
            Entry::Event(_, _, Event::Saved { .. }) if sequence > start => return,
            // These are nearly all of the entries, and change only the devices that their process uses.
            Entry::Event(_, id, Event::Alloc(_) | Event::Free { .. }) if sequence > start => {
                let heaps = ledger.processes.get(*id as usize).map_or(&[][..], |process| &process.heaps);
                for heap in heaps {
                    if let Some(slicer) = slicers.get_mut(heap.device) {
                        slicer.look_at(&ledger.devices[heap.device], sequence, by_time, most);
                    }
                }
                return;
            }
            // A snapshot's first state is set out block by block, which is no part of its history.
            Entry::Record(_, record) if matches!(**record, Record::Baseline(_)) => {
                slicers.iter_mut().for_each(|slicer| {
                    *slicer = Slicer { near_peak: slicer.near_peak.clone(), ..Slicer::default() }
                })
            }
            Entry::Event(_, id, Event::Detail(detail)) if matches!(**detail, Detail::Oom(_)) => {
                failures.extend(kept_failure(end, ledger, *id).map(|index| (sequence, (*id, index))))
            }
            _ => (),
        }
        for (slicer, device) in slicers.iter_mut().zip(&ledger.devices) {
            slicer.look_at(device, sequence, by_time, most);
        }
    });
    let (start, began) = first.unwrap_or((end.sequence() + 1, Time(end.now.0 + 1)));
    let sequences = start..start.max(last.sequence() + 1);
    let of_device = |(device, slicer): (usize, &Slicer)| {
        if !replay.devices.contains(&device) {
            return Vec::new();
        }
        let mut heaps: Vec<_> =
            end.processes.iter().filter_map(|process| process.tensors_on(device)).collect();
        heaps.sort_by_key(|heap| Reverse(heap.peak));
        let mut moments = slicer.sequences();
        moments.extend(heaps.iter().take(OWN_PEAKS).map(|heap| heap.peak_mark));
        moments.push(end.devices[device].peak.mark);
        moments.extend(end.devices[device].other_peak().map(|card| card.peak.mark));
        moments.extend((slicer.level.1 > 0).then_some(last.sequence()));
        moments.extend(
            failures.iter().filter(|(_, failure)| device_of(end, *failure) == device).map(|(at, _)| at),
        );
        moments.retain(|sequence| sequences.contains(sequence));
        moments.sort_unstable();
        moments.dedup();
        moments
    };
    let moments = slicers.iter().enumerate().map(of_device).collect();
    Choice { sequences, times: began..last.now, moments, failures }
}

pub(crate) fn device_of(end: &Ledger, (process, failure): (u32, usize)) -> usize {
    let process = &end.processes[process as usize];
    process.heaps[process.failures[failure].heap].device
}

/// Where the failure that has just happened is among those that `end` kept: the first, and the latest few.
fn kept_failure(end: &Ledger, now: &Ledger, process: u32) -> Option<usize> {
    let (at_end, so_far) = (end.processes.get(process as usize)?, now.processes.get(process as usize)?);
    let later = at_end.failure_count.checked_sub(so_far.failure_count)? as usize;
    match so_far.failure_count {
        0 => None,
        1 => Some(0),
        _ => at_end.failures.len().checked_sub(later + 1).filter(|&index| index > 0),
    }
}
