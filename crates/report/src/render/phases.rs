//! The phases of the process in which most lay unused.

use crate::render::writer::Writer;
use crate::{Bytes, DeviceUse, MIB, Phase, Report};

/// Phases are shown if this much lay unused in one, and that is a tenth of its peak.
const WORTH_SHOWING: u64 = 32 * MIB;

pub(super) fn write(out: &mut Writer, report: &Report) {
    let matters = |phase: &&Phase| phase.unused_bytes >= WORTH_SHOWING.max(phase.peak_allocated_bytes / 10);
    let most_unused = |used: &DeviceUse| used.phases.iter().filter(matters).map(|it| it.unused_bytes).max();
    let uses =
        report.processes.iter().flat_map(|process| process.devices.iter().map(move |used| (process, used)));
    let candidates = uses.filter_map(|(process, used)| Some((most_unused(used)?, process, used)));
    let Some((_, process, used)) = candidates.rev().max_by_key(|&(bytes, ..)| bytes) else { return };
    out.strong(&format!("The tensors of {} on {}, at the peak of each phase", process.role, used.device));
    let mut rows = Vec::new();
    for phase in &used.phases {
        rows.push(vec![Bytes(phase.peak_allocated_bytes).to_string(), phase.name.clone()]);
        let parts = phase.unused.iter().filter(|part| part.bytes >= phase.peak_allocated_bytes / 100);
        rows.extend(parts.map(|part| vec![Bytes(part.bytes).to_string(), format!("  unused {part}")]));
    }
    out.table(2, &[], &rows);
    out.blank();
}
