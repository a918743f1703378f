//! What must hold of a report, whatever it was made from.

use vramscope_report::Report;

pub fn check(report: &Report) {
    for device in &report.devices {
        assert_eq!(device.peak.rows.iter().map(|row| row.bytes).sum::<u64>(), device.peak.used_bytes);
    }
    let text = vramscope_report::render::text(report, &Default::default());
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
}
