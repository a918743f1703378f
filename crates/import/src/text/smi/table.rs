//! The boxed tables of nvidia-smi and nvitop. Their widths and columns change with the driver, so rows are known by their shape.

use crate::text::lines::Excerpt;
use crate::text::smi::{MOST_ROWS, Smi, SmiGpu, SmiProcess, process_name};
use crate::text::{size, time};

/// Rows that lie further apart than this belong to different tables.
const LONGEST_GAP: usize = 200;

enum Row {
    Banner,
    /// nvitop's compact form has the memory in this row too.
    Gpu(SmiGpu),
    /// A GPU's second line.
    Memory {
        used: Option<u64>,
        total: Option<u64>,
        utilisation: Option<u32>,
    },
    ProcessHeading,
    Process(SmiProcess),
}

/// A table that is being read.
struct Open {
    start: usize,
    latest: usize,
    writer: u64,
    awaits_memory: bool,
    smi: Smi,
}

pub(in crate::text) fn tables(excerpt: &Excerpt) -> Vec<Smi> {
    let mut tables: Vec<Open> = Vec::new();
    for (index, text) in excerpt.table_rows() {
        let Some(row) = row(&text) else { continue };
        let writer = excerpt.lines[index].writer.id;
        let mut recent = tables.iter().enumerate().rev().take(LONGEST_GAP);
        let open =
            recent.find(|(_, table)| table.writer == writer).filter(|(_, table)| table.takes(index, &row));
        let at = open.map_or(tables.len(), |(at, _)| at);
        if at == tables.len() {
            // The time stands above the box.
            let above = excerpt.lines[..=index].iter().rev().take(3).filter(|line| line.writer.id == writer);
            let seconds = above.filter_map(|line| time::find(&line.text).or(line.writer.seconds)).next();
            tables.push(Open {
                start: index,
                latest: index,
                writer,
                awaits_memory: false,
                smi: Smi { seconds, ..Smi::default() },
            });
        }
        tables[at].add(index, row);
    }
    tables
        .into_iter()
        .filter(|table| excerpt.own.contains(&table.start))
        .map(|table| table.smi)
        .filter(Smi::has_rows)
        .collect()
}

impl Open {
    fn takes(&self, index: usize, row: &Row) -> bool {
        let Smi { gpus, processes, .. } = &self.smi;
        let fits = match row {
            Row::Banner => false,
            Row::Gpu(gpu) => processes.is_none() && gpus.last().is_none_or(|last| last.index < gpu.index),
            Row::ProcessHeading => processes.is_none(),
            Row::Process(new) => {
                self.smi.processes().iter().all(|old| (old.gpu, old.pid) != (new.gpu, new.pid))
            }
            Row::Memory { .. } => true,
        };
        fits && index - self.latest <= LONGEST_GAP && gpus.len() + self.smi.processes().len() < MOST_ROWS
    }

    fn add(&mut self, index: usize, row: Row) {
        self.latest = index;
        // The rows of MIG instances look like a GPU's second line, but follow no first one.
        let awaited = std::mem::replace(&mut self.awaits_memory, matches!(row, Row::Gpu(_)));
        match row {
            Row::Banner => {}
            Row::Gpu(gpu) => self.smi.gpus.push(gpu),
            Row::Memory { used, total, utilisation } => {
                if let Some(gpu) = self.smi.gpus.last_mut().filter(|_| awaited) {
                    (gpu.used, gpu.total, gpu.utilisation) = (used, total, utilisation);
                }
            }
            Row::ProcessHeading => self.smi.processes = Some(Vec::new()),
            Row::Process(process) => self.smi.processes.get_or_insert_default().push(process),
        }
    }
}

fn row(text: &str) -> Option<Row> {
    let cells: Vec<&str> = text.split('|').map(str::trim).collect();
    match cells[..] {
        [first, ..] if first.starts_with("NVIDIA-SMI") || first.starts_with("NVITOP") => Some(Row::Banner),
        [first, ..] if regex!(r"^(?:Compute p|P)rocesses:").is_match(first) => Some(Row::ProcessHeading),
        [first, bus, ..] if regex!(r"^[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.").is_match(bus) => {
            gpu(first)
        }
        [first, memory, load, ..] if regex!(r"[0-9]C\s|ERR!|\sP[0-9]").is_match(first) => {
            let (used, total) = memory.split_once('/').unwrap_or_default();
            let utilisation = load.split_once('%').and_then(|(percent, _)| percent.parse().ok());
            let (used, total) = (size::amount(used), size::amount(total));
            // The index, and then the fan.
            let index = regex!(r"^([0-9]+) +(?:[0-9]+%|N/A|MAX) ")
                .captures(first)
                .and_then(|found| found[1].parse().ok());
            Some(index.map_or(Row::Memory { used, total, utilisation }, |index| {
                Row::Gpu(SmiGpu { index, used, total, utilisation, ..SmiGpu::default() })
            }))
        }
        [first, ..] => nvitop_process(first).or_else(|| process(first)),
        [] => None,
    }
}

fn gpu(cell: &str) -> Option<Row> {
    let found = regex!(r"^([0-9]+)\s+(.{1,80}?)\s*(?:On|Off|N/A|WDDM|TCC|MCDM)?$").captures(cell)?;
    let name = found[2].split_whitespace().collect::<Vec<_>>().join(" ");
    Some(Row::Gpu(SmiGpu { index: found[1].parse().ok()?, name: Some(name), ..SmiGpu::default() }))
}

fn process(cell: &str) -> Option<Row> {
    // GPU, perhaps two MIG instance ids, PID, perhaps a type, the name, and the memory.
    let typed = regex!(concat!(
        r"^([0-9]+)\s+(?:(?:N/A|[0-9]+)\s+(?:N/A|[0-9]+)\s+)?([0-9]+)\s+([CGM](?:\+[CGM])*)\s+",
        r"(.*?)\s*([0-9]+\s?Mi?B|N/A|Not Supported)$"
    ));
    let untyped = regex!(r"^([0-9]+)\s+([0-9]+)()\s+([^0-9 ].*?)\s+([0-9]+Mi?B)$");
    let found = typed.captures(cell).or_else(|| untyped.captures(cell))?;
    Some(Row::Process(SmiProcess {
        gpu: Some(found[1].parse().ok()?),
        card: None,
        pid: Some(found[2].parse().ok()?),
        computes: &found[3] != "G",
        name: process_name(&found[4]),
        bytes: size::amount(&found[5]),
    }))
}

/// GPU, PID, type, user, memory, the loads and the running time, and the command.
fn nvitop_process(cell: &str) -> Option<Row> {
    let shape = regex!(concat!(
        r"^([0-9]+)\s+([0-9]+)\s+([CGX])\s+\S+\s+([0-9.]+[KMG]?i?B|N/A)",
        r"(?:\s+(?:[0-9.:]+|N/A|days)){3,}\s+(No Such Process|\S+)"
    ));
    let (_, [gpu, pid, kind, bytes, command]) = shape.captures(cell)?.extract();
    Some(Row::Process(SmiProcess {
        gpu: Some(gpu.parse().ok()?),
        card: None,
        pid: Some(pid.parse().ok()?),
        computes: kind != "G",
        name: process_name(command),
        bytes: size::amount(bytes),
    }))
}
