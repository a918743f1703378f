//! Leads from an allocation in a backward pass to the forward operation whose gradient it is.
//!
//! Each thread numbers the autograd nodes that it makes, and an operator makes its node just before its
//! result. So the first allocation after the count moves stands for the node.

use std::cell::Cell;
use std::hint::select_unpredictable;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use vramscope_wire::{StackId, cold_path, prefetch};

use super::memo::{Zeroable, zeroed};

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
    /// The number of the node that it is running, above a bit for whether its pass is nested. It is stale outside
    /// a pass.
    running: Cell<u64>,
    /// Takes the writes that are for no node, which is quicker than a branch that cannot be predicted.
    discarded: AtomicU64,
}

/// A parameter's node has this in place of a number.
const NO_NUMBER: u64 = u64::MAX;

impl ThreadNodes {
    pub const fn new() -> ThreadNodes {
        ThreadNodes { made: Cell::new(0), running: Cell::new(NO_NUMBER), discarded: AtomicU64::new(0) }
    }

    /// The thread begins to run a node. It `is_nested` if it runs inside another, as under reentrant checkpointing.
    #[inline(always)]
    pub fn enter(&self, number: u64, is_nested: bool) {
        // A parameter's node runs straight after the one that feeds it.
        let running = number << 1 | u64::from(is_nested);
        self.running.set(select_unpredictable(number == NO_NUMBER, self.running.get(), running));
    }
}

/// A node's number above its operation. Those that a backward pass makes are counted by another thread, and so have
/// the second table.
pub struct Nodes([[AtomicU64; REMEMBERED]; 2]);

// SAFETY: it has only atomic integers.
unsafe impl Zeroable for Nodes {}

impl Nodes {
    pub fn new() -> &'static Nodes {
        zeroed()
    }

    /// The thread has allocated for this operation, and has made `count` nodes so far.
    #[inline(always)]
    pub fn note_allocation(&self, thread: &ThreadNodes, count: u64, operation: StackId, in_backward: bool) {
        let (node, is_first) = (count.wrapping_sub(1), thread.made.replace(count) != count);
        let slot = select_unpredictable(is_first, self.slot(in_backward, node), &thread.discarded);
        slot.store(node << 32 | u64::from(operation), Relaxed);
        prefetch(self.slot(in_backward, node.wrapping_add(NODES_AHEAD)));
    }

    /// The forward operation of the node that this thread is running, or else 0.
    #[inline(always)]
    pub fn forward_operation(&self, thread: &ThreadNodes) -> StackId {
        let (node, is_nested) = (thread.running.get() >> 1, thread.running.get() & 1 == 1);
        // Nodes run in the reverse of the order in which they were made.
        prefetch(self.slot(is_nested, node.wrapping_sub(NODES_AHEAD)));
        self.operation_of(node, is_nested).unwrap_or_else(|| {
            cold_path();
            self.search_from(node, is_nested).or_else(|| self.search_from(node, !is_nested)).unwrap_or(0)
        })
    }

    #[inline(always)]
    fn search_from(&self, node: u64, in_backward: bool) -> Option<StackId> {
        let mut numbers = node..node.saturating_add(MOST_VIEWS_IN_A_ROW).min(NO_NUMBER >> 1);
        numbers.find_map(|number| self.operation_of(number, in_backward))
    }

    #[inline(always)]
    fn operation_of(&self, node: u64, in_backward: bool) -> Option<StackId> {
        let entry = self.slot(in_backward, node).load(Relaxed);
        (entry != 0 && entry >> 32 == node & u64::from(u32::MAX)).then_some(entry as StackId)
    }

    #[inline(always)]
    fn slot(&self, in_backward: bool, node: u64) -> &AtomicU64 {
        &self.0[usize::from(in_backward)][node as usize % REMEMBERED]
    }
}
