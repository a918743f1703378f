//! The frequent hooks' work for an event that brings nothing new.
//!
//! Between two hooks PyTorch runs enough code to empty the processor's instruction cache and branch predictor. So each
//! function here is inlined into its hook, and does only what every event needs. None of them can panic.
//! Each first checks that nothing more is due, and changes nothing if it gives `None`. The hook then takes its full path.

use std::sync::atomic::Ordering::Relaxed;

use vramscope_internals::calls;
use vramscope_wire::{Alloc, Space};

use crate::blocks;
use crate::session::{self, Session};
use crate::state::level::Level;
use crate::state::thread::Thread;

/// What PyTorch's CUDA allocator says with each allocation and free.
#[derive(Clone, Copy)]
pub struct GpuEvent {
    pub address: u64,
    pub live: u64,
    pub reserved: u64,
    pub device: u8,
}

#[inline(always)]
pub fn gpu_allocation(event: GpuEvent, size: u64, depth: u32) -> Option<()> {
    let session = session()?;
    let level = level_with_nothing_due(session, event)?;
    let (stack, in_backward) = session.identify_expected(Thread::without_a_call()?, size, depth)?;
    let (address, space) = (event.address, Space::Gpu(event.device));
    level.note(event.live);
    session.schedule.count_event();
    session.ring.alloc(Alloc { address, size, stack, space, in_backward });
    Some(())
}

#[inline(always)]
pub fn gpu_free(event: GpuEvent) -> Option<()> {
    let session = session()?;
    level_with_nothing_due(session, event)?.note(event.live);
    session.schedule.count_event();
    session.ring.free(event.address);
    Some(())
}

/// # Safety
/// `variable` is a `SavedVariable` that no other thread knows of.
#[inline(always)]
pub unsafe fn saved(variable: usize) -> Option<()> {
    let session = session()?;
    // SAFETY: the caller's promise.
    unsafe { blocks::saved(session, session.layout.get()?, variable) };
    Some(())
}

/// This thread is about to run a node of this backward pass.
///
/// # Safety
/// The node is alive.
#[inline(always)]
pub unsafe fn node(task: usize, node: usize) -> Option<()> {
    let thread = Thread::without_a_call()?;
    // SAFETY: nothing here sets them.
    let shortcuts = unsafe { thread.shortcuts.get() }.filter(|shortcuts| shortcuts.task == task)?;
    // SAFETY: the caller's promise.
    let number = unsafe { calls::sequence_number(node, shortcuts.has_shared_nodes) };
    thread.nodes.enter(number, thread.nested_passes.get() > 0);
    Some(())
}

#[inline(always)]
fn session() -> Option<&'static Session> {
    session::current().filter(|session| session.has_short_path)
}

/// The GPU's level, unless its cache has changed size, or the event may be the moment for a task.
#[inline(always)]
fn level_with_nothing_due(session: &Session, event: GpuEvent) -> Option<&Level> {
    let gpu = session.totals.gpu(event.device);
    let is_due = gpu.level.is_review_due(event.live) || session.schedule.is_check_due();
    (gpu.reserved.load(Relaxed) == event.reserved && !is_due).then_some(&gpu.level)
}
