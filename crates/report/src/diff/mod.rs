//! What changed from one run's report to another's. The types here are the JSON of `vramscope diff`.

mod findings;
mod limit;
mod lines;
mod peak;

use crate::{Device, FORMAT, Growth, Report, Severity};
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
        findings: findings::compare(&before.findings, &after.findings),
        notices: caveats(before, after),
        failures: Vec::new(),
    };
    diff.failures = limit::failures(&diff, limits);
    diff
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
    let steps = |report: &Report| report.processes.iter().filter_map(|process| process.steps).max();
    if let Some((one, other)) =
        steps(before).zip(steps(after)).filter(|(one, other)| one.abs_diff(*other) > one / 10)
    {
        notices.push(format!(
            "the runs differ in length, {one} and {other} steps, which moves the peak of a job that grows"
        ));
    }
    notices
}
