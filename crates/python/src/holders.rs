//! The largest holders by name, with the lines that allocated their tensors where a supervisor knows them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::json;
use vramscope_internals::torch::Storage;
use vramscope_report::{Bytes, Count, Location};
use vramscope_top::control::Supervisor;
use vramscope_wire::SUPERVISOR_VARIABLE;
use vramscope_wire::census::{Path, Root, Seen};

use crate::cuda;
use crate::page::Page;
use crate::survey::survey;
use vramscope_census::heap::{self, Inventory};
use vramscope_census::inert::{Feature, failed_features};

const LINES_SHOWN: usize = 3;
const PARTS_SHOWN: usize = 3;
const TRACEBACK: &str = "the last traceback";

#[derive(Serialize)]
pub struct Holder {
    path: String,
    device: String,
    bytes: u64,
    storages: usize,
    lines: Vec<Line>,
    /// Largest first.
    parts: Vec<Part>,
    #[serde(skip)]
    blocks: Vec<Seen>,
}

#[derive(Serialize)]
struct Part {
    path: String,
    bytes: u64,
}

#[derive(Serialize)]
struct Line {
    file: String,
    line: u32,
    source: Option<String>,
    bytes: u64,
}

#[derive(Default)]
pub struct Holders {
    pub largest: Vec<Holder>,
    /// Of all, listed or not, by device.
    pub totals: BTreeMap<String, u64>,
    pub notices: Vec<String>,
}

#[pyfunction]
pub fn holders(py: Python<'_>, limit: usize) -> PyResult<String> {
    let holders = Holders::find(py, limit, |_| true)?;
    let mut page = Page::default();
    page.sentence(&match holders.totals.is_empty() {
        true => "This process holds no tensors.".into(),
        false => format!("This process holds {}.", holders.summary()),
    });
    holders.write(&mut page);
    Ok(page.with(
        json!({"_largest": holders.largest, "total_bytes": holders.totals, "notices": holders.notices}),
    ))
}

impl Holders {
    pub fn find(py: Python<'_>, limit: usize, wanted: impl Fn(&Storage) -> bool) -> PyResult<Holders> {
        let (inventory, read_graphs) = survey(py, |torch| heap::inventory(torch, true, &wanted))?;
        let mut holders = Holders::of(py, inventory, limit);
        if !read_graphs {
            holders
                .notices
                .push("A backward pass is running, so gradients and saved tensors may be missing.".into());
        }
        Ok(holders)
    }

    pub fn of(py: Python<'_>, inventory: Inventory, limit: usize) -> Holders {
        let mut holders = Holders::default();
        let by_address: FxHashMap<u64, &Storage> =
            inventory.storages.iter().rev().map(|storage| (storage.data, storage)).collect();
        for storage in by_address.values() {
            *holders.totals.entry(device(storage)).or_default() += storage.bytes;
        }
        // By name and device, and then by path.
        let mut groups = BTreeMap::<(String, String), BTreeMap<String, Vec<Seen>>>::new();
        for holding in &inventory.holdings {
            let path = spell(&holding.path, &inventory);
            let root = Path { root: holding.path.root.clone(), steps: Vec::new() };
            let name = if root.root.variable().is_some() { root.to_string() } else { path.clone() };
            for seen in &holding.blocks {
                let group = groups.entry((name.clone(), device(by_address[&seen.address]))).or_default();
                group.entry(path.clone()).or_default().push(seen.clone());
            }
        }
        holders.largest = groups.into_iter().map(|((_, device), paths)| Holder::new(device, paths)).collect();
        holders.largest.sort_by_key(|holder| Reverse(holder.bytes));
        holders.largest.truncate(limit);
        holders.add_lines(py);
        holders.notices.extend(failed_features().map(Feature::notice));
        if inventory.is_out_of_time {
            holders.notices.push("The search ran out of time, so some holders are missing.".into());
        }
        if inventory.aliases.is_some() {
            holders.add_notebook_advice();
        }
        holders
    }

    fn add_lines(&mut self, py: Python<'_>) {
        let addresses: Vec<u64> =
            self.largest.iter().flat_map(|holder| &holder.blocks).map(|seen| seen.address).collect();
        let Some(run) = std::env::var(SUPERVISOR_VARIABLE).ok().filter(|_| !addresses.is_empty()) else {
            return;
        };
        let mut origins = match py.detach(|| Supervisor::of_run(&run).origins(std::process::id(), addresses))
        {
            Ok(origins) => origins.into_iter(),
            Err(error) => {
                return self.notices.push(format!("No lines: `vramscope run` did not answer ({error})."));
            }
        };
        for holder in &mut self.largest {
            let mut lines = BTreeMap::<(String, u32), Line>::new();
            for (seen, origin) in holder.blocks.iter().zip(origins.by_ref()) {
                let Some(Location { file, line, source, .. }) = origin else { continue };
                let first = || Line {
                    source: source.or_else(|| cached_source(py, &file, line)),
                    file: file.clone(),
                    line,
                    bytes: 0,
                };
                lines.entry((file.clone(), line)).or_insert_with(first).bytes += seen.size;
            }
            holder.lines = lines.into_values().collect();
            holder.lines.sort_by_key(|line| Reverse(line.bytes));
        }
    }

    fn add_notebook_advice(&mut self) {
        let mentions = |text| self.largest.iter().any(|holder| holder.path.contains(text));
        let advice = [
            (mentions("Out["), "The notebook keeps each cell's result: `%reset -f out` drops them."),
            (
                mentions(TRACEBACK),
                "The last traceback keeps its frames until the next error: run `1/0` in a cell.",
            ),
        ];
        self.notices.extend(advice.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()));
    }

    /// "4 MiB on cpu and 96 MiB on cuda:0"
    pub fn summary(&self) -> String {
        let parts = self.totals.iter().map(|(device, &bytes)| format!("{} on {device}", Bytes(bytes)));
        parts.collect::<Vec<_>>().join(" and ")
    }

    pub fn write(&self, page: &mut Page) {
        let row = |holder: &Holder| {
            let lines = holder.lines.iter().take(LINES_SHOWN).map(Line::sentence);
            let cells = [Bytes(holder.bytes).to_string(), holder.device.clone(), contents(&holder.blocks)];
            (cells, holder.paths().into_iter().chain(lines).collect())
        };
        page.table(
            ["Size", "Device", "Tensors", "Held by"],
            &self.largest.iter().map(row).collect::<Vec<_>>(),
        );
        let listed: u64 = self.largest.iter().map(|holder| holder.bytes).sum();
        let rest = self.totals.values().sum::<u64>().saturating_sub(listed);
        if rest > 0 {
            page.sentence(&format!("{} more is not listed.", Bytes(rest)));
        }
        self.notices.iter().for_each(|notice| page.sentence(notice));
    }
}

impl Holder {
    fn new(device: String, paths: BTreeMap<String, Vec<Seen>>) -> Holder {
        let part = |(path, blocks): (&String, &Vec<Seen>)| Part {
            path: path.clone(),
            bytes: blocks.iter().map(|seen| seen.size).sum(),
        };
        let mut parts: Vec<Part> = paths.iter().map(part).collect();
        parts.sort_by_key(|part| Reverse(part.bytes));
        let blocks: Vec<Seen> = paths.into_values().flatten().collect();
        let (path, bytes) = (parts[0].path.clone(), parts.iter().map(|part| part.bytes).sum());
        Holder { path, device, bytes, storages: blocks.len(), lines: Vec::new(), parts, blocks }
    }

    /// Its path, or the largest of several with their sizes.
    fn paths(&self) -> Vec<String> {
        if self.parts.len() == 1 {
            return vec![self.path.clone()];
        }
        let shown =
            self.parts.iter().take(PARTS_SHOWN).map(|part| format!("{} in {}", Bytes(part.bytes), part.path));
        let rest = self.parts.len().checked_sub(PARTS_SHOWN).filter(|&rest| rest > 0);
        shown.chain(rest.map(|rest| format!("and {rest} more under the same name"))).collect()
    }
}

impl Line {
    fn sentence(&self) -> String {
        let file = self.file.rsplit('/').next().unwrap_or_default();
        let source = self.source.as_ref().map(|source| format!(": {}", source.trim()));
        format!("allocated at {file}:{}{}", self.line, source.unwrap_or_default())
    }
}

/// A notebook's cells are in no file, only in `linecache`, whose entries hold their lines third.
fn cached_source(py: Python<'_>, file: &str, line: u32) -> Option<String> {
    let cache = crate::modules::global(py, "linecache", "cache")?.cast_into::<PyDict>().ok()?;
    let lines = cache.get_item(file).ok()??.get_item(2).ok()?;
    let text: String = lines.get_item(line.checked_sub(1)?).ok()?.extract().ok()?;
    Some(text.trim_end().to_owned()).filter(|text| !text.is_empty())
}

fn device(storage: &Storage) -> String {
    if storage.on_gpu { cuda::name(storage.ordinal.into()) } else { "cpu".into() }
}

fn spell(path: &Path, inventory: &Inventory) -> String {
    let mut text = path.to_string();
    if matches!(&path.root, Root::Global { name, module, .. } if name == "last_value" && module == "sys") {
        text = format!("{TRACEBACK}: {text}");
    }
    match inventory.aliases.as_ref().and_then(|aliases| aliases.get(&path.root)) {
        Some(aliases) if !aliases.is_empty() => format!("{text}, also held by {}", aliases.join(" and ")),
        _ => text,
    }
}

/// "60 like float32[1024, 1024]". The census reads one shape for each run of storages of one size.
fn contents(blocks: &[Seen]) -> String {
    let (first, count) = (&blocks[0], Count(blocks.len() as u64));
    let is_view = first.viewed.is_some_and(|viewed| viewed < first.size);
    match (&first.shape, blocks.len()) {
        (Some(shape), 1) if is_view => format!("a view, {shape}"),
        (Some(shape), 1) => shape.clone(),
        (Some(shape), _) if !is_view && blocks.iter().all(|seen| seen.size == first.size) => {
            format!("{count} like {shape}")
        }
        (_, 1) => "1 tensor".into(),
        _ => format!("{count} tensors"),
    }
}
