//! Tells growth that would go on from growth that has levelled off, or is emptied now and then.
//!
//! Healthy jobs grow too: they load, warm up and fill buffers. What marks a leak is that it was still
//! growing when the loop around it ended.

use vramscope_ledger::{Observation, Process, Retention, Run, Stack};
use vramscope_report::{KIB, Percent};

/// Fewer rises than this are no trend.
pub const RISES_TO_MENTION: u64 = 3;
/// With fewer than this, the memory alone cannot tell a leak from a buffer.
pub const RISES_TO_JUDGE: u64 = 5;
const SMALLEST: u64 = 64 * KIB;
/// A first rise of this many times the usual one is something else that the line holds.
const OUTLIER: u64 = 8;
/// Growth has all but stopped if its second half adds less than this share of it.
const SATURATED: Percent = Percent(20.0);
/// Memory that was emptied before counts as growing again once it is this many times as high as it was then.
const OUTGROWN: u64 = 2;
/// A pause of this share of a run's length does not show that the run has ended.
const SLACK: Percent = Percent(6.25);
/// The loop continues if this share of the lines that ran beside the growth still run.
const COMPANIONS_GOING_ON: Percent = Percent(33.3);
/// Outside training, growth must span this share of the process's allocations to be sure of.
const LASTING_SHARE: f64 = 0.25;
/// Growth that spans less than this share, and that other work follows, is set-up.
const SET_UP_SHARE: f64 = 0.5;
/// Blocks are getting larger if their bytes grow this many times as fast as their number.
const RESIZING: f64 = 2.0;
/// A loop has ended once it has been silent for this many of its longest waits.
const WAITS_TO_BE_SURE: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Course {
    /// It was still rising when its loop ended.
    Growing,
    /// Its loop went on without it, as around a buffer that is full.
    Level,
    /// It falls back now and then.
    Emptied,
    /// It came before the work, as loading data or a model does.
    SetUp,
}

#[derive(Clone, Copy, Debug)]
pub struct Trend<'a> {
    pub run: &'a Run,
    pub course: Course,
    pub bytes: u64,
    /// It went on for long enough to be sure of.
    pub established: bool,
    /// Its blocks get larger, rather than more numerous.
    pub is_resizing: bool,
    pub start: Observation,
    pub top: Observation,
}

impl<'a> Trend<'a> {
    /// `highest` is the most that the line ever held.
    pub fn of(retention: &'a Retention, highest: u64, process: &Process) -> Option<Trend<'a>> {
        let emptied = retention
            .emptied
            .as_deref()
            .filter(|run| run.top().bytes * OUTGROWN >= retention.latest.top().bytes);
        let run =
            emptied.filter(|run| run.top().bytes > retention.latest.top().bytes).unwrap_or(&retention.latest);
        let [start, first, .., top] = run.marks[..] else { return None };
        if run.rises < RISES_TO_MENTION || top.bytes < SMALLEST {
            return None;
        }
        let usual_rise = (top.bytes - first.bytes) / (run.rises - 1);
        let base = if first.bytes - start.bytes > OUTLIER * usual_rise { first.bytes } else { start.bytes };
        // The last iteration's own addition is not in any mark.
        let bytes = (top.bytes + usual_rise).min(highest.max(top.bytes)) - base;
        let (middle, gain) =
            (run.marks[run.marks.len() / 2], |from: u64, to: u64| 1.0 - from as f64 / to.max(1) as f64);
        let is_resizing = gain(middle.blocks, top.blocks) * RESIZING < gain(middle.bytes, top.bytes);
        let mut trend =
            Trend { run, course: Course::Growing, bytes, established: false, is_resizing, start, top };
        let (iterations, ticks) = run.longest_wait;
        let patience = |wait: u64, length: u64| (wait + wait / 2).max(SLACK.of(length)) + 1;
        let patience = (
            patience(iterations, top.iteration - first.iteration),
            patience(ticks, top.tick.saturating_sub(first.tick)),
        );
        let reaches_the_end = top.tick + WAITS_TO_BE_SURE * patience.1 >= process.clock.ticks;
        let later_backwards = process.backwards.saturating_sub(top.backwards);
        let in_training = trend.backwards() >= RISES_TO_MENTION
            && (later_backwards <= trend.backwards() || trend.backwards() >= RISES_TO_JUDGE);
        let share = trend.share(process);
        trend.course = match () {
            _ if emptied.is_some() => Course::Emptied,
            _ if retention.iterations > top.iteration + patience.0 || !keeps_pace(run) => Course::Level,
            _ if loop_goes_on(process, first, top, patience.1) => Course::Level,
            _ if !in_training && (later_backwards > 0 || (!reaches_the_end && share < SET_UP_SHARE)) => {
                Course::SetUp
            }
            _ => Course::Growing,
        };
        trend.established =
            run.rises >= RISES_TO_JUDGE && (in_training || reaches_the_end || share >= LASTING_SHARE);
        Some(trend)
    }

    /// Backward passes during the growth.
    pub fn backwards(&self) -> u64 {
        self.top.backwards.saturating_sub(self.start.backwards)
    }

    pub fn overlaps(&self, other: &Trend) -> bool {
        self.start.tick <= other.top.tick && other.start.tick <= self.top.tick
    }

    pub fn seconds(&self) -> f64 {
        self.top.time.seconds_since(self.start.time)
    }

    /// The share of the process's allocations that the growth spans.
    pub fn share(&self, process: &Process) -> f64 {
        self.top.tick.saturating_sub(self.start.tick) as f64 / process.clock.ticks.max(1) as f64
    }
}

fn keeps_pace(run: &Run) -> bool {
    let (first, top) = (run.marks[1], run.top());
    let halfway =
        run.marks[1..].iter().rfind(|mark| mark.tick <= first.tick.midpoint(top.tick)).unwrap_or(&first);
    SATURATED.is_reached(top.bytes - halfway.bytes, top.bytes - first.bytes)
}

/// Whether the lines that ran beside the growth went on running after it had stopped.
fn loop_goes_on(process: &Process, first: Observation, top: Observation, patience: u64) -> bool {
    // Allocations with no stack are shared by every loop.
    let sites =
        process.heaps.iter().flat_map(|heap| &heap.sites).filter(|site| site.stack != Stack::default());
    let companions = sites.filter(|site| {
        site.first_tick <= first.tick.midpoint(top.tick)
            && site.last_tick + patience >= top.tick
            && site.allocations >= RISES_TO_MENTION
    });
    let (going_on, all) = companions.fold((0, 0), |(going_on, all), site| {
        (going_on + u64::from(site.last_tick > top.tick + WAITS_TO_BE_SURE * patience), all + 1)
    });
    COMPANIONS_GOING_ON.is_reached(going_on, all) && going_on > 0
}
