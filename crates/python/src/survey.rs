//! Chooses the moment for a walk: a backward pass frees its graph without the GIL, so none may be running.

use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use vramscope_census::heap::Inventory;
use vramscope_census::inert::{Feature, Pause, Torch, failed_features};
use vramscope_internals::python::SUPPORTED;

use crate::modules::global;

const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_micros(200);

/// Also says whether autograd graphs were read. They are not if a pass outlasts our patience, or called us.
pub fn survey(
    py: Python<'_>,
    work: impl for<'s> Fn(&'s Torch<'s>) -> Inventory,
) -> PyResult<(Inventory, bool)> {
    let task =
        global(py, "torch._C", "_current_graph_task_id").and_then(|id| id.call0().ok()?.extract().ok());
    let (is_inside_pass, deadline) = (task.is_some_and(|id: i64| id >= 0), Instant::now() + PATIENCE);
    loop {
        let attempt = |pause: &Pause| {
            let is_quiet = !is_inside_pass && !has_pass(pause);
            (is_quiet || is_inside_pass || Instant::now() >= deadline).then(|| {
                // SAFETY: a pass needs the GIL to start.
                let torch = unsafe { Torch::find(pause, is_quiet) };
                (torch.as_ref().map(&work).unwrap_or_default(), is_quiet)
            })
        };
        // SAFETY: `py` proves that the GIL is held, and PyO3 leaves no error set.
        if let Some(result) = unsafe { Pause::during(PATIENCE, attempt) }.ok_or_else(unknown_python)? {
            let blind = failed_features().find(|feature| matches!(feature, Feature::Tensors));
            return blind.map_or(Ok(result), |feature| Err(PyRuntimeError::new_err(feature.notice())));
        }
        py.detach(|| std::thread::sleep(PAUSE));
        py.check_signals()?;
    }
}

/// Every pass that Python starts goes through one of these functions, and needs the GIL to get there.
fn has_pass(pause: &Pause) -> bool {
    pause.calls().iter().any(|call| call.runs_backward())
}

fn unknown_python() -> PyErr {
    PyRuntimeError::new_err(format!("holders cannot be seen in this Python: they need {SUPPORTED}"))
}
