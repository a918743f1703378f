//! Looks things up without importing, and without running a property or a `__getattr__`.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyModule};

/// A global of a module that has been imported.
pub fn global<'py>(py: Python<'py>, module: &str, name: &str) -> Option<Bound<'py, PyAny>> {
    // SAFETY: it returns a borrowed reference to `sys.modules`.
    let modules = unsafe { Bound::from_borrowed_ptr_or_opt(py, pyo3::ffi::PyImport_GetModuleDict()) }?;
    let module = modules.cast_into::<PyDict>().ok()?.get_item(module).ok()??;
    module.cast_into::<PyModule>().ok()?.dict().get_item(name).ok()?
}

/// A function of `torch._C`, once the job itself has started CUDA in this process.
pub fn cuda_function<'py>(py: Python<'py>, name: &str) -> Option<Bound<'py, PyAny>> {
    let started = global(py, "torch.cuda", "_initialized")?.extract::<bool>().ok()?;
    let is_forked = global(py, "torch._C", "_cuda_isInBadFork")?.call0().ok()?.extract::<bool>().ok()?;
    global(py, "torch._C", name).filter(|_| started && !is_forked)
}
