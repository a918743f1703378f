//! A series of samples that climbs.

use vramscope_import::text::{Point, Series, Smi, Subject, Text};
use vramscope_report::MIB;

use crate::thresholds::is_half_or_more;

/// A series is cut into this many parts. The first may be start-up, and each later one must stay above the last.
const PARTS: usize = 5;
/// Less is a library's workspace, or a few blocks of cache.
const LEAST_RISE: u64 = 64 * MIB;
/// The last rise must be at least this part of the largest. Otherwise the series is levelling off.
const LEAST_LAST_RISE: f64 = 0.25;

pub struct Climb {
    pub subject: Subject,
    pub from: u64,
    pub to: u64,
    pub samples: u64,
    pub bytes_per_second: Option<f64>,
    /// Absent where samples were passed over, and so cannot be counted.
    pub bytes_per_sample: Option<u64>,
    pub seconds_until_full: Option<f64>,
}

pub(super) fn find(text: &Text, table: &Smi) -> Option<Climb> {
    let climbs =
        text.samples.0.iter().filter_map(|(&subject, series)| Some((subject, series, climb(series)?)));
    // A process says more than its GPU does.
    let (subject, series, (from, to)) =
        climbs.max_by_key(|(subject, _, (from, to))| (subject.pid.is_some(), to.bytes - from.bytes))?;
    let rise = to.bytes - from.bytes;
    let seconds = to.seconds.zip(from.seconds).map(|(to, from)| to - from).filter(|&seconds| seconds > 0.0);
    let per_second = seconds.map(|seconds| rise as f64 / seconds);
    let gpu = table.gpus.iter().find(|gpu| Some(gpu.index) == subject.gpu);
    let room = gpu.and_then(|gpu| gpu.total?.checked_sub(gpu.used?));
    let seconds_until_full = room.zip(per_second).map(|(room, rate)| room as f64 / rate);
    Some(Climb {
        subject,
        from: from.bytes,
        to: to.bytes,
        samples: series.count,
        bytes_per_second: per_second,
        bytes_per_sample: (!text.skimmed).then(|| rise / (to.sample - from.sample)),
        seconds_until_full,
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
