//! PyTorch's own threads, as the kernel shows them.
//!
//! After a backward pass or a gloo collective, a worker may be the last to drop a Python object, and
//! needs the GIL for that. If Python begins to finalise meanwhile, it ends the thread inside a C++
//! destructor, and the process aborts.

use std::fs;

const NAMES: [&str; 2] = ["pt_autograd_", "pt_gloo_runloop"];

/// Whether a worker is running or could be. Nobody should hold the GIL: one that waits for it looks idle.
pub fn are_busy() -> bool {
    // One that hands the GIL to another during a look can hide both from it.
    is_one_runnable() || is_one_runnable()
}

fn is_one_runnable() -> bool {
    let mut threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    threads.any(|thread| {
        fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| is_runnable_worker(&stat))
    })
}

/// `stat` begins "pid (name) state".
fn is_runnable_worker(stat: &str) -> bool {
    stat.split_once('(').and_then(|(_, rest)| rest.rsplit_once(") ")).is_some_and(|(name, state)| {
        NAMES.iter().any(|worker| name.starts_with(worker)) && state.starts_with(['R', 'D'])
    })
}
