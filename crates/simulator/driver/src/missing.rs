//! Names the call that has no stand-in.
//!
//! Such a call reaches one of NVIDIA's real libraries. The runtime, and each copy of it inside another
//! library, starts by asking the driver for its private tables.

use std::ffi::{CStr, c_void};
use std::{mem, ptr};

use vramscope_sim_machine::abi::{NOT_SUPPORTED, Status};
use vramscope_sim_machine::notes;

/// Compilers and the profiler ask too, and go on without an answer.
const HARMLESS: [&str; 3] = ["libnvrtc", "libnvJitLink", "libcupti"];

#[unsafe(no_mangle)]
pub extern "C" fn cuGetExportTable() -> Status {
    let mut addresses = [ptr::null_mut(); 64];
    // SAFETY: the length is the array's.
    let depth = unsafe { libc::backtrace(addresses.as_mut_ptr(), addresses.len() as i32) };
    let frames = addresses[..depth as usize].iter().filter_map(|&address| describe(address));
    // A library starts up inside `pthread_once`.
    let is_plumbing =
        |library: &str| ["libcuda.", "libc.", "libpthread."].iter().any(|start| library.starts_with(start));
    let callers: Vec<_> = frames.filter(|(library, _)| !is_plumbing(library)).collect();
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

/// The library's file name, and the function's name if it is exported.
fn describe(address: *mut c_void) -> Option<(String, Option<String>)> {
    // SAFETY: `Dl_info` is pointers, which `dladdr` leaves null or points at terminated strings.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        libc::dladdr(address, &mut found);
        let text = |text: *const libc::c_char| Some(CStr::from_ptr(text.as_ref()?).to_string_lossy());
        let library = text(found.dli_fname)?.rsplit('/').next()?.to_owned();
        Some((library, text(found.dli_sname).map(Into::into)))
    }
}
