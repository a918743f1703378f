//! Each device at its peak, process by process.

use std::collections::{HashMap, HashSet};

use crate::{
    Absence, Bytes, Category, Count, Device, DeviceReport, DeviceUse, LineUse, MIB, ProcessReport, Report,
    Row,
};

use crate::render::RankGroup;
use crate::render::writer::Writer;

const DEVICES_SHOWN: usize = 8;
const PROCESSES_SHOWN: usize = 8;
const LINES_SHOWN: usize = 5;
const WORTH_SHOWING: u64 = 32 * MIB;

pub(crate) fn write(out: &mut Writer, report: &Report, groups: &[RankGroup]) {
    let mut devices: Vec<&DeviceReport> = report.devices.iter().filter(|d| d.peak.used_bytes > 0).collect();
    if devices.iter().any(|device| device.device != Device::Cpu) {
        let has_a_finding = report.findings.iter().any(|finding| finding.device == Some(Device::Cpu));
        devices.retain(|d| d.device != Device::Cpu || has_a_finding || d.peak.used_bytes >= WORTH_SHOWING);
    }
    let all = devices.len();
    if all > DEVICES_SHOWN {
        devices.sort_by_key(|device| {
            std::cmp::Reverse((device.jobs_peak().own_bytes(), device.peak.used_bytes))
        });
        keep_one_of_each_sort(&mut devices, groups);
        devices.truncate(DEVICES_SHOWN);
    }
    let left_out = all - devices.len();
    let several_hosts = report.devices.iter().any(|device| device.host != report.devices[0].host);
    for device in devices {
        out.strong(&heading(device, several_hosts, report.approximate));
        let processes = report.processes.iter().filter(|p| (&p.host, p.node) == (&device.host, device.node));
        let by_pid = processes.filter_map(|process| Some((process.pid?, process))).collect();
        let rows = rows(out, device, &by_pid);
        out.table(2, &[], &rows);
        if let Some(sentence) = cards_peak(device) {
            out.paragraph("  ", &sentence);
        }
        out.blank();
    }
    if left_out > 0 {
        out.line(&format!(
            "{} devices with lower peaks are left out; --json has them.",
            Count(left_out as u64)
        ));
    }
}

/// A GPU whose ranks are like those of a fuller one would only repeat it.
fn keep_one_of_each_sort(devices: &mut Vec<&DeviceReport>, groups: &[RankGroup]) {
    let members =
        groups.iter().enumerate().flat_map(|(group, of)| of.members.iter().map(move |p| (p, group)));
    let group_of: HashMap<_, _> =
        members.map(|(process, group)| ((process.node, process.pid), group)).collect();
    let mut seen = HashSet::new();
    devices.retain(|device| {
        let owners = device.jobs_peak().rows.chunk_by(|a, b| a.pid == b.pid).map(|rows| rows[0].pid);
        let sort: Vec<_> = owners.flatten().map(|pid| group_of.get(&(device.node, Some(pid)))).collect();
        sort.iter().all(Option::is_none) || seen.insert((device.device == Device::Cpu, sort))
    });
}

fn heading(device: &DeviceReport, with_host: bool, approximate: bool) -> String {
    let mut heading = device.device.to_string().replace("the CPU", "CPU tensors");
    if let Some(name) = &device.name {
        heading += &format!(" ({name})");
    }
    match (device.node, &device.host) {
        (Some(node), Some(host)) => heading += &format!(" on node {node} ({host})"),
        (None, Some(host)) if with_host => heading += &format!(" on {host}"),
        _ => (),
    }
    if let Some(source) = &device.source {
        heading += &format!(" in {source}");
    }
    // A pasted table shows some moment, which need not be the peak.
    let when = match device.peak.seconds {
        None => "",
        Some(_) if cards_peak(device).is_some() => " at the job's peak",
        Some(_) => " at the peak",
    };
    heading += &format!(
        "{when}: {}{}",
        if approximate { "about " } else { "" },
        Bytes(device.jobs_peak().used_bytes)
    );
    if let Some(total) = device.total_bytes {
        heading += &format!(" of {}", Bytes(total));
    }
    heading
}

fn cards_peak(device: &DeviceReport) -> Option<String> {
    let (card, own) = (&device.peak, device.own_peak.as_ref()?);
    (card.used_bytes >= own.used_bytes + WORTH_SHOWING).then(|| {
        let (seconds, used, ours) =
            (card.seconds.unwrap_or_default(), Bytes(card.used_bytes), Bytes(card.own_bytes()));
        format!("The card itself was fullest at {seconds:.1} s, with {used}, of which the job held {ours}.")
    })
}

fn rows(out: &Writer, device: &DeviceReport, processes: &HashMap<u32, &ProcessReport>) -> Vec<Vec<String>> {
    let moment = device.jobs_peak();
    // In a pasted table every process is another's, and each is worth its row.
    let is_neighbour = |row: &Row| row.category == Category::OtherProcesses && moment.seconds.is_some();
    let (neighbours, ours): (Vec<Row>, Vec<Row>) = moment.rows.iter().cloned().partition(is_neighbour);
    let mut owners: Vec<&[Row]> = ours.chunk_by(|a, b| a.pid == b.pid).collect();
    let total = |rows: &[Row]| rows.iter().map(|row| row.bytes).sum::<u64>();
    owners.sort_by_key(|rows| std::cmp::Reverse(total(rows)));
    let rest = owners.split_off(owners.len().min(PROCESSES_SHOWN));
    let mut table = Vec::new();
    let mut add = |bytes: u64, depth: usize, text: String| {
        table.push(vec![Bytes(bytes).to_string(), format!("{:1$}{text}", "", 2 * depth)]);
    };
    for rows in owners {
        let process = rows[0].pid.and_then(|pid| Some((pid, processes.get(&pid)?)));
        if let Some((pid, process)) = process {
            add(total(rows), 0, format!("{} (pid {pid})", process.role));
        }
        let tensors_peak = process.and_then(|(_, process)| tensors_peak(process, device, rows));
        let depth = usize::from(process.is_some());
        for row in rows {
            add(row.bytes, depth, label(row));
            if tensors_peak.is_none() {
                main_lines(&row.lines, row.bytes)
                    .for_each(|line| add(line.bytes, depth + 1, line_label(out, line)));
            }
        }
        if let Some(usage) = tensors_peak {
            add(usage.peak_allocated_bytes, depth, "live tensors at their own peak, at another time".into());
            for line in main_lines(&usage.peak_lines, usage.peak_allocated_bytes) {
                add(line.bytes, depth + 1, line_label(out, line));
            }
        }
        for absent in
            moment.off_card.iter().filter(|absent| absent.pid == rows[0].pid && absent.bytes >= WORTH_SHOWING)
        {
            let why = match absent.reason {
                Absence::Asleep => "asleep: PyTorch counts it, but its pages are unmapped",
                Absence::Excess => "allocated, but the driver no longer lists it",
            };
            add(absent.bytes, depth, format!("more is not on the card ({why})"));
        }
    }
    if !rest.is_empty() {
        add(rest.iter().map(|rows| total(rows)).sum(), 0, format!("{} more processes", rest.len()));
    }
    match (neighbours.iter().max_by_key(|row| row.bytes), neighbours.len()) {
        (None, _) => (),
        (Some(only), 1) => add(only.bytes, 0, label(only)),
        (Some(largest), _) => add(
            total(&neighbours),
            0,
            format!("other processes; the largest is {}, with {}", label(largest), Bytes(largest.bytes)),
        ),
    }
    table
}

/// The largest of the lines that make up `total`.
fn main_lines(lines: &[LineUse], total: u64) -> impl Iterator<Item = &LineUse> {
    // What was there before an attach is shown nowhere else, so it does not count against the limit.
    let mut left = [LINES_SHOWN, 2 * LINES_SHOWN];
    let has_room = move |line: &&LineUse| {
        let left = &mut left[usize::from(line.earlier_holder.is_some())];
        std::mem::replace(left, left.saturating_sub(1)) > 0
    };
    lines.iter().filter(has_room).filter(move |line| line.bytes * 100 >= total)
}

/// The process's use of the device, if its tensors peak well above what `rows` show. The device can be fullest
/// when most of that is cache, or another process's. The lines that matter are then those of the tensors' peak.
fn tensors_peak<'a>(
    process: &'a ProcessReport,
    device: &DeviceReport,
    rows: &[Row],
) -> Option<&'a DeviceUse> {
    let usage = process.devices.iter().find(|usage| usage.device == device.device)?;
    let tensors = rows.iter().filter(|row| matches!(row.category, Category::Tensors | Category::Ipc));
    let (shown, peak): (u64, u64) = (tensors.map(|row| row.bytes).sum(), usage.peak_allocated_bytes);
    // PyTorch counts tensors that sleep, so its peak may be one that the card never held.
    (peak >= shown + (shown / 4).max(WORTH_SHOWING) && peak <= device.peak.used_bytes).then_some(usage)
}

fn label(row: &Row) -> String {
    match (row.category, &row.name, row.pid) {
        (Category::Library, Some(name), _) => name.clone(),
        (Category::OtherProcesses, Some(name), Some(pid)) => format!("{name} (pid {pid}, not recorded)"),
        (Category::OtherProcesses, None, Some(pid)) => format!("pid {pid} (not recorded)"),
        (category, Some(name), _) => format!("{category}: {name}"),
        (category, ..) => category.to_string(),
    }
}

fn line_label(out: &Writer, line: &LineUse) -> String {
    let place = match (&line.location, &line.earlier_holder) {
        (Some(location), _) => out.place(location),
        (None, Some(holder)) => format!("from before: {holder}"),
        (None, None) => "no Python line".into(),
    };
    format!("{:22}{place}", line.role.to_string())
}
