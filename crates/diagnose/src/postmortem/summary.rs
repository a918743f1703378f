//! Rules for `torch.cuda.memory_summary()`, which gives neither the card's size nor the failed request.

use std::collections::BTreeMap;

use vramscope_import::text::Summary;
use vramscope_report::{Device, DeviceUse, Kind, MIB, Severity};

use super::Log;
use crate::thresholds::is_half_or_more;

const SMALLEST_WASTE: u64 = 32 * MIB;
/// Waste counts from this share of what is reserved.
const WASTED_PERCENT: u64 = 25;

/// An allocator that has failed, or has flushed its cache to avoid failing. Idle cache alone is no fault.
pub struct Struggle {
    pub summary: Summary,
    pub failures: u64,
    pub flushes: u64,
    /// What it reserves beyond all that was ever live, if that is much and lies in fragments.
    pub waste: Option<u64>,
}

impl Struggle {
    pub(super) fn shown_by(summary: &Summary) -> Option<Struggle> {
        let (failures, flushes) = (summary.ooms.unwrap_or(0), summary.retries.unwrap_or(0));
        // A flush gives back every whole segment, so only what is reserved after it can be fragments.
        let waste = summary.reserved.zip(summary.allocated).and_then(|(reserved, allocated)| {
            let never_live = reserved.current.saturating_sub(allocated.peak);
            let is_much = never_live >= SMALLEST_WASTE.max(reserved.current * WASTED_PERCENT / 100);
            let is_in_pieces =
                summary.non_releasable.is_none_or(|pieces| is_half_or_more(pieces.peak, never_live));
            (is_much && is_in_pieces).then_some(never_live)
        });
        (failures > 0 || flushes > 0).then(|| Struggle { summary: summary.clone(), failures, flushes, waste })
    }

    pub fn kind(&self) -> Kind {
        if self.waste.is_some() { Kind::Fragmentation } else { Kind::Undetermined }
    }

    pub fn severity(&self) -> Severity {
        match (self.failures, self.waste) {
            (1.., _) => Severity::Error,
            (0, Some(_)) => Severity::Warning,
            (0, None) => Severity::Note,
        }
    }
}

/// The counters only rise, so of one device's tables the one with the highest counters says most.
pub(super) fn most_telling(logs: &[Log]) -> impl Iterator<Item = &Summary> {
    let mut by_device: BTreeMap<Option<u32>, &Summary> = BTreeMap::new();
    for summary in logs.iter().flat_map(|log| &log.text.summaries) {
        let kept = by_device.entry(summary.device).or_insert(summary);
        if (summary.ooms, summary.retries) >= (kept.ooms, kept.retries) {
            *kept = summary;
        }
    }
    by_device.into_values()
}

pub(super) fn device_use(summary: &Summary) -> Option<DeviceUse> {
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
        phases: Vec::new(),
        capacity: Default::default(),
    })
}
