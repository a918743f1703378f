//! What nvidia-smi prints in each of its modes, and the monitors that are built like it.

mod columns;
mod csv;
mod gpustat;
mod query;
mod series;
mod table;

pub use series::{Point, Samples, Series, Subject};

use crate::text::lines::Excerpt;

/// More rows than any machine has. It also keeps sums of sizes far from overflow.
const MOST_ROWS: usize = 4096;

/// One machine at one moment. A paste may hold either list alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Smi {
    pub gpus: Vec<SmiGpu>,
    /// Absent if the list of processes is not there at all.
    pub processes: Option<Vec<SmiProcess>>,
    /// When it was taken, on a clock that starts anywhere.
    pub seconds: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SmiGpu {
    pub index: u32,
    pub name: Option<String>,
    /// Its UUID and bus id, where a CSV gives them.
    pub cards: Vec<String>,
    pub used: Option<u64>,
    pub total: Option<u64>,
    /// In percent.
    pub utilisation: Option<u32>,
}

/// One process on one GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SmiProcess {
    pub gpu: Option<u32>,
    /// The CSV of processes has no index, but may have a UUID or a bus id.
    pub card: Option<String>,
    /// gpustat leaves it out.
    pub pid: Option<u32>,
    /// False for one that only draws, as a display server does.
    pub computes: bool,
    /// Absent where nvidia-smi could not find the process.
    pub name: Option<String>,
    pub bytes: Option<u64>,
}

impl Smi {
    pub fn processes(&self) -> &[SmiProcess] {
        self.processes.as_deref().unwrap_or_default()
    }

    /// Puts a list of GPUs and a list of processes together.
    pub fn joined(gpus: Vec<SmiGpu>, mut processes: Option<Vec<SmiProcess>>) -> Smi {
        for process in processes.iter_mut().flatten() {
            let named =
                gpus.iter().find(|gpu| process.card.as_ref().is_some_and(|card| gpu.cards.contains(card)));
            let only = gpus
                .first()
                .filter(|only| gpus.len() == 1 && (only.cards.is_empty() || process.card.is_none()));
            process.gpu = process.gpu.or(named.or(only).map(|gpu| gpu.index));
        }
        Smi { gpus, processes, seconds: None }
    }

    fn has_rows(&self) -> bool {
        !self.gpus.is_empty() || !self.processes().is_empty()
    }

    pub fn used_bytes(&self) -> u64 {
        let by_gpu: u64 = self.gpus.iter().filter_map(|gpu| gpu.used).sum();
        by_gpu.max(self.processes().iter().filter_map(|process| process.bytes).sum())
    }
}

/// Reads every form. Those with no box are read line by line, and may go on from one excerpt to the next.
#[derive(Default)]
pub(super) struct Reader {
    csv: csv::Csv,
    query: query::Query,
    columns: columns::Columns,
}

impl Reader {
    pub fn is_open(&self) -> bool {
        self.csv.is_open() || self.query.is_open() || self.columns.is_open()
    }

    /// Returns the tables that are complete.
    pub fn read(&mut self, excerpt: &Excerpt, samples: &mut Samples) -> Vec<Smi> {
        let mut tables = table::tables(excerpt);
        tables.extend(gpustat::tables(excerpt));
        for line in &excerpt.lines[excerpt.own.clone()] {
            self.csv.read(line, samples);
            tables.extend(self.query.read(line).into_iter().chain(self.columns.read(line)));
        }
        tables.iter().for_each(|table| samples.add_table(table));
        tables
    }

    pub fn finish(mut self, samples: &mut Samples) -> Vec<Smi> {
        let last: Vec<Smi> = self.query.finish().into_iter().chain(self.columns.finish()).collect();
        last.iter().for_each(|table| samples.add_table(table));
        last.into_iter().chain(self.csv.finish()).collect()
    }
}

fn process_name(printed: &str) -> Option<String> {
    let is_missing =
        matches!(printed, "" | "-" | "N/A" | "Unknown Error" | "No Such Process") || printed.starts_with('[');
    (!is_missing).then(|| printed.chars().take(200).collect())
}
