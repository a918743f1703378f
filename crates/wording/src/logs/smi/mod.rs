//! Findings from nvidia-smi and other monitors, which show sizes and nothing of what they are for.

mod growth;
mod imbalance;
mod processes;
mod stray;
mod unnumbered;

use vramscope_import::text::{Setting, Smi, SmiGpu, SmiProcess, System, Text};
use vramscope_report::{
    Bytes, Category, Device, DeviceReport, Finding, GIB, Kind, Moment, ProcessReport, Report, Row, Severity,
};

use crate::logs::advice::Advice;
use vramscope_diagnose::occupancy::NOTABLE_PART;
use vramscope_diagnose::thresholds::is_half_or_more;

/// Adds the fullest table's devices, and each sort of finding from the fullest table that shows it.
pub(super) fn add(texts: &[&Text], report: &mut Report) {
    let mut tables: Vec<&Smi> = texts.iter().flat_map(|text| &text.smi).collect();
    // The two CSV queries are often saved in a file each.
    let joined = match tables[..] {
        [one, other] | [other, one] if one.processes.is_none() && other.gpus.is_empty() => {
            Some(Smi::joined(one.gpus.clone(), other.processes.clone()))
        }
        _ => None,
    };
    if let Some(joined) = &joined {
        tables = vec![joined];
    }
    tables.sort_by_key(|table| std::cmp::Reverse(table.used_bytes()));
    let Some(fullest) = tables.first() else { return };
    report.findings.extend(texts.iter().find_map(|text| growth::finding(text, fullest)));
    let strays = tables.iter().find_map(|table| stray::finding(table).or_else(|| unnumbered::finding(table)));
    // Stray contexts make their card look overloaded too.
    report.findings.extend(strays.or_else(|| imbalance::finding(fullest)));
    report.findings.extend(unowned(fullest));
    add_ledger(fullest, report);
    if tables.len() > 1 {
        report.notices.push("of several tables, the fullest is shown.".into());
    }
    if fullest.gpus.iter().any(|gpu| gpu.used.is_none())
        || fullest.processes().iter().any(|process| process.bytes.is_none())
    {
        report.notices.push(
            "nvidia-smi gives no figure for some of the memory here, as with unified memory, Windows and \
             WSL. torch.cuda.memory_summary() does."
                .into(),
        );
    }
}

/// Only Windows names its programs so.
fn setting(table: &Smi) -> Setting {
    let is_windows = table
        .processes()
        .iter()
        .filter_map(|process| process.name.as_ref())
        .any(|name| name.ends_with(".exe"));
    Setting { system: if is_windows { System::Windows } else { System::Linux }, ..Setting::default() }
}

fn on_gpu(table: &Smi, index: u32) -> impl Iterator<Item = &SmiProcess> {
    table.processes().iter().filter(move |process| process.gpu == Some(index))
}

/// Memory in use that no living, listed process owns.
fn unowned(table: &Smi) -> Option<Finding> {
    let is_complete =
        table.processes.as_ref()?.iter().all(|process| process.gpu.is_some() && process.bytes.is_some());
    let unowned = |gpu: &SmiGpu| {
        let living = on_gpu(table, gpu.index).filter(|process| process.name.is_some());
        let bytes = gpu.used?.saturating_sub(living.filter_map(|process| process.bytes).sum());
        (is_complete && bytes >= GIB.max(gpu.total? / NOTABLE_PART)).then_some(bytes)
    };
    let is_idle = |gpu: &SmiGpu| gpu.utilisation == Some(0);
    let (gpu, bytes) = table
        .gpus
        .iter()
        .filter_map(|gpu| Some((gpu, unowned(gpu)?)))
        .max_by_key(|&(gpu, bytes)| (is_idle(gpu), bytes))?;
    // An empty list is what every container sees, while a list that names others has a true gap.
    let sees_processes = !table.processes().is_empty();
    let severity = if sees_processes || (is_idle(gpu) && is_half_or_more(bytes, gpu.total?)) {
        Severity::Warning
    } else {
        Severity::Note
    };
    let device = Device::Gpu(gpu.index);
    Some(Finding {
        device: Some(device),
        bytes: Some(bytes),
        details: vec![
            "in a container, nvidia-smi cannot see the owners; on a host, they are often workers that \
             outlived their job"
                .into(),
        ],
        fix: Some(match Advice(setting(table)) {
            advice if advice.0.system == System::Windows => format!("look in {}", advice.monitor()),
            _ => "on the host, run `vramscope top`, or `fuser -v /dev/nvidia*`".into(),
        }),
        ..Finding::new(
            Kind::Undetermined,
            severity,
            format!("{} on {device} has no owner that nvidia-smi can name", Bytes(bytes)),
        )
    })
}

fn add_ledger(table: &Smi, report: &mut Report) {
    let mut indices: Vec<u32> = table.gpus.iter().map(|gpu| gpu.index).collect();
    indices.extend(table.processes().iter().filter_map(|process| process.gpu));
    indices.sort_unstable();
    indices.dedup();
    for index in indices {
        let gpu = table.gpus.iter().find(|gpu| gpu.index == index);
        let row = |pid, category, bytes, name| Row { pid, category, bytes, name, lines: Vec::new() };
        let held = on_gpu(table, index).filter_map(|process| {
            let bytes = process.bytes.filter(|&bytes| bytes > 0)?;
            Some(row(process.pid, Category::OtherProcesses, bytes, process.name.clone()))
        });
        let mut rows: Vec<Row> = held.collect();
        let listed: u64 = rows.iter().map(|row| row.bytes).sum();
        let used_bytes = gpu.and_then(|gpu| gpu.used).unwrap_or(0).max(listed);
        rows.extend(
            (used_bytes > listed).then(|| row(None, Category::Unexplained, used_bytes - listed, None)),
        );
        report.devices.push(DeviceReport {
            node: None,
            device: Device::Gpu(index),
            source: None,
            host: None,
            name: gpu.and_then(|gpu| gpu.name.clone()),
            uuid: None,
            // A card that holds more than its size has one of the two wrong.
            total_bytes: gpu.and_then(|gpu| gpu.total).filter(|&total| total >= used_bytes),
            peak: Moment { used_bytes, rows, ..Moment::default() },
            own_peak: None,
            now: None,
        });
    }
    // The CSV of processes alone names no GPU to list them under.
    let mut unplaced: Vec<&SmiProcess> =
        table.processes().iter().filter(|process| process.gpu.is_none()).collect();
    unplaced.dedup_by_key(|process| process.pid);
    report.processes.extend(unplaced.into_iter().map(|process| ProcessReport {
        pid: process.pid,
        role: process.name.clone().unwrap_or("process".into()),
        ..ProcessReport::default()
    }));
}
