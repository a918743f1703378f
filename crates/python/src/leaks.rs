//! Tells the tensors that a block of code made from those that were there before it.
//!
//! Addresses alone cannot, since a new tensor is often given a dead one's. So each earlier storage gets a
//! weak reference, which lets its memory go and still says whether it is alive.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rustc_hash::FxHashSet;
use vramscope_internals::torch::{Storage, StorageImpl};

use crate::holders::Holders;
use crate::modules::global;
use crate::page::Page;
use crate::survey::survey;
use vramscope_census::heap::{self, Inventory};
use vramscope_census::inert::Torch;

const HOLDERS_NAMED: usize = 10;
/// Freeing one cycle can leave another, where C++ stood between them.
const MOST_COLLECTIONS: usize = 8;

#[pyclass]
pub struct Baseline {
    /// Each has a weak reference of ours.
    storages: FxHashSet<StorageImpl>,
}

#[pymethods]
impl Baseline {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Baseline> {
        let inventory = whole_inventory(py, |torch| {
            let mut inventory = heap::inventory(torch, false, |_| true);
            let mut seen = FxHashSet::default();
            let is_whole = torch.reads_graphs() && !inventory.is_out_of_time;
            inventory.storages.retain(|storage| is_whole && seen.insert(storage.of));
            // SAFETY: a tensor was just seen on each, and none dies while `torch` lasts.
            inventory.storages.iter().for_each(|storage| unsafe { storage.of.add_weak_reference() });
            inventory
        })?;
        Ok(Baseline { storages: inventory.storages.iter().map(|storage| storage.of).collect() })
    }

    /// What is new and still held, in words that follow `opening`.
    fn leaks(&self, py: Python<'_>, opening: &str) -> PyResult<Option<String>> {
        let mut news = self.news(py)?;
        for _ in 0..MOST_COLLECTIONS {
            if news.storages.is_empty() {
                break;
            }
            let collected: usize = py.import("gc")?.call_method0("collect")?.extract()?;
            news = self.news(py)?;
            if collected == 0 {
                break;
            }
        }
        if news.storages.is_empty() {
            return Ok(None);
        }
        let (holders, mut page) = (Holders::of(py, news, HOLDERS_NAMED), Page::default());
        page.sentence(&format!("{opening} {}", holders.summary()));
        holders.write(&mut page);
        Ok(Some(page.text()))
    }

    /// Gives back the weak references.
    fn close(&mut self, py: Python<'_>) -> PyResult<()> {
        let Some(class) = global(py, "torch._C", "StorageBase") else { return Ok(()) };
        self.storages
            .drain()
            .try_for_each(|storage| class.call_method1("_free_weak_ref", (storage.address,)).map(drop))
    }
}

impl Baseline {
    fn news(&self, py: Python<'_>) -> PyResult<Inventory> {
        whole_inventory(py, |torch| {
            let old = self.memory();
            // DLPack and NumPy make new storages over old memory.
            let is_new = |storage: &Storage| {
                let below = old[..old.partition_point(|&(start, _)| start <= storage.data)].last();
                !self.storages.contains(&storage.of) && below.is_none_or(|&(_, end)| storage.data >= end)
            };
            heap::inventory(torch, true, is_new)
        })
    }

    /// Where each survivor's memory starts, in order, and the furthest that it or an earlier one reaches.
    fn memory(&self) -> Vec<(u64, u64)> {
        // SAFETY: each has our weak reference.
        let survivors = self.storages.iter().filter_map(|storage| unsafe { storage.read() });
        let mut ranges: Vec<_> =
            survivors.map(|storage| (storage.data, storage.data + storage.bytes)).collect();
        ranges.sort();
        for index in 1..ranges.len() {
            ranges[index].1 = ranges[index].1.max(ranges[index - 1].1);
        }
        ranges
    }
}

/// With part of the heap unseen, either verdict could be false.
fn whole_inventory(py: Python<'_>, work: impl for<'s> Fn(&'s Torch<'s>) -> Inventory) -> PyResult<Inventory> {
    let refusal = match survey(py, work)? {
        (_, false) => {
            "no_leaks() cannot look while a backward pass is running: put it around the call to backward()"
        }
        (Inventory { is_out_of_time: true, .. }, _) => {
            "no_leaks() gave up: there are too many Python objects to search"
        }
        (inventory, _) => return Ok(inventory),
    };
    Err(PyRuntimeError::new_err(refusal))
}
