//! What the frequent hooks keep for each thread.
//!
//! A shared library reaches each thread-local by a call into the loader. These are one thread-local, so that they
//! share cache lines, and a preloaded agent reaches that one with no call.

use std::cell::{Cell, OnceCell};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use vramscope_internals::python::FrameGuesses;
use vramscope_internals::torch::ThreadLocals;
use vramscope_wire::StackId;

use super::nodes::ThreadNodes;
use super::repeats::Place;
use super::shapes::Request;
use super::shortcuts::ShortcutCache;
use crate::symbols;

/// The fields that each allocation reads come first.
#[repr(C, align(64))]
pub struct Thread {
    pub shortcuts: ShortcutCache,
    pub place: Place,
    pub nodes: ThreadNodes,
    /// How many passes it has begun from inside a node, as reentrant checkpointing does.
    pub nested_passes: Cell<u32>,
    /// It has called a backward pass, so its own frames already lead to the call.
    pub is_calling_pass: Cell<bool>,
    /// It will finalise Python, so its state cannot be freed under it.
    pub is_main: Cell<bool>,
    pub tensor: Request,
    /// The CPU request in progress. `alloc_cpu` fails by throwing, which leaves it set.
    pub cpu_request: Cell<Option<(u64, StackId, bool)>>,
    pub torch: OnceCell<Option<ThreadLocals>>,
    pub frames: FrameGuesses,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            shortcuts: ShortcutCache::new(),
            place: Place::new(),
            nodes: ThreadNodes::new(),
            nested_passes: Cell::new(0),
            is_calling_pass: Cell::new(false),
            is_main: Cell::new(false),
            tensor: Request::new(),
            cpu_request: Cell::new(None),
            torch: OnceCell::new(),
            frames: FrameGuesses::new(),
        }
    };
}

/// How far below its thread pointer each thread has its [`Thread`], or 0 if that may differ between threads.
#[unsafe(link_section = ".data.hot")]
static DISTANCE: AtomicUsize = AtomicUsize::new(0);

impl Thread {
    /// The calling thread's. The type is not `Sync`, so the reference cannot leave that thread.
    #[inline(always)]
    pub fn current() -> &'static Thread {
        Thread::without_a_call().unwrap_or_else(Thread::from_loader)
    }

    /// The same, if the agent was preloaded and has a session.
    #[inline(always)]
    pub fn without_a_call() -> Option<&'static Thread> {
        let distance = DISTANCE.load(Relaxed);
        // SAFETY: that is the address of `THREAD`, which has no destructor and so lasts as long as the thread.
        (distance != 0).then(|| unsafe { &*(thread_pointer().wrapping_sub(distance) as *const Thread) })
    }

    #[cold]
    #[inline(never)]
    fn from_loader() -> &'static Thread {
        // SAFETY: as above.
        unsafe { &*THREAD.with(|thread| &raw const *thread) }
    }
}

/// The ABI puts the thread-locals of a library that was loaded at start-up at one distance from every thread's
/// pointer. Only such a library can come before the C library in the search for a symbol.
pub fn find_distance() {
    if symbols::is_taken_over(c"_exit") {
        DISTANCE.store(thread_pointer().saturating_sub(&raw const *Thread::from_loader() as usize), Relaxed);
    }
}

/// How far down this thread's native stack the caller is, give or take a constant.
#[inline(always)]
pub fn depth() -> u32 {
    let top: usize;
    // SAFETY: it only copies a register.
    unsafe { std::arch::asm!("mov {}, rsp", out(reg) top, options(nomem, nostack, preserves_flags)) };
    // A thread's pointer lies just above its stack, so all threads but the first measure alike.
    thread_pointer().wrapping_sub(top) as u32
}

#[inline(always)]
fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: on x86-64 the first word of the `fs` segment is the segment's own address, which never changes.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags))
    };
    pointer
}
