//! The agent's exports. They are absent when the process is not being recorded.

use std::ffi::CStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use vramscope_wire::errand::{CENSUS, EXIT, INTRODUCE, OOM};
use vramscope_wire::{Detail, Ring};

/// What the latest failure said that the allocator may reserve.
static ALLOWED: AtomicU64 = AtomicU64::new(0);

fn export(name: &CStr) -> Option<*mut libc::c_void> {
    // SAFETY: the name is terminated.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|address| !address.is_null())
}

pub fn submit(detail: &Detail) {
    if let Some(submit) = export(c"vramscope_submit") {
        let bytes = Ring::encode(detail);
        // SAFETY: the agent of this version defines it so, and the bytes outlive the call.
        unsafe {
            std::mem::transmute::<*mut libc::c_void, extern "C" fn(*const u8, usize)>(submit)(
                bytes.as_ptr(),
                bytes.len(),
            )
        }
    }
}

pub(crate) fn take_last_census() {
    run_errands_now(INTRODUCE | CENSUS | EXIT);
}

pub(crate) fn take_census_at_failure(allowed: u64) {
    static FAILURES: AtomicU64 = AtomicU64::new(0);
    // Some jobs run out on purpose, again and again.
    let count = FAILURES.fetch_add(1, Relaxed) + 1;
    if count <= 4 || count.is_power_of_two() {
        ALLOWED.store(allowed, Relaxed);
        run_errands_now(CENSUS | OOM);
    }
}

/// The allowance of the failure that the census now under way is for.
pub(crate) fn take_allowed() -> Option<u64> {
    Some(ALLOWED.swap(0, Relaxed)).filter(|&bytes| bytes > 0)
}

/// Has the agent call back at once, with the job's other threads held off as for any errand.
fn run_errands_now(errands: u32) {
    if let Some(run) = export(c"vramscope_errands_now") {
        // SAFETY: the agent of this version defines it so.
        unsafe { std::mem::transmute::<*mut libc::c_void, extern "C-unwind" fn(u32)>(run)(errands) }
    }
}

/// Must be called without the GIL, which the agent's helper may be waiting for.
pub(crate) fn python_is_exiting() {
    if let Some(stop) = export(c"vramscope_python_exiting") {
        // SAFETY: the agent of this version defines it so.
        unsafe { std::mem::transmute::<*mut libc::c_void, extern "C" fn()>(stop)() }
    }
}
