//! What PyTorch knows of the GPUs that this process already uses. Nothing here starts CUDA or opens a context.

use std::ffi::c_int;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::modules::{cuda_function, global};

/// The ids of PyTorch's own streams are below this. A foreign stream's is its address, which may dangle.
const POOLED_STREAMS: i64 = 4096;

/// The allocator's figures for one GPU.
#[derive(Clone, Copy)]
pub struct Allocator {
    pub ordinal: u32,
    pub allocated: u64,
    pub reserved: u64,
}

pub fn name(ordinal: u32) -> String {
    format!("cuda:{ordinal}")
}

fn ask<'py, T: for<'a> FromPyObject<'a, 'py>>(py: Python<'py>, function: &str) -> Option<T> {
    cuda_function(py, function)?.call0().ok()?.extract().ok()
}

fn has_context(py: Python<'_>, ordinal: u32) -> bool {
    let answer = || cuda_function(py, "_cuda_hasPrimaryContext")?.call1((ordinal,)).ok()?.extract().ok();
    answer() == Some(true)
}

/// The GPUs on which this process has a context.
pub fn ordinals(py: Python<'_>) -> Vec<u32> {
    (0..ask(py, "_cuda_getDeviceCount").unwrap_or(0)).filter(|&ordinal| has_context(py, ordinal)).collect()
}

/// A pluggable allocator has no figures.
pub fn allocator(py: Python<'_>, ordinal: u32) -> Option<Allocator> {
    let figures = cuda_function(py, "_cuda_memoryStats")?.call1((ordinal,)).ok()?;
    let current = |name| figures.get_item(name)?.get_item("all")?.get_item("current")?.extract::<u64>();
    Some(Allocator {
        ordinal,
        allocated: current("allocated_bytes").ok()?,
        reserved: current("reserved_bytes").ok()?,
    })
}

/// As hexadecimal digits alone. Older releases of PyTorch do not tell, so the driver is asked.
pub fn uuid(ordinal: u32) -> Option<String> {
    type GetUuid = extern "C" fn(&mut [u8; 16], c_int) -> c_int;
    // SAFETY: that is its signature in cuda.h.
    let get: GetUuid = unsafe { vramscope_internals::symbol(Some(c"libcuda.so.1"), c"cuDeviceGetUuid") }?;
    let mut bytes = [0; 16];
    (get(&mut bytes, ordinal as c_int) == 0).then(|| format!("{:032x}", u128::from_be_bytes(bytes)))
}

pub fn this_thread_captures(py: Python<'_>) -> bool {
    ask(py, "_cuda_getDevice").is_some_and(|ordinal| has_context(py, ordinal))
        && ask(py, "_cuda_isCurrentStreamCapturing") == Some(true)
}

/// Whether a stream that Python knows of is capturing a graph.
///
/// It changes the calling thread's device and stream, so call it on a thread that is not the job's.
pub fn any_stream_captures(py: Python<'_>) -> PyResult<bool> {
    let (Some(class), Some(select)) =
        (global(py, "torch._C", "_CudaStreamBase"), cuda_function(py, "_cuda_setStream"))
    else {
        return Ok(false);
    };
    for object in py.import("gc")?.call_method0("get_objects")?.try_iter()? {
        let stream = object?;
        if !stream.get_type().is_subclass(&class)? {
            continue;
        }
        let (id, ordinal): (i64, u32) =
            (stream.getattr("stream_id")?.extract()?, stream.getattr("device_index")?.extract()?);
        if !(1..POOLED_STREAMS).contains(&id) || !has_context(py, ordinal) {
            continue;
        }
        let which = PyDict::new(py);
        for field in ["stream_id", "device_index", "device_type"] {
            which.set_item(field, stream.getattr(field)?)?;
        }
        select.call((), Some(&which))?;
        if this_thread_captures(py) {
            return Ok(true);
        }
    }
    Ok(false)
}
