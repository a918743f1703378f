//! The agent's exports. They are absent when the process is not being recorded.

use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use vramscope_wire::task::{CENSUS, EXIT, INTRODUCE, OOM};
use vramscope_wire::{Detail, Ring};

/// What the latest failure said that the allocator may reserve.
static ALLOWED: AtomicU64 = AtomicU64::new(0);
/// The agent's handle. Only one that was preloaded can be found without it.
static AGENT: AtomicPtr<c_void> = AtomicPtr::new(libc::RTLD_DEFAULT);

#[unsafe(no_mangle)]
extern "C" fn vramscope_meet_agent(handle: *mut c_void) {
    AGENT.store(handle, Relaxed);
}

/// # Safety
/// `F` is the signature that the agent of this version gives it.
unsafe fn export<F>(name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise. The agent is never unloaded.
    unsafe { vramscope_internals::symbol_in(AGENT.load(Relaxed), name) }
}

pub fn submit(detail: &Detail) {
    // SAFETY: it takes bytes and their length.
    if let Some(submit) = unsafe { export::<extern "C" fn(*const u8, usize)>(c"vramscope_submit") } {
        let bytes = Ring::encode(detail);
        submit(bytes.as_ptr(), bytes.len());
    }
}

pub(crate) fn take_last_census() {
    run_tasks_now(INTRODUCE | CENSUS | EXIT);
}

pub(crate) fn take_census_at_failure(allowed: u64) {
    static FAILURES: AtomicU64 = AtomicU64::new(0);
    // Some jobs run out on purpose, again and again.
    let count = FAILURES.fetch_add(1, Relaxed) + 1;
    if count <= 4 || count.is_power_of_two() {
        ALLOWED.store(allowed, Relaxed);
        run_tasks_now(CENSUS | OOM);
    }
}

/// The allowance of the failure that the census now under way is for.
pub(crate) fn take_allowed() -> Option<u64> {
    Some(ALLOWED.swap(0, Relaxed)).filter(|&bytes| bytes > 0)
}

/// Has the agent call back at once, with the job's other threads held off as for any task.
fn run_tasks_now(tasks: u32) {
    // SAFETY: it takes the tasks.
    if let Some(run) = unsafe { export::<extern "C-unwind" fn(u32)>(c"vramscope_run_tasks_now") } {
        run(tasks);
    }
}

/// Must be called without the GIL, which the agent's helper may be waiting for.
pub(crate) fn python_is_exiting() {
    // SAFETY: it takes nothing.
    unsafe { export::<extern "C" fn()>(c"vramscope_python_exiting") }.inspect(|stop| stop());
}

/// PyTorch must have started CUDA in this process.
pub(crate) fn find_contexts() {
    // SAFETY: it takes nothing.
    unsafe { export::<extern "C" fn()>(c"vramscope_find_contexts") }.inspect(|find| find());
}
