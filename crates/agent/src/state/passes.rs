//! The backward passes in progress.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use vramscope_wire::StackId;

use super::shortcuts;
use super::thread::Thread;
use crate::symbols::real;

real! {
    CURRENT_TASK: extern "C-unwind" fn() -> c_int
        = c"libtorch_cpu.so", c"_ZN5torch8autograd25get_current_graph_task_idEv";
}

const REMEMBERED: usize = 64;

#[derive(Default)]
pub struct Passes {
    /// Threads that called one and have not returned.
    active: AtomicU32,
    /// The main thread is one of them, so Python is not being finalised.
    holds_main: AtomicBool,
    started: AtomicU64,
    /// By task id, which PyTorch counts up from 0 as we do. 0 once finished.
    stacks: Stacks,
    latest: AtomicU32,
    has_task_ids: AtomicBool,
    /// A census is reading the graph, and a pass would free it from under the reader.
    held: AtomicBool,
}

struct Stacks([AtomicU32; REMEMBERED]);

impl Default for Stacks {
    fn default() -> Self {
        Stacks(std::array::from_fn(|_| AtomicU32::new(0)))
    }
}

impl Passes {
    /// Keeps new passes from starting until `resume`, and says whether none is in progress.
    pub fn hold(&self) -> bool {
        self.held.store(true, SeqCst);
        self.active.load(SeqCst) == 0
    }

    pub fn resume(&self) {
        self.held.store(false, Release);
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.active.load(Relaxed) == 0
    }

    pub fn holds_main_thread(&self) -> bool {
        self.holds_main.load(Acquire)
    }

    /// If this thread is working for a pass: the stack that its own frames continue from. Autograd's threads
    /// have no frames of their own, so theirs continue from the line that called `backward`.
    pub fn base_stack(&self, thread: &Thread) -> Option<StackId> {
        let current = (!self.is_idle() && self.has_task_ids.load(Relaxed)).then(|| CURRENT_TASK.get())??;
        let task = usize::try_from(current()).ok()?;
        if thread.is_calling_pass.get() {
            return Some(0);
        }
        Some(match self.stacks.0[task % REMEMBERED].load(Relaxed) {
            0 => self.latest.load(Relaxed),
            stack => stack,
        })
    }

    /// Returns the number of the pass, for `forget`.
    pub fn remember(&self, stack: StackId) -> u64 {
        let number = self.started.fetch_add(1, Relaxed);
        if number == 0 {
            self.has_task_ids.store(CURRENT_TASK.get().is_some(), Relaxed);
        }
        self.stacks.0[number as usize % REMEMBERED].store(stack, Relaxed);
        shortcuts::invalidate();
        number
    }

    pub fn forget(&self, number: u64) {
        self.stacks.0[number as usize % REMEMBERED].store(0, Relaxed);
    }

    /// Waits for any census that is reading the graph.
    pub fn begin_outermost(&self, stack: StackId) {
        self.latest.store(stack, Relaxed);
        Thread::current().is_calling_pass.set(true);
        self.holds_main.fetch_or(Thread::current().is_main.get(), Release);
        self.active.fetch_add(1, SeqCst);
        while self.held.load(SeqCst) {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
        std::sync::atomic::fence(Acquire);
    }

    /// Says whether this thread had begun one.
    pub fn end_outermost(&self) -> bool {
        let had_begun = Thread::current().is_calling_pass.replace(false);
        if had_begun {
            self.holds_main.fetch_and(!Thread::current().is_main.get(), Release);
            // A child that was forked inside a pass starts from zero.
            let _ = self.active.fetch_update(SeqCst, SeqCst, |active| active.checked_sub(1));
            shortcuts::invalidate();
        }
        had_begun
    }
}
