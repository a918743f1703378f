//! The thresholds that fail a build.

use std::fmt;
use std::str::FromStr;

use crate::diff::{Change, Diff, Limits, Status};
use crate::{Bytes, Device};

/// How far a peak may rise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Bytes(u64),
    Percent(f64),
}

impl FromStr for Limit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Limit, Self::Err> {
        const USAGE: &str = "give a percentage such as 5%, or a size such as 200MiB (B, KiB, MiB or GiB)";
        if let Some(number) = text.strip_suffix('%') {
            let percent = number.trim().parse().ok().filter(|percent| (0.0..f64::INFINITY).contains(percent));
            return percent.map(Limit::Percent).ok_or(USAGE);
        }
        // A bare 5 is more likely a percentage without its sign than five bytes.
        let is_bare = text.trim().parse::<f64>().is_ok_and(|number| number != 0.0);
        text.parse().ok().filter(|_| !is_bare).map(|Bytes(bytes)| Limit::Bytes(bytes)).ok_or(USAGE)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Limit::Bytes(bytes) => Bytes(bytes).fmt(f),
            Limit::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl Limit {
    fn is_passed_by(self, change: Change) -> bool {
        let rise = change.after_bytes.saturating_sub(change.before_bytes);
        match self {
            Limit::Bytes(bytes) => rise > bytes,
            Limit::Percent(percent) => rise as f64 * 100.0 > percent * change.before_bytes as f64,
        }
    }
}

pub(crate) fn failures(diff: &Diff, limits: Limits) -> Vec<String> {
    let mut failures = Vec::new();
    // Beside GPUs, the few CPU tensors would pass any percentage by chance.
    let has_gpus = diff.devices.iter().any(|device| device.device != Device::Cpu);
    let mut judged = diff.devices.iter().filter(|device| has_gpus == (device.device != Device::Cpu));
    if let Some(limit) = limits.increase
        && let Some(device) = judged.find(|device| limit.is_passed_by(device.change))
    {
        let rise = Bytes(device.change.change_bytes.unsigned_abs());
        failures.push(format!("the peak on {} rose by {rise}, and the limit is {limit}", device.name()));
    }
    let worse = diff.findings.iter().filter(|change| matches!(change.status, Status::New | Status::Worse));
    for finding in worse.filter_map(|change| change.after.as_ref()) {
        if limits.new_findings.is_some_and(|severity| finding.severity >= severity) && !finding.accepted {
            failures.push(format!("{}[{}] is new", finding.severity, finding.kind));
        }
    }
    failures
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MIB;

    #[test]
    fn a_limit_may_be_reached_but_not_passed() {
        let passes =
            |limit: &str, after| limit.parse::<Limit>().unwrap().is_passed_by(Change::new(100 * MIB, after));
        assert!(!passes("5%", 105 * MIB) && passes("5%", 105 * MIB + 1));
        assert!(!passes("0.5 GiB", 612 * MIB) && passes("0.5GiB", 613 * MIB));
        assert!(!passes("0", MIB) && passes("0", 100 * MIB + 1));
        for text in ["", "5", "-5%", "nan%", "5 cards", "1.2.3MiB"] {
            assert!(text.parse::<Limit>().is_err(), "{text}");
        }
    }
}
