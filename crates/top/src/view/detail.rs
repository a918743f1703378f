//! The page behind a line of the listing. It is raw text: the screen makes it printable.

use std::collections::BTreeMap;

use vramscope_report::render::Style;
use vramscope_report::{Bytes, Category, Device, Finding, LineUse, Row};

use super::listing::Subject;
use super::{HIDDEN_MEANING, size};
use crate::{GpuUse, ProcessUse, Snapshot};

const LINES_SHOWN: usize = 8;
const LONGEST_COMMAND: usize = 400;

pub(crate) fn page(snapshot: &Snapshot, subject: Subject) -> Vec<String> {
    let gpu = |device| snapshot.devices.iter().find(|gpu| gpu.device == device);
    let page = match subject {
        Subject::Gpu(device) | Subject::Instance(device, _) | Subject::Hidden(device) => {
            gpu(device).map(|gpu| gpu_page(snapshot, gpu))
        }
        Subject::Process(device, pid) => process_page(snapshot, device, pid),
        Subject::Finding(index) => snapshot.findings.get(index).map(finding_lines),
    };
    page.unwrap_or_else(|| vec!["It holds no GPU memory now.".into()])
}

fn gpu_page(snapshot: &Snapshot, gpu: &GpuUse) -> Vec<String> {
    let mut page = vec![
        format!("{}: {} {}", gpu.device, gpu.name, gpu.uuid.as_deref().unwrap_or_default()),
        format!("{} is used and {} is free.", size(gpu.used_bytes), size(gpu.free_bytes)),
    ];
    page.extend(gpu.instances.iter().map(|instance| {
        let (used, free) = (size(instance.used_bytes), size(instance.free_bytes));
        format!("MIG {} has memory of its own: {used} is used and {free} is free.", instance.number)
    }));
    page.push(String::new());
    let mut totals: BTreeMap<Category, u64> = BTreeMap::new();
    for process in &gpu.processes {
        if process.rows.is_empty() {
            *totals.entry(Category::OtherProcesses).or_default() += process.bytes.unwrap_or(0);
        }
        for row in &process.rows {
            *totals.entry(row.category).or_default() += row.bytes;
        }
    }
    for (category, bytes) in totals.into_iter().filter(|&(_, bytes)| bytes > 0) {
        page.push(match category {
            Category::OtherProcesses => figure(bytes, "processes that are not recorded"),
            category => figure(bytes, category),
        });
    }
    page.extend(gpu.hidden_bytes().map(|bytes| figure(bytes, HIDDEN_MEANING)));
    add_findings(&mut page, snapshot, |finding| finding.device == Some(gpu.device));
    page
}

fn process_page(snapshot: &Snapshot, first: Device, pid: u32) -> Option<Vec<String>> {
    let mut uses: Vec<_> = snapshot.uses_of(pid).collect();
    uses.sort_by_key(|(gpu, _)| gpu.device != first);
    let &(_, process) = uses.first()?;
    let mut page = vec![process.title()];
    if let Some(identity) = &process.identity {
        let command: String = identity.command.join(" ").chars().take(LONGEST_COMMAND).collect();
        page.push(format!("{}$ {command}", process.user.as_deref().unwrap_or_default()));
    }
    for (gpu, process) in uses {
        page.extend([String::new(), format!("{} on {}", size(process.bytes), gpu.device)]);
        add_breakdown(&mut page, process);
    }
    if !process.recorded {
        page.extend([String::new(), "Press a to attach to it, and see what this memory is.".into()]);
    }
    add_findings(&mut page, snapshot, |finding| finding.pids.contains(&pid));
    Some(page)
}

fn add_breakdown(page: &mut Vec<String>, process: &ProcessUse) {
    page.extend(process.marks.iter().map(|mark| format!("  [{}] {}", mark.label(), mark.meaning())));
    for row in &process.rows {
        page.push(figure(row.bytes, row_label(row)));
        let lines = row.lines.iter().take(LINES_SHOWN);
        page.extend(lines.map(|line| figure(line.bytes, format!("  {}", line_label(line)))));
    }
    if let Some(bytes) = process.asleep_bytes.filter(|&bytes| bytes > 0) {
        page.push(format!(
            "  {} more is asleep: it is off the card now, and comes back at waking.",
            Bytes(bytes)
        ));
    }
    if let Some(bytes) = process.imported_bytes.filter(|&bytes| bytes > 0) {
        page.push(format!("  It also maps {} by IPC, charged to the sender while that lives.", Bytes(bytes)));
    }
}

fn add_findings(page: &mut Vec<String>, snapshot: &Snapshot, applies: impl Fn(&Finding) -> bool) {
    for finding in snapshot.findings.iter().filter(|finding| applies(finding)) {
        page.push(String::new());
        page.extend(finding_lines(finding));
    }
}

fn finding_lines(finding: &Finding) -> Vec<String> {
    let style = Style { colour: false, folder: std::env::current_dir().ok() };
    vramscope_report::render::finding_text(finding, &style).lines().map(str::to_owned).collect()
}

pub(crate) fn figure(bytes: u64, what: impl std::fmt::Display) -> String {
    format!("{:>11}  {what}", Bytes(bytes))
}

fn row_label(row: &Row) -> String {
    row.name.as_ref().map_or(row.category.to_string(), |name| format!("{}: {name}", row.category))
}

/// "train.py:31 (gradients) loss.backward()"
pub(crate) fn line_label(line: &LineUse) -> String {
    let Some(location) = &line.location else { return format!("no Python line ({})", line.role) };
    let file = location.file.rsplit('/').next().unwrap_or_default();
    let source = location.source.as_deref().unwrap_or_default().trim();
    format!("{file}:{} ({}) {source}", location.line, line.role).trim_end().to_owned()
}
