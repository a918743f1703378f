//! `nvidia-smi -q`: indented sections of "name : value".

use crate::text::lines::Line;
use crate::text::smi::{MOST_ROWS, Smi, SmiGpu, SmiProcess, process_name};
use crate::text::{size, time};

/// A report goes on for at most this many lines without one that is read.
const LONGEST_GAP: u32 = 400;

#[derive(Default)]
pub(in crate::text) struct Query {
    table: Smi,
    /// The latest line with no value.
    section: String,
    lines_left: u32,
}

impl Query {
    pub fn is_open(&self) -> bool {
        self.lines_left > 0
    }

    /// Returns the report before, if this line begins another.
    pub fn read(&mut self, line: &Line) -> Option<Smi> {
        let text = line.text.trim();
        let bus = text
            .strip_prefix("GPU ")
            .filter(|bus| regex!(r"^[0-9A-Fa-f]{4,8}:[0-9A-Fa-f:]{5}\.[0-9]$").is_match(bus));
        let is_known = |bus: &str| self.table.gpus.iter().any(|gpu| gpu.cards.iter().any(|card| card == bus));
        let begins =
            text.contains("NVSMI LOG") || bus.is_some_and(is_known) || self.table.gpus.len() == MOST_ROWS;
        let finished = begins.then(|| self.finish()).flatten();
        // A paste may start at the section itself.
        if bus.is_some() || text == "FB Memory Usage" && self.table.gpus.is_empty() {
            let index = self.table.gpus.len() as u32;
            self.table.gpus.push(SmiGpu {
                index,
                cards: bus.into_iter().map(Into::into).collect(),
                ..SmiGpu::default()
            });
        }
        let is_open = begins || bus.is_some() || text == "FB Memory Usage" || self.is_open();
        let is_read = is_open && (begins || bus.is_some() || self.field(text).is_some());
        self.lines_left = if is_read { LONGEST_GAP } else { self.lines_left.saturating_sub(1) };
        finished
    }

    fn field(&mut self, text: &str) -> Option<()> {
        let Some((name, value)) = text.split_once(':').map(|(name, value)| (name.trim(), value.trim()))
        else {
            text.clone_into(&mut self.section);
            return (text == "FB Memory Usage").then_some(());
        };
        let Smi { gpus, processes, seconds } = &mut self.table;
        if name == "Timestamp" && gpus.is_empty() {
            *seconds = time::find(value);
        }
        let gpu = gpus.last_mut()?;
        let process =
            processes.as_mut().and_then(|all| all.last_mut()).filter(|_| self.section == "Processes");
        // A MIG instance has such a section too, but the card's own comes after it.
        match (self.section.as_str(), name, process) {
            (_, "Product Name", _) => gpu.name = Some(value.chars().take(80).collect()),
            ("FB Memory Usage", "Total", _) => gpu.total = size::amount(value),
            ("FB Memory Usage", "Used", _) => gpu.used = size::amount(value),
            ("Utilization", "Gpu" | "GPU", _) => {
                gpu.utilisation = value.trim_end_matches([' ', '%']).parse().ok()
            }
            (_, "Processes", _) => _ = processes.get_or_insert_default(),
            (_, "Process ID", _) => {
                "Processes".clone_into(&mut self.section);
                let pid = Some(value.parse().ok()?);
                let all = Some(processes.get_or_insert_default()).filter(|all| all.len() < MOST_ROWS)?;
                all.push(SmiProcess { gpu: Some(gpu.index), pid, computes: true, ..SmiProcess::default() });
            }
            (_, "Type", Some(process)) => process.computes = value != "G",
            (_, "Name", Some(process)) => process.name = process_name(value),
            (_, "Used GPU Memory", Some(process)) => process.bytes = size::amount(value),
            _ => return None,
        }
        Some(())
    }

    pub fn finish(&mut self) -> Option<Smi> {
        let table = std::mem::take(&mut self.table);
        (table.gpus.iter().any(|gpu| gpu.total.is_some()) || !table.processes().is_empty()).then_some(table)
    }
}
