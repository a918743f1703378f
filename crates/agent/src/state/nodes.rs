//! Leads from an allocation in a backward pass to the forward operation whose gradient it is.
//!
//! Each thread numbers the autograd nodes that it makes, and an operator makes its node just before its
//! result. So the first allocation after the count moves stands for the node.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use vramscope_internals::calls::sequence_number;
use vramscope_wire::{StackId, prefetch};

use super::memo;
use crate::symbols;

/// A longer forward pass overwrites its own beginning, whose gradients then have no module.
const REMEMBERED: usize = 1 << 15;
/// A view's node allocates nothing, so the next node that does stands in. They come a few at a time.
const MOST_VIEWS_IN_A_ROW: u64 = 16;
/// One thread writes a table and another reads it, so each fetches two cache lines ahead.
const NODES_AHEAD: u64 = 16;

/// What one thread has done with nodes.
pub struct ThreadNodes {
    /// Its count of nodes at its latest allocation.
    made: Cell<u64>,
    /// The number of the node that it is running, and whether its pass is nested. It is stale outside a pass.
    running: Cell<Option<(u64, bool)>>,
}

impl ThreadNodes {
    pub const fn new() -> ThreadNodes {
        ThreadNodes { made: Cell::new(0), running: Cell::new(None) }
    }
}

pub struct Nodes {
    count: Option<extern "C" fn() -> u64>,
    held_by_shared_ptr: bool,
    /// A node's number above its operation. Those that a backward pass makes are counted by another thread,
    /// and so have the second table.
    tables: &'static [[AtomicU64; REMEMBERED]; 2],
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
            tables: memo::zeroed(),
        }
    }

    #[inline(always)]
    pub fn note_allocation(&self, thread: &ThreadNodes, operation: StackId, in_backward: bool) {
        let count = self.count.map_or(0, |count| count());
        if thread.made.replace(count) != count && count > 0 {
            self.slot(in_backward, count - 1).store((count - 1) << 32 | u64::from(operation), Relaxed);
            prefetch(self.slot(in_backward, count + NODES_AHEAD));
        }
    }

    /// This thread begins to run a node. It `is_nested` if it runs inside another, as under reentrant checkpointing.
    ///
    /// # Safety
    /// `node` is a live node.
    #[inline]
    pub unsafe fn enter(&self, thread: &ThreadNodes, node: usize, is_nested: bool) {
        // SAFETY: the caller's promise.
        let number = unsafe { sequence_number(node, self.held_by_shared_ptr) };
        // A parameter's node has no number of its own, and runs straight after the one that feeds it.
        if number != u64::MAX {
            thread.running.set(Some((number, is_nested)));
        }
    }

    /// The forward operation of the node that this thread is running, or else 0.
    #[inline(always)]
    pub fn forward_operation(&self, thread: &ThreadNodes) -> StackId {
        let Some((node, is_nested)) = thread.running.get() else { return 0 };
        // Nodes run in the reverse of the order in which they were made.
        prefetch(self.slot(is_nested, node.wrapping_sub(NODES_AHEAD)));
        self.operation_of(node, is_nested).unwrap_or_else(|| self.search_from(node, is_nested))
    }

    #[inline(never)]
    fn search_from(&self, node: u64, is_nested: bool) -> StackId {
        let in_table = |in_backward: bool| {
            let mut numbers = node..node.saturating_add(MOST_VIEWS_IN_A_ROW);
            numbers.find_map(|number| self.operation_of(number, in_backward))
        };
        in_table(is_nested).or_else(|| in_table(!is_nested)).unwrap_or(0)
    }

    #[inline(always)]
    fn operation_of(&self, node: u64, in_backward: bool) -> Option<StackId> {
        let entry = self.slot(in_backward, node).load(Relaxed);
        (entry != 0 && entry >> 32 == node & u64::from(u32::MAX)).then_some(entry as StackId)
    }

    #[inline(always)]
    fn slot(&self, in_backward: bool, node: u64) -> &AtomicU64 {
        &self.tables[usize::from(in_backward)][node as usize % REMEMBERED]
    }
}
