//! `nvidia-smi pmon` and `dmon`: rows of words under a heading that starts with `#`. Memory is the column `fb`.

use crate::text::lines::Line;
use crate::text::smi::{MOST_ROWS, Smi, SmiGpu, SmiProcess, process_name};
use crate::text::{size, time};

#[derive(Default)]
pub(in crate::text) struct Columns {
    /// Their names, while rows follow.
    heading: Vec<String>,
    table: Smi,
    /// The GPU and the PID of each row in `table`. A row that comes again begins the next sample.
    rows: Vec<(u32, Option<u32>)>,
}

impl Columns {
    pub fn is_open(&self) -> bool {
        !self.heading.is_empty()
    }

    /// Returns the sample before, if this line begins another.
    pub fn read(&mut self, line: &Line) -> Option<Smi> {
        if let Some(heading) = line.text.trim_start().strip_prefix('#') {
            let names: Vec<String> = heading.split_whitespace().map(str::to_ascii_lowercase).collect();
            if ["gpu", "fb"].iter().all(|wanted| names.iter().any(|name| name == wanted)) {
                self.heading = names;
            }
            return None;
        }
        let words: Vec<&str> =
            if self.is_open() { line.text.split_whitespace().collect() } else { return None };
        let get = |name: &str| words.get(self.heading.iter().position(|own| own == name)?).copied();
        let Some((gpu, memory)) = get("gpu").and_then(|gpu| gpu.parse().ok()).zip(get("fb")) else {
            self.heading.clear();
            return None;
        };
        let (pid, bytes) = (get("pid").map(|pid| pid.parse().ok()), size::amount(&format!("{memory}MiB")));
        let (computes, name) = (get("type") != Some("G"), get("command").and_then(process_name));
        let seconds =
            get("time").and_then(|time| time::find(&format!("{} {time}", get("date").unwrap_or("20000101"))));

        let row = (gpu, pid.flatten());
        let is_next = self.rows.contains(&row)
            || self.rows.last().is_some_and(|last| last.0 > gpu)
            || self.rows.len() == MOST_ROWS;
        let finished = is_next.then(|| self.finish()).flatten();
        self.rows.push(row);
        self.table.seconds = seconds.or(line.writer.seconds);
        match pid {
            // A GPU with no process has a row of dashes.
            Some(pid) => self.table.processes.get_or_insert_default().extend(pid.map(|_| SmiProcess {
                gpu: Some(gpu),
                card: None,
                pid,
                computes,
                name,
                bytes,
            })),
            None => self.table.gpus.push(SmiGpu { index: gpu, used: bytes, ..SmiGpu::default() }),
        }
        finished
    }

    pub fn finish(&mut self) -> Option<Smi> {
        self.rows.clear();
        Some(std::mem::take(&mut self.table)).filter(Smi::has_rows)
    }
}
