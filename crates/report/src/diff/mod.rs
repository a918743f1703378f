//! What changed from one run's report to another's. The types here are the JSON of `vramscope diff`.

mod findings;
mod limit;
mod lines;
mod peak;

use std::collections::BTreeSet;

use crate::{Device, FORMAT, Finding, Growth, Report, Severity};
pub use findings::{FindingChange, Status};
pub use limit::Limit;
pub use peak::{DeviceChange, LineChange, RoleChange};
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Diff {
    pub format: u32,
    /// Either run lost events.
    pub approximate: bool,
    /// The job's own part of the peak, on the device where it changed most.
    pub peak: Change,
    /// That device comes first.
    pub devices: Vec<DeviceChange>,
    /// How `peak` divides, largest change first. Each list adds up to it.
    pub roles: Vec<RoleChange>,
    pub lines: Vec<LineChange>,
    /// Summed over the findings that grow.
    pub growth_per_step: Change,
    pub growth_per_second: Change,
    pub findings: Vec<FindingChange>,
    pub notices: Vec<String>,
    /// Each limit that was passed, as a sentence.
    pub failures: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Change {
    pub before_bytes: u64,
    pub after_bytes: u64,
    pub change_bytes: i64,
}

impl Change {
    fn new(before_bytes: u64, after_bytes: u64) -> Change {
        let change = i128::from(after_bytes) - i128::from(before_bytes);
        Change {
            before_bytes,
            after_bytes,
            change_bytes: change.clamp(-i128::from(i64::MAX), i64::MAX.into()) as i64,
        }
    }
}

/// What fails a build.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub increase: Option<Limit>,
    pub new_findings: Option<Severity>,
}

pub fn compare(before: &Report, after: &Report, limits: Limits) -> Diff {
    let peaks = peak::compare(before, after);
    let growth = |rate: fn(&Growth) -> Option<f64>| {
        let sum = |report: &Report| {
            report.findings.iter().filter_map(|finding| rate(finding.growth.as_ref()?)).sum::<f64>().round()
                as u64
        };
        Change::new(sum(before), sum(after))
    };
    let mut diff = Diff {
        format: FORMAT,
        approximate: before.approximate || after.approximate,
        peak: peaks.devices.first().map(|device| device.change).unwrap_or_default(),
        devices: peaks.devices,
        roles: peaks.roles,
        lines: peaks.lines,
        growth_per_step: growth(|growth| growth.bytes_per_step),
        growth_per_second: growth(|growth| growth.bytes_per_second),
        findings: findings::compare(&before.findings, &after.findings, |old| {
            doubt(before, after, old).is_none()
        }),
        notices: caveats(before, after),
        failures: Vec::new(),
    };
    let unconfirmed = diff.findings.iter().filter(|change| change.status == Status::Unconfirmed);
    let reason = unconfirmed.filter_map(|change| doubt(before, after, change.before.as_ref()?)).next();
    diff.notices.extend(reason.map(|reason| {
        format!("a problem that is not seen again may still be there: the run after {reason}")
    }));
    diff.failures = limit::failures(&diff, limits);
    diff
}

fn steps(report: &Report) -> Option<u64> {
    report.processes.iter().filter_map(|process| process.steps).max()
}

/// Why the later run may simply not have seen this finding of the earlier one.
fn doubt(before: &Report, after: &Report, finding: &Finding) -> Option<String> {
    let (job, [earlier, later]) = (after.job.as_ref()?, [before, after].map(|run| steps(run).unwrap_or(0)));
    let ranks =
        |report: &Report| report.processes.iter().filter_map(|process| process.rank).collect::<BTreeSet<_>>();
    let mut shown_by = finding.processes.iter().filter_map(|process| process.rank);
    match job.failure() {
        _ if job.exit_status.is_none() => Some("has no end".into()),
        _ if after.approximate => Some("lost events".into()),
        Some(failure) if later <= earlier => Some(format!("{failure} before it got further")),
        _ if later < earlier / 2 && finding.growth.is_some() => {
            Some(format!("took {later} steps, against {earlier}"))
        }
        _ => shown_by.find(|rank| !ranks(after).contains(rank)).map(|rank| format!("has no rank {rank}")),
    }
}

/// What makes the two runs less than comparable.
fn caveats(before: &Report, after: &Report) -> Vec<String> {
    let mut notices = Vec::new();
    let (common, only_before): (Vec<_>, Vec<_>) =
        before.notices.iter().partition(|notice| after.notices.contains(notice));
    let only_after = after.notices.iter().filter(|notice| !common.contains(notice)).collect();
    for (name, own) in [("both runs", common.clone()), ("before", only_before), ("after", only_after)] {
        notices.extend(own.into_iter().map(|notice| format!("{name}: {notice}")));
    }
    for (name, report) in [("before", before), ("after", after)] {
        match report.job.as_ref().map(|job| job.exit_status) {
            Some(None) => notices.push(format!("the run {name} has no end, so its peak may be yet to come")),
            Some(Some(status @ 1..)) => {
                notices.push(format!("the run {name} failed with status {status}, perhaps short of its peak"))
            }
            _ => (),
        }
    }
    let gpus = |report: &Report| report.devices.iter().filter(|device| device.device != Device::Cpu).count();
    if gpus(before) != gpus(after) {
        notices.push(format!(
            "the GPUs used went from {} to {}, so only the fullest devices are compared",
            gpus(before),
            gpus(after)
        ));
    }
    if let Some((one, other)) =
        steps(before).zip(steps(after)).filter(|(one, other)| one.abs_diff(*other) > one / 10)
    {
        notices.push(format!(
            "the runs differ in length, {one} and {other} steps, which moves the peak of a job that grows"
        ));
    }
    notices
}
