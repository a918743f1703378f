//! The need of a simulated job. No allocation fails on a simulated card, so no rule finds that it is too large.

use vramscope_capacity::{Assessment, simulated};
use vramscope_ledger::Ledger;
use vramscope_report::{
    Affected, Device, Ending, Finding, Kind, ProcessReport, Report, Severity, Verdict, real_name,
};

use super::need;

/// Gives the fullest process of each GPU the need that `report.fit` states. If the job does not fit and no other
/// finding says why, adds the finding that `run` would have given.
pub fn add_needs(ledgers: &[Ledger], report: &mut Report) {
    let Report { fit: Some(fit), processes, findings, devices, .. } = report else { return };
    let moments = devices.iter_mut().flat_map(|device| device.own_peak.iter_mut().chain([&mut device.peak]));
    for name in moments.flat_map(|moment| &mut moment.rows).filter_map(|row| row.name.as_mut()) {
        *name = real_name(name);
    }
    if fit.ending == Ending::RanOut {
        fit.need = findings.iter().find_map(|finding| finding.need);
        return;
    }
    let fullest = fit.fullest().map(|gpu| gpu.device);
    for gpu in fit.gpus.clone() {
        let Some((index, analysis, room)) = simulated::analyse(ledgers, fit, &gpu) else { continue };
        let assessment = analysis.assess(Some(room));
        for used in processes[index].devices.iter_mut().filter(|used| used.device == gpu.device) {
            used.capacity = need::report(&assessment);
        }
        if Some(gpu.device) == fullest {
            fit.need = Some(assessment.need);
            let leaks =
                findings.iter().any(|it| it.is_alarm() && it.growth.is_some() && it.device == fullest);
            if matches!(fit.verdict, Verdict::DoesNotFit | Verdict::WithinMargin) && !leaks {
                let severity =
                    if fit.verdict == Verdict::DoesNotFit { Severity::Error } else { Severity::Warning };
                findings.insert(0, too_large(&processes[index], gpu.device, severity, &assessment));
            }
        }
    }
}

fn too_large(
    process: &ProcessReport,
    device: Device,
    severity: Severity,
    assessment: &Assessment,
) -> Finding {
    let who = process.rank.map_or("the job".into(), |rank| format!("rank {rank}"));
    let summary = format!("{who} {}", need::sentence(assessment, &format!("{device} has")));
    let offer = if assessment.edit.is_some() { ". `--fix` tries this, and makes the edit" } else { "" };
    Finding {
        fix: Some(need::fix(assessment) + offer),
        device: Some(device),
        bytes: Some(assessment.need.tensor_bytes),
        locations: need::with_largest_lines(Vec::new(), assessment),
        need: Some(assessment.need),
        table: Some(need::table(assessment, false)),
        saves_bytes: need::saved_bytes(assessment),
        pids: process.pid.into_iter().collect(),
        processes: vec![Affected { node: process.node, rank: process.rank, pid: process.pid }],
        ..Finding::new(Kind::OomCapacity, severity, summary)
    }
}
