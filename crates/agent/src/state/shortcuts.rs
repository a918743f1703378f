//! What a thread has looked up for one allocation, and may use for the next ones.
//!
//! These facts change a few times in a step, and each would cost a call into another library. Whatever changes one
//! of them calls [`invalidate`] afterwards, and every thread then looks them up again.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use vramscope_internals::python::StackHasher;
use vramscope_internals::torch::ThreadLocals;

/// It is not part of the session, because a forked child's thread keeps what its parent looked up.
#[unsafe(link_section = ".data.hot")]
static GENERATION: AtomicU64 = AtomicU64::new(1);

#[derive(Clone, Copy)]
pub struct Generation(u64);

/// Read this before the facts, so that a change between the two makes them stale.
pub fn generation() -> Generation {
    Generation(GENERATION.load(Acquire))
}

pub fn invalidate() {
    GENERATION.fetch_add(1, AcqRel);
}

#[derive(Clone, Copy)]
pub struct Shortcuts {
    pub stack: StackHasher,
    /// Gives the thread's state now, unless the one in `stack` is sure to last for the whole generation.
    pub own_thread: Option<extern "C" fn() -> usize>,
    pub seed: u64,
    pub module_call: usize,
    pub torch: ThreadLocals,
    /// The address of the backward pass that the thread works for, or 0.
    pub task: usize,
    pub has_shared_nodes: bool,
}

pub struct ShortcutCache {
    /// It is 0 while there are no shortcuts, and no generation has that number.
    generation: Cell<u64>,
    shortcuts: Cell<MaybeUninit<Shortcuts>>,
}

impl ShortcutCache {
    pub const fn new() -> ShortcutCache {
        ShortcutCache { generation: Cell::new(0), shortcuts: Cell::new(MaybeUninit::uninit()) }
    }

    #[inline(always)]
    pub fn is_current(&self) -> bool {
        self.generation.get() == GENERATION.load(Acquire)
    }

    /// They are lent, because a copy would be loaded whole and spilled.
    ///
    /// # Safety
    /// [`ShortcutCache::set`] is not called while the result is in use.
    #[inline(always)]
    pub unsafe fn get(&self) -> Option<&Shortcuts> {
        // SAFETY: a generation is set only with its shortcuts, and the caller promises that they do not change.
        self.is_current().then(|| unsafe { (*self.shortcuts.as_ptr()).assume_init_ref() })
    }

    pub fn set(&self, generation: Generation, shortcuts: Shortcuts) {
        self.shortcuts.set(MaybeUninit::new(shortcuts));
        self.generation.set(generation.0);
    }

    pub fn clear(&self) {
        self.generation.set(0);
    }
}
