//! The output of `--query-gpu` and `--query-compute-apps`. Of repeated samples, each row's highest is kept.

use std::collections::BTreeMap;

use crate::text::lines::Line;
use crate::text::smi::{MOST_ROWS, Samples, Smi, SmiGpu, SmiProcess, Subject, process_name};
use crate::text::{size, time};

/// The columns that tell cards apart, and that both queries offer.
const CARD_COLUMNS: [&str; 4] = ["uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id"];

/// In seconds.
const NEXT_SAMPLE: f64 = 0.09;

#[derive(Default)]
pub(in crate::text) struct Csv {
    /// The separator and the column names, while rows follow.
    header: Option<(char, Vec<String>)>,
    rows_since_header: u32,
    /// The time of the previous row.
    seconds: Option<f64>,
    gpus: BTreeMap<u32, SmiGpu>,
    /// By PID, and by card or else by position.
    processes: Option<BTreeMap<(u32, String), SmiProcess>>,
}

struct Record<'a>(Vec<(&'a str, &'a str)>);

impl Record<'_> {
    fn get(&self, names: &[&str]) -> Option<&str> {
        self.0.iter().find(|(name, _)| names.contains(name)).map(|&(_, value)| value)
    }

    fn cards(&self) -> impl Iterator<Item = String> {
        CARD_COLUMNS.iter().filter_map(|&name| Some(self.get(&[name])?.chars().take(80).collect()))
    }

    /// With `nounits`, sizes are in MiB.
    fn size(&self, names: &[&str]) -> Option<u64> {
        let value = self.get(names)?;
        size::amount(value).or_else(|| size::amount(&format!("{value}MiB")))
    }
}

impl Csv {
    pub fn is_open(&self) -> bool {
        self.header.is_some()
    }

    pub fn read(&mut self, line: &Line, samples: &mut Samples) {
        // A time in the first column has been taken for a logger's prefix.
        let (logged, line) = (line.writer.seconds, line.text.as_str());
        if let Some(header) = header(line) {
            if header.1.iter().any(|name| name == "pid") {
                self.processes.get_or_insert_default();
            }
            (self.header, self.rows_since_header) = (Some(header), 0);
        } else if let Some((separator, names)) = self.header.take() {
            let values: Vec<&str> = cells(line, separator).collect();
            let record = Record(names.iter().map(String::as_str).zip(values.iter().copied()).collect());
            if values.iter().all(|value| value.is_empty())
                || (values.len() == names.len() && self.add(&record, logged, samples).is_some())
            {
                self.header = Some((separator, names));
            }
        } else {
            self.read_headless(line, logged, samples);
        }
    }

    /// Without a header, only the usual query gives itself away: an index, a name, and sizes that add up.
    fn read_headless(&mut self, line: &str, seconds: Option<f64>, samples: &mut Samples) {
        let usual = regex!(
            r"^\s*[0-9]+, (?:NVIDIA|Tesla|GeForce|Quadro)[^,]*(?:, (?:[0-9]+(?: MiB)?|\[N/A\])){3}\s*$"
        );
        if !usual.is_match(line) {
            return;
        }
        let names = ["index", "name", "memory.total", "memory.used", "memory.free"];
        let record = Record(names.into_iter().zip(cells(line, ',')).collect());
        let [total, used, free] = [2, 3, 4].map(|column| record.size(&[names[column]]).unwrap_or(0));
        // The driver keeps a little for itself.
        if (total - total / 16..=total).contains(&(used + free)) {
            self.add(&record, seconds, samples);
        }
    }

    fn add(&mut self, record: &Record, logged: Option<f64>, samples: &mut Samples) -> Option<()> {
        let seconds = record.get(&["timestamp"]).and_then(time::find).or(logged);
        // The rows of one sample are milliseconds apart, and come in the order of their indices.
        if std::mem::replace(&mut self.seconds, seconds)
            .zip(seconds)
            .is_some_and(|(before, now)| now - before >= NEXT_SAMPLE)
        {
            self.rows_since_header = 0;
        }
        let position = self.rows_since_header;
        self.rows_since_header = position.saturating_add(1);
        let (subject, bytes) = match record.get(&["pid"]) {
            Some(pid) => self.add_process(record, whole(pid)?, position),
            None => self.add_gpu(record, position)?,
        };
        samples.add(subject, seconds, bytes);
        Some(())
    }

    fn add_process(&mut self, record: &Record, pid: u32, position: u32) -> (Subject, Option<u64>) {
        // Rows with a time and no card cannot be told from later samples of the same row.
        let position = if record.get(&["timestamp"]).is_some() { 0 } else { position };
        let card = record.cards().next();
        let key = (pid, card.clone().unwrap_or(position.to_string()));
        let name = process_name(record.get(&["process_name", "name"]).unwrap_or("process"));
        let bytes = record.size(&["used_gpu_memory", "used_memory"]);
        let processes = self.processes.get_or_insert_default();
        // A process's rows for several cards would be taken for samples of one, so only its first is followed.
        let is_first = processes
            .range((pid, String::new())..)
            .next()
            .is_none_or(|(first, _)| *first == key || first.0 != pid);
        if processes.len() < MOST_ROWS {
            let first = SmiProcess { gpu: None, card, pid: Some(pid), computes: true, name, bytes };
            let process = processes.entry(key).or_insert(first);
            process.bytes = process.bytes.max(bytes);
        }
        (Subject { gpu: None, pid: Some(pid) }, bytes.filter(|_| is_first))
    }

    fn add_gpu(&mut self, record: &Record, position: u32) -> Option<(Subject, Option<u64>)> {
        let (total, free) = (record.size(&["memory.total"]), record.size(&["memory.free"]));
        let used = record.size(&["memory.used"]).or_else(|| total?.checked_sub(free?));
        let is_unavailable =
            record.0.iter().any(|(name, value)| name.starts_with("memory.") && value.starts_with('['));
        (used.or(total).or(free).is_some() || is_unavailable).then_some(())?;
        let cards: Vec<String> = record.cards().collect();
        let known = || self.gpus.values().find(|gpu| !cards.is_empty() && gpu.cards == cards);
        let index = match record.get(&["index"]) {
            Some(index) => whole(index)?,
            None => known().map_or(position, |gpu| gpu.index),
        };
        if self.gpus.len() < MOST_ROWS {
            let name = record.get(&["name", "gpu_name"]).map(|name| name.chars().take(80).collect());
            let gpu = self.gpus.entry(index).or_insert(SmiGpu { index, name, cards, ..SmiGpu::default() });
            let load = record
                .get(&["utilization.gpu"])
                .and_then(|load| load.trim_end_matches([' ', '%']).parse().ok());
            (gpu.used, gpu.total, gpu.utilisation) =
                (gpu.used.max(used), gpu.total.max(total), gpu.utilisation.max(load));
        }
        Some((Subject { gpu: Some(index), pid: None }, used))
    }

    pub fn finish(self) -> Option<Smi> {
        let processes = self.processes.map(|processes| processes.into_values().collect());
        Some(Smi::joined(self.gpus.into_values().collect(), processes)).filter(Smi::has_rows)
    }
}

/// A spreadsheet may have changed the separator, and added quotes.
fn header(line: &str) -> Option<(char, Vec<String>)> {
    let is_memory = |name: &String| {
        ["memory.used", "memory.free", "memory.total", "used_gpu_memory", "used_memory"]
            .contains(&name.as_str())
    };
    // A command line names the same columns.
    if !regex!("(?i-u)memory").is_match(line) || line.contains("--") {
        return None;
    }
    let separator = ['\t', ';'].into_iter().find(|&other| line.trim().contains(other)).unwrap_or(',');
    let bare = |cell: &str| cell.split('[').next().unwrap_or("").trim().to_ascii_lowercase();
    let names: Vec<String> = cells(line, separator).map(bare).collect();
    names.iter().any(is_memory).then_some((separator, names))
}

/// pandas writes 3 as 3.0 once a column has had a gap.
fn whole(cell: &str) -> Option<u32> {
    cell.strip_suffix(".0").unwrap_or(cell).parse().ok()
}

fn cells(line: &str, separator: char) -> impl Iterator<Item = &str> {
    line.split(separator).map(|cell| cell.trim().trim_matches(['"', ' ']))
}
