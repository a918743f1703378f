//! Findings from `torch.cuda.memory_summary()`, which gives neither the card's size nor the failed request.

use std::collections::BTreeMap;

use vramscope_import::text::Summary;
use vramscope_report::{
    Bytes, Count, Device, DeviceUse, Figures, Finding, Kind, MIB, ProcessReport, Report, Severity,
};

use crate::advice::SET_EXPANDABLE;
use crate::logs::words::RECORD;
use vramscope_diagnose::thresholds::is_half_or_more;

const SMALLEST_WASTE: u64 = 32 * MIB;
/// Waste counts from one part in this many of what is reserved.
const WASTED_PART: u64 = 4;

/// With `failed`, a message of the log has explained the failure already, and from better figures.
pub(super) fn add<'a>(summaries: impl Iterator<Item = &'a Summary>, failed: bool, report: &mut Report) {
    // The counters only rise, so of one device's tables the one with the highest says most.
    let mut by_device: BTreeMap<Option<u32>, &Summary> = BTreeMap::new();
    for summary in summaries {
        let kept = by_device.entry(summary.device).or_insert(summary);
        if (summary.ooms, summary.retries) >= (kept.ooms, kept.retries) {
            *kept = summary;
        }
    }
    let devices: Vec<DeviceUse> = by_device.values().filter_map(|summary| device_use(summary)).collect();
    if !devices.is_empty() {
        report.processes.push(ProcessReport { role: "process".into(), devices, ..ProcessReport::default() });
    }
    for summary in by_device.values() {
        match finding(summary).filter(|_| !failed) {
            Some(finding) => report.findings.push(finding),
            None => report.notices.extend(
                arithmetic(summary)
                    .map(|figures| format!("in the summary of {}, {figures}.", place(summary))),
            ),
        }
    }
}

fn device_use(summary: &Summary) -> Option<DeviceUse> {
    let (allocated, reserved) = (summary.allocated?, summary.reserved?);
    let (allocations, frees) = summary.counts.unwrap_or_default();
    Some(DeviceUse {
        device: Device::Gpu(summary.device?),
        allocations,
        frees,
        peak_allocated_bytes: allocated.peak,
        allocated_bytes: allocated.current,
        reserved_bytes: reserved.current,
        peak_reserved_bytes: reserved.peak,
        imported_bytes: 0,
        peak_shared_bytes: 0,
        peak_pinned_bytes: 0,
        peak_managed_bytes: 0,
        peak_lines: Vec::new(),
        capacity: Default::default(),
    })
}

fn place(summary: &Summary) -> String {
    summary.device.map_or("a GPU".into(), |index| Device::Gpu(index).to_string())
}

fn arithmetic(summary: &Summary) -> Option<String> {
    let allocated = summary.allocated?;
    let mut text = format!("{} is live ({} at the peak)", Bytes(allocated.current), Bytes(allocated.peak));
    if let Some(reserved) = summary.reserved {
        text +=
            &format!(" and {} is reserved ({} at the peak)", Bytes(reserved.current), Bytes(reserved.peak));
    }
    Some(text)
}

/// Idle cache alone is no fault: it takes a failure, or a flush to avoid one.
fn finding(summary: &Summary) -> Option<Finding> {
    let (ooms, retries) = (summary.ooms.unwrap_or(0), summary.retries.unwrap_or(0));
    let (severity, event) = match (ooms, retries) {
        (0, 0) => return None,
        (0, _) => (Severity::Warning, format!("had to flush its cache {}", times(retries))),
        _ => (Severity::Error, format!("ran out of memory {}", times(ooms))),
    };
    let opening = format!("the allocator on {} {event}", place(summary));
    // A flush gives back every whole segment, so only what is reserved after it can be fragments.
    let waste = summary.reserved.zip(summary.allocated).and_then(|(reserved, allocated)| {
        let never_live = reserved.current.saturating_sub(allocated.peak);
        let is_in_pieces =
            summary.non_releasable.is_none_or(|pieces| is_half_or_more(pieces.peak, never_live));
        (never_live >= SMALLEST_WASTE.max(reserved.current / WASTED_PART) && is_in_pieces)
            .then_some(never_live)
    });
    let mut finding = match waste {
        Some(waste) => Finding {
            bytes: Some(waste),
            fix: Some(format!("{SET_EXPANDABLE}, or run the largest batch first")),
            ..Finding::new(
                Kind::Fragmentation,
                severity,
                format!("{opening}, and reserves {} more than was ever live", Bytes(waste)),
            )
        },
        None => Finding {
            fix: Some(format!("explain the out-of-memory message itself, if there is one, or {RECORD}")),
            ..Finding::new(
                Kind::Undetermined,
                if ooms > 0 { severity } else { Severity::Note },
                format!("{opening}, and the summary does not say why"),
            )
        },
    };
    finding.device = summary.device.map(Device::Gpu);
    finding.details.extend(arithmetic(summary));
    if ooms > 0 {
        finding.details.push(
            "a summary gives neither the request that failed nor the card's size, and tensors may have been \
             freed since"
                .into(),
        );
        finding.figures = Some(Figures {
            allocated_bytes: summary.allocated.map(|usage| usage.current),
            reserved_bytes: summary.reserved.map(|usage| usage.current),
            ..Figures::default()
        });
    }
    Some(finding)
}

fn times(count: u64) -> String {
    if count == 1 { "once".into() } else { format!("{} times", Count(count)) }
}
