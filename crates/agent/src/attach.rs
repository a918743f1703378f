//! What differs when `vramscope attach` loads the agent into a process that is already running.
//!
//! The loader has long since bound PyTorch's calls, so they are redirected, and put back afterwards. The CUDA
//! runtime keeps the driver's functions to itself, so calls of the driver are not seen.

use std::sync::atomic::Ordering::Relaxed;

use vramscope_wire::handshake::{self, Call};

use crate::state::late::TARGET;
use crate::state::stacks;
use crate::{driver, redirect, session, tasks, torch};

/// Every way of attaching ends by calling this, on any thread. If no `attach` is waiting, it changes nothing.
#[unsafe(no_mangle)]
extern "C-unwind" fn vramscope_attach() {
    tasks::with_gil(|| _ = std::panic::catch_unwind(join));
}

fn join() -> Option<()> {
    let lineage = std::iter::successors(Some(std::process::id()), |&pid| parent_of(pid));
    let (target, call) =
        lineage.take(64).find_map(|pid| Some((pid, Call::to(&handshake::attach_run(pid)).ok()?)))?;
    let watching = session::current().and_then(|session| session.late.as_ref());
    if watching.is_some_and(|late| late.supervisor == call.supervisor) {
        return None;
    }
    TARGET.store(target, Relaxed);
    let session = session::replace(call)?;
    // The helper thread is the one to leave, and an unknown Python gets none.
    if stacks::python().is_none() {
        session::leave(session);
        return None;
    }
    redirect::to_agent(&torch::wrapped().collect::<Vec<_>>());
    tasks::after_attaching(session);
    Some(())
}

fn parent_of(pid: u32) -> Option<u32> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // It begins "pid (name) state parent", and the name can be anything.
    let parent = String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
    (parent != 0).then_some(parent)
}

/// The census library calls this once it knows that asking the driver is safe: PyTorch has started CUDA here.
#[unsafe(no_mangle)]
extern "C" fn vramscope_find_contexts() {
    session::record(driver::find_contexts);
}
