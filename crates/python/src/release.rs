//! Gives back this process's unused GPU memory, and says why the rest stays.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use serde_json::json;
use vramscope_report::Bytes;

use crate::cuda::{self, Allocator};
use crate::holders::Holders;
use crate::page::Page;

const HOLDERS_NAMED: usize = 5;
const CAPTURING: &str = "a CUDA graph is being captured";

#[pyfunction]
pub fn release(py: Python<'_>) -> PyResult<String> {
    let mut page = Page::default();
    let ordinals = cuda::ordinals(py);
    if !ordinals.is_empty() && (cuda::this_thread_captures(py) || aside(py, cuda::any_stream_captures)?) {
        page.sentence(&format!("Nothing was released: {CAPTURING}."));
        return Ok(page.with(json!({"returned_bytes": 0, "refusal": CAPTURING, "holders": []})));
    }
    let before: Vec<_> = ordinals.iter().map(|&ordinal| cuda::allocator(py, ordinal)).collect();
    // Finalisers belong on the caller's thread: they may need a lock that it holds.
    py.import("gc")?.call_method0("collect")?;
    if ordinals.is_empty() {
        page.sentence(
            "Garbage was collected. PyTorch uses no GPU in this process, so there is nothing to return.",
        );
        return Ok(page.with(json!({"returned_bytes": 0, "refusal": null, "holders": []})));
    }
    // SAFETY: `aside` gives that thread the GIL.
    aside(py, |_| unsafe { vramscope_census::release() }.map_err(PyRuntimeError::new_err))?;
    let changes = ordinals.iter().zip(before).map(|(&ordinal, before)| {
        let change = before.zip(cuda::allocator(py, ordinal));
        page.sentence(&format!("{}: {}", cuda::name(ordinal), describe(change)));
        change.map(returned)
    });
    let returned_bytes: Option<u64> = changes.collect::<Vec<_>>().into_iter().sum();
    // The memory is back whether or not this Python's heap can be read.
    let holders = match Holders::find(py, HOLDERS_NAMED, |storage| storage.on_gpu) {
        Err(error) if error.is_instance_of::<PyRuntimeError>(py) => Holders::default(),
        found => found?,
    };
    holders.write(&mut page);
    Ok(page.with(json!({"returned_bytes": returned_bytes, "refusal": null, "holders": holders.largest})))
}

fn returned((before, after): (Allocator, Allocator)) -> u64 {
    before.reserved.saturating_sub(after.reserved)
}

fn describe(change: Option<(Allocator, Allocator)>) -> String {
    let Some(change @ (_, after)) = change else {
        return "released, but its allocator gives no figures.".into();
    };
    let remainders = [
        (after.allocated, "live"),
        (after.reserved.saturating_sub(after.allocated), "of cache that live tensors or graphs pin"),
    ];
    let remainders: String = remainders
        .iter()
        .filter(|(bytes, _)| *bytes > 0)
        .map(|&(bytes, why)| format!("{} {why}, ", Bytes(bytes)))
        .collect();
    format!(
        "returned {}. What remains: {remainders}the context, which only exit frees.",
        Bytes(returned(change))
    )
}

/// Runs on a new thread, whose current device and stream are nobody's concern.
fn aside<T: Send>(py: Python<'_>, work: fn(Python<'_>) -> PyResult<T>) -> PyResult<T> {
    let outcome = py.detach(|| {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, || Python::try_attach(work));
            thread.map(|thread| thread.join().ok().flatten())
        })
    })?;
    outcome.unwrap_or_else(|| Err(PyRuntimeError::new_err("release() could not finish; is Python exiting?")))
}
