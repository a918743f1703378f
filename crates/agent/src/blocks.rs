//! The events of allocations, frees and failures, whether PyTorch's hooks saw them or the driver's.

use std::sync::atomic::Ordering::Relaxed;

use vramscope_internals::torch::Layout;
use vramscope_wire::{Alloc, Detail, Oom, Space};

use crate::identify::Origin;
use crate::session::Session;
use crate::{cuda, libraries, tasks};

#[inline]
pub fn allocated(session: &Session, address: u64, size: u64, space: Space, origin: Origin) {
    session.ring.alloc(Alloc { address, size, stack: origin.0, space, in_backward: origin.1 });
}

/// For allocators that report no totals of their own.
#[inline]
pub fn allocated_sized(session: &'static Session, address: u64, size: u64, space: Space, origin: Origin) {
    allocated(session, address, size, space, origin);
    count(session, address, size);
}

/// Adds a block to the total that paces the census.
#[inline]
pub fn count(session: &'static Session, address: u64, size: u64) {
    let totals = &session.totals;
    match totals.sizes.insert(address, size) {
        Some(size) => {
            tasks::after_change(session, &totals.sized, totals.sized_bytes.fetch_add(size, Relaxed) + size)
        }
        None => tasks::tick(session),
    }
}

#[inline]
pub fn freed_sized(session: &'static Session, address: u64) {
    session.ring.free(address);
    uncount(session, address);
}

#[inline]
pub fn uncount(session: &'static Session, address: u64) {
    let totals = &session.totals;
    // A job on a GPU frees small CPU blocks all the time, and often has no large one to look for.
    if totals.sized_bytes.load(Relaxed) > 0
        && let Some(size) = totals.sizes.remove(address)
    {
        tasks::after_change(
            session,
            &totals.sized,
            totals.sized_bytes.fetch_sub(size, Relaxed).saturating_sub(size),
        );
    }
}

/// Marks the block that a `SavedVariable` has kept. Under checkpointing or offloading, that is not the one it was given.
///
/// # Safety
/// No other thread knows of the variable.
#[inline(always)]
pub unsafe fn saved(session: &Session, layout: &'static Layout, variable: usize) {
    // SAFETY: the caller's promise.
    if let Some(storage) = unsafe { layout.tensor_in(variable) }.and_then(|tensor| tensor.storage()) {
        session.ring.saved(storage.data);
    }
}

pub fn out_of_gpu_memory(
    session: &Session,
    device: u8,
    requested: u64,
    library: Option<String>,
    capped: bool,
) {
    let (stack, in_backward) = if library.is_none() { session.identify(requested) } else { session.origin() };
    let (free, total) =
        (!session.contexts.is_capturing()).then(|| cuda::free_and_total(device)).flatten().unzip();
    let (space, native) = (Space::Gpu(device), libraries::native_stack());
    session.ring.detail(&Detail::Oom(Oom {
        space,
        requested,
        stack,
        in_backward,
        library,
        capped,
        free,
        total,
        native,
    }));
}
