//! The table of GPUs and their processes. Colour only repeats what the text says.

use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use vramscope_report::{Bytes, Category, Device, MIB, printable};

use super::history::{History, share};
use super::mib;
use super::tree::{self, Branch, Order};
use crate::{GpuUse, Instance, Mark, Snapshot};

pub(crate) const HIDDEN_LABEL: &str = "no listed owner";
const NARROW: &[(&str, Category)] = &[("TENSORS", Category::Tensors), ("CACHE", Category::IdleCache)];
const WIDE: &[(&str, Category)] = &[
    ("TENSORS", Category::Tensors),
    ("CACHE", Category::IdleCache),
    ("CONTEXT", Category::Context),
    ("LIBS", Category::Library),
    ("IPC", Category::Ipc),
    ("UNKNOWN", Category::Unexplained),
];

/// What a line is about. It identifies the line from one snapshot to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    Gpu(Device),
    Instance(Device, u32),
    Process(Device, u32),
    Hidden(Device),
    Finding(usize),
}

pub(crate) struct Entry {
    pub subject: Subject,
    pub line: Line<'static>,
}

pub(crate) struct Layout<'a> {
    snapshot: &'a Snapshot,
    width: usize,
    order: Order,
    history: Option<&'a History>,
    categories: &'static [(&'static str, Category)],
}

impl<'a> Layout<'a> {
    pub fn new(snapshot: &'a Snapshot, width: usize, order: Order, history: Option<&'a History>) -> Self {
        let categories = match width {
            _ if snapshot.uses().all(|(_, process)| !process.recorded) => &[],
            118.. => WIDE,
            76.. => NARROW,
            _ => &[],
        };
        Layout { snapshot, width, order, history, categories }
    }

    pub fn header(&self) -> Line<'static> {
        let headings = self.categories.iter().map(|(heading, _)| heading.to_string());
        Line::from(self.columns("PID", "USER", "MiB", "1 MIN", headings) + "PROCESS").bold()
    }

    pub fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for gpu in &self.snapshot.devices {
            entries.push(Entry { subject: Subject::Gpu(gpu.device), line: self.gpu_line(gpu) });
            entries.extend(self.processes(gpu, None));
            for instance in &gpu.instances {
                let subject = Subject::Instance(gpu.device, instance.number);
                entries.push(Entry { subject, line: self.instance_line(instance) });
                entries.extend(self.processes(gpu, Some(instance.number)));
            }
            if let Some(bytes) = gpu.hidden_bytes() {
                let blanks = self.categories.iter().map(|_| String::new());
                let figures = self.columns("?", "?", &mib(Some(bytes)), "", blanks);
                let line = Line::from(vec![figures.into(), format!("[{HIDDEN_LABEL}]").cyan()]);
                entries.push(Entry { subject: Subject::Hidden(gpu.device), line });
            }
        }
        entries
    }

    fn processes(&self, gpu: &GpuUse, instance: Option<u32>) -> Vec<Entry> {
        let mut part = gpu.clone();
        part.processes.retain(|process| process.instance == instance);
        let entry = |branch: Branch| Entry {
            subject: Subject::Process(gpu.device, branch.process.pid),
            line: self.process_line(gpu.device, &branch),
        };
        tree::branches(&part, self.order, self.history).into_iter().map(entry).collect()
    }

    fn columns(
        &self,
        pid: &str,
        user: &str,
        bytes: &str,
        change: &str,
        rest: impl Iterator<Item = String>,
    ) -> String {
        let mut text = format!("{pid:>7} {user:<8.8} {bytes:>6}");
        if self.history.is_some() {
            text += &format!(" {change:>6}");
        }
        for ((heading, _), cell) in self.categories.iter().zip(rest) {
            text += &format!(" {cell:>0$}", heading.len().max(6));
        }
        text + " "
    }

    fn gpu_line(&self, gpu: &GpuUse) -> Line<'static> {
        let name = printable(gpu.name.trim_start_matches("NVIDIA ").trim_start_matches("GeForce "));
        self.gauge(&gpu.device.to_string(), &name, (gpu.used_bytes, gpu.total_bytes), Some(gpu.device))
    }

    fn instance_line(&self, instance: &Instance) -> Line<'static> {
        let name = format!("MIG {}", instance.number);
        self.gauge("", &name, (instance.used_bytes, instance.total_bytes), None)
    }

    /// `past` is the card whose history follows the bar.
    fn gauge(
        &self,
        label: &str,
        name: &str,
        (used_bytes, total_bytes): (Option<u64>, Option<u64>),
        past: Option<Device>,
    ) -> Line<'static> {
        let name_width = (self.width / 5).clamp(8, 24);
        let title = format!("{label:<6} {name:<name_width$.name_width$} ");
        let figures = format!(" {:>6} / {} MiB ", mib(used_bytes), mib(total_bytes));
        let room = self.width.saturating_sub(title.chars().count() + figures.len() + 2);
        let bar_width = (room / 2).min(40);
        let used = share(used_bytes, total_bytes);
        let filled = (used * bar_width as f64).ceil() as usize;
        let colour = match used {
            0.9.. => Color::Red,
            0.7.. => Color::Yellow,
            _ => Color::Green,
        };
        let rest = if used_bytes.is_some() { "·" } else { "?" };
        let past =
            self.history.zip(past).map(|(history, device)| history.sparkline(device, room - bar_width));
        Line::from(vec![
            title.bold(),
            "[".into(),
            "█".repeat(filled).fg(colour),
            rest.repeat(bar_width - filled).into(),
            "]".into(),
            figures.bold(),
            past.unwrap_or_default().fg(colour),
        ])
    }

    fn process_line(&self, device: Device, Branch { process, is_on_gpu, stem }: &Branch) -> Line<'static> {
        let change = self.history.map_or(0, |history| history.change(device, process.pid) / MIB as i64);
        let is_known = !process.rows.is_empty();
        let parts = self.categories.iter().map(|&(_, category)| match is_known {
            true => (process.bytes_in(category).saturating_add(MIB / 2) / MIB).to_string(),
            false => String::new(),
        });
        let figures = self.columns(
            &process.pid.to_string(),
            &printable(process.user.as_deref().unwrap_or("?")),
            &if *is_on_gpu { mib(process.bytes) } else { "-".into() },
            &if change == 0 { String::new() } else { format!("{change:+}") },
            parts,
        );
        // Marks come before the name, which is what a narrow screen can best spare.
        let mut spans = vec![Span::from(figures + stem)];
        spans.extend(process.role.iter().map(|role| Span::from(format!("{} ", printable(role)))));
        spans.extend(process.marks.iter().map(|&mark| format!("[{}] ", mark.label()).fg(colour_of(mark))));
        let asleep = process.asleep_bytes.filter(|&bytes| bytes > 0);
        spans.extend(asleep.map(|bytes| format!("[{} asleep] ", Bytes(bytes)).cyan()));
        spans.extend(process.name.iter().map(|name| Span::from(printable(name).into_owned())));
        if *is_on_gpu { Line::from(spans) } else { Line::from(spans).dim() }
    }
}

fn colour_of(mark: Mark) -> Color {
    match mark {
        Mark::StrayContext | Mark::LikelyStrayContext | Mark::Orphan => Color::Yellow,
        Mark::PeerMapping | Mark::NotVisible => Color::Cyan,
    }
}
