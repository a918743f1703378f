//! Names the call that has no stand-in.
//!
//! Such a call reaches one of NVIDIA's real libraries. The runtime, and each copy of it inside another
//! library, starts by asking the driver for its private tables.

use vramscope_sim_machine::abi::{NOT_SUPPORTED, Status};
use vramscope_sim_machine::notes;

use crate::callers::callers;

/// Compilers and the profiler ask too, and go on without an answer.
const HARMLESS: [&str; 3] = ["libnvrtc", "libnvJitLink", "libcupti"];

#[unsafe(no_mangle)]
pub extern "C" fn cuGetExportTable() -> Status {
    // A library starts up inside `pthread_once`.
    let is_plumbing =
        |library: &str| ["libcuda.", "libc.", "libpthread."].iter().any(|start| library.starts_with(start));
    let callers: Vec<_> = callers().filter(|(library, _)| !is_plumbing(library)).collect();
    let in_nvidia = |(library, _): &&(String, Option<String>)| {
        *library == callers[0].0
            || ["libcu", "libnv", "libnccl"].iter().any(|start| library.starts_with(start))
    };
    if let Some((library, function)) = callers.iter().take_while(in_nvidia).last()
        && !HARMLESS.iter().any(|start| library.starts_with(start))
    {
        notes::write(
            notes::MISSING,
            &format!("{} in {library}", function.as_deref().unwrap_or("a function")),
        );
    }
    Err(NOT_SUPPORTED)
}
