//! Leads from an allocation in a backward pass to the forward operation whose gradient it is.
//!
//! Each thread numbers the autograd nodes that it makes, and an operator makes its node just before its
//! result. So the first allocation after the count moves stands for the node.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use vramscope_internals::calls::sequence_number;
use vramscope_wire::StackId;

use super::memo;
use crate::symbols;

/// A longer forward pass overwrites its own beginning, whose gradients then have no module.
const REMEMBERED: usize = 1 << 15;
/// A view's node allocates nothing, so the next node that does stands in. They come a few at a time.
const MOST_VIEWS_IN_A_ROW: u64 = 16;

thread_local! {
    /// This thread's count of nodes at its latest allocation.
    static MADE: Cell<u64> = const { Cell::new(0) };
    /// The forward operation of the node that this thread is running. It is stale outside a backward pass.
    pub static FORWARD: Cell<StackId> = const { Cell::new(0) };
}

pub struct Nodes {
    count: Option<extern "C" fn() -> u64>,
    held_by_shared_ptr: bool,
    /// A node's number above its operation. Those that a backward pass makes are counted by another thread,
    /// and so have the second table.
    tables: [Box<[AtomicU64]>; 2],
}

impl Nodes {
    pub fn new() -> Nodes {
        let find = |name| symbols::in_library(c"libtorch_cpu.so", name);
        let count = find(c"_ZN2at15sequence_number4peekEv");
        Nodes {
            // SAFETY: that is the signature of `at::sequence_number::peek`.
            count: count.map(|count| unsafe { std::mem::transmute::<usize, extern "C" fn() -> u64>(count) }),
            held_by_shared_ptr: find(c"_ZNK5torch8autograd13SavedVariable6unpackESt10shared_ptrINS0_4NodeEE")
                .is_some(),
            tables: [memo::zeroed(REMEMBERED), memo::zeroed(REMEMBERED)],
        }
    }

    #[inline]
    pub fn note_allocation(&self, operation: StackId, in_backward: bool) {
        let count = self.count.map_or(0, |count| count());
        if MADE.replace(count) != count && count > 0 {
            let slot = &self.tables[usize::from(in_backward)][(count - 1) as usize % REMEMBERED];
            slot.store((count - 1) << 32 | u64::from(operation), Relaxed);
        }
    }

    /// Sets [`FORWARD`]. A node `is_nested` if it runs inside another, as under reentrant checkpointing.
    ///
    /// # Safety
    /// `node` is a live node.
    #[inline]
    pub unsafe fn enter(&self, node: usize, is_nested: bool) {
        // SAFETY: the caller's promise.
        let number = unsafe { sequence_number(node, self.held_by_shared_ptr) };
        // A parameter's node has no number of its own, and runs straight after the one that feeds it.
        if number != u64::MAX {
            FORWARD.set(self.operation_of(number, is_nested).unwrap_or(0));
        }
    }

    fn operation_of(&self, node: u64, is_nested: bool) -> Option<StackId> {
        let in_table = |in_backward: bool| {
            (node..node.saturating_add(MOST_VIEWS_IN_A_ROW)).find_map(|number| {
                let entry = self.tables[usize::from(in_backward)][number as usize % REMEMBERED].load(Relaxed);
                (entry != 0 && entry >> 32 == number & u64::from(u32::MAX)).then_some(entry as StackId)
            })
        };
        in_table(is_nested).or_else(|| in_table(!is_nested))
    }
}
