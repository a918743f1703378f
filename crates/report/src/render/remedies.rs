//! What fills the fullest process's peak, and what each change would leave of it.

use crate::render::writer::{Style, Writer};
use crate::{Bytes, Device, PartGroup, Report};

/// Empty if no process made a tensor.
pub fn remedies_text(report: &Report, style: &Style) -> String {
    let mut out = Writer::new(style);
    let uses =
        report.processes.iter().flat_map(|process| process.devices.iter().map(move |used| (process, used)));
    let described = uses.rev().filter(|(_, used)| !used.capacity.peak_parts.is_empty());
    let Some((process, used)) =
        described.max_by_key(|(_, used)| (used.device != Device::Cpu, used.peak_allocated_bytes))
    else {
        return out.finish();
    };
    let capacity = &used.capacity;
    out.strong(&format!(
        "The tensors of {} on {} peak at {}",
        process.role,
        used.device,
        Bytes(used.peak_allocated_bytes)
    ));
    out.table(2, &[], &PartGroup::table(&capacity.peak_parts).rows);
    if !capacity.already_on.is_empty() {
        out.paragraph("  = ", &format!("already on: {}", capacity.already_on.join(", ")));
    }
    match capacity.remedies.is_empty() {
        true => out.paragraph("  = ", "no change that vramscope knows of would take a twentieth off that"),
        false => out.paragraph("  = ", "the peak with one change made:"),
    }
    for remedy in &capacity.remedies {
        let peak = remedy.peak_allocated_bytes.map_or("not known".into(), |peak| Bytes(peak).to_string());
        let caveat = if remedy.changes_results { " (it changes the results)" } else { "" };
        out.paragraph(&format!("    {peak:>10}  "), &format!("{}{caveat}", remedy.how));
    }
    out.blank();
    out.finish()
}
