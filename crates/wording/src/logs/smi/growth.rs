//! A series of samples that climbs.

use vramscope_import::text::{Point, Series, Smi, Subject, Text};
use vramscope_report::{Bytes, Count, Device, Finding, Growth, Kind, MIB, Severity};

use crate::logs::advice::Advice;
use vramscope_diagnose::thresholds::is_half_or_more;

/// A series is cut into this many parts. The first may be start-up, and each later one must stay above the last.
const PARTS: usize = 5;
/// Less is a library's workspace, or a few blocks of cache.
const LEAST_RISE: u64 = 64 * MIB;
/// The last rise must be at least this part of the largest. Otherwise the series is levelling off.
const LEAST_LAST_RISE: f64 = 0.25;

pub(super) fn finding(text: &Text, table: &Smi) -> Option<Finding> {
    let climbs =
        text.samples.0.iter().filter_map(|(&subject, series)| Some((subject, series, climb(series)?)));
    // A process says more than its GPU does.
    let (subject, series, (from, to)) =
        climbs.max_by_key(|(subject, _, (from, to))| (subject.pid.is_some(), to.bytes - from.bytes))?;
    let rise = to.bytes - from.bytes;
    let seconds = to.seconds.zip(from.seconds).map(|(to, from)| to - from).filter(|&seconds| seconds > 0.0);
    let per_second = seconds.map(|seconds| rise as f64 / seconds);
    let rate = match per_second {
        Some(rate) if rate * 60.0 >= MIB as f64 => format!(", {} a minute", Bytes((rate * 60.0) as u64)),
        Some(rate) => format!(", {} an hour", Bytes((rate * 3600.0) as u64)),
        // Samples that were passed over cannot be counted.
        None if text.skimmed => String::new(),
        None => format!(", {} a sample", Bytes(rise / (to.sample - from.sample))),
    };
    let gpu = table.gpus.iter().find(|gpu| Some(gpu.index) == subject.gpu);
    let room = gpu.and_then(|gpu| gpu.total?.checked_sub(gpu.used?));
    let seconds_until_full = room.zip(per_second).map(|(room, rate)| room as f64 / rate);
    let summary =
        format!("{} grows steadily from {} to {}{rate}", name(subject), Bytes(from.bytes), Bytes(to.bytes));
    let details = [
        Some(format!(
            "over {} samples, of which the first fifth is left out as start-up",
            Count(series.count)
        )),
        seconds_until_full.map(|seconds| {
            format!("at that rate the card is full in about {:.0} minutes", (seconds / 60.0).ceil())
        }),
        Some("a monitor cannot tell tensors that leak from a cache that grows".into()),
    ];
    Some(Finding {
        device: subject.gpu.map(Device::Gpu),
        bytes: Some(rise),
        pids: subject.pid.into_iter().collect(),
        growth: Some(Growth { bytes_per_second: per_second, seconds_until_full, ..Growth::default() }),
        details: details.into_iter().flatten().collect(),
        fix: Some(Advice(super::setting(table)).record(", which names what grows and its line")),
        ..Finding::new(Kind::Undetermined, Severity::Warning, summary)
    })
}

/// The lowest points of the second part and of the last, if the floor rose all the way.
fn climb(series: &Series) -> Option<(Point, Point)> {
    // A job that ended, or ran out, leaves a tail that is no part of its climb.
    let highest = series.points.iter().map(|point| point.bytes).max()?;
    let points =
        &series.points[..=series.points.iter().rposition(|point| is_half_or_more(point.bytes, highest))?];
    let floor = |part: usize| {
        points[part * points.len() / PARTS..(part + 1) * points.len() / PARTS]
            .iter()
            .min_by_key(|point| point.bytes)
            .copied()
    };
    let floors: Vec<Point> =
        (points.len() >= PARTS).then(|| (1..PARTS).map(floor).collect::<Option<_>>())??;
    let rises: Option<Vec<u64>> = floors
        .windows(2)
        .map(|pair| pair[1].bytes.checked_sub(pair[0].bytes).filter(|&rise| rise > 0))
        .collect();
    let rises = rises?;
    let total: u64 = rises.iter().sum();
    let goes_on = *rises.last()? as f64 >= LEAST_LAST_RISE * *rises.iter().max()? as f64;
    (total >= LEAST_RISE && goes_on).then(|| (floors[0], floors[floors.len() - 1]))
}

fn name(Subject { gpu, pid }: Subject) -> String {
    match (pid, gpu.map(Device::Gpu)) {
        (Some(pid), Some(gpu)) => format!("the memory of PID {pid} on {gpu}"),
        (Some(pid), None) => format!("the GPU memory of PID {pid}"),
        (None, gpu) => {
            format!("the memory in use on {}", gpu.map_or("the GPU".into(), |gpu| gpu.to_string()))
        }
    }
}
