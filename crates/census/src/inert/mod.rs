//! The only way from a census to CPython and PyTorch.
//!
//! Nothing here runs Python code, is seen by a tracer, mode, hook or subclass, takes a signal, lets go of
//! the GIL or leaves an object behind. [`cpython`] lists each call with its reason. PyTorch is read from
//! memory, but for three functions that return a field, and the getters that [`saved`] tries on a dummy.
//!
//! Every iterator here ends when the time is up, so no pass that is built on them can outlast its deadline.

mod calls;
pub(crate) mod cpython;
mod graph;
mod object;
mod saved;
mod self_test;
mod tensors;

use std::cell::Cell;
use std::time::Duration;

pub use calls::{Call, Function};
pub use graph::{Kept, Node};
pub use object::{Builtin, Object};
pub use self_test::{Feature, failed_features};
pub use tensors::{Tensor, Torch};
use vramscope_internals::python::Layout;
use vramscope_wire::thread_time;

/// Reading the clock is a system call, so it is done once in this many steps.
const STEPS_BETWEEN_LOOKS: u32 = 512;

/// A stretch of time in which no object dies, because the GIL is held and nothing of the job's runs.
///
/// Time is the thread's own CPU time. On an overloaded machine the wall clock would run out with little
/// done, though the job is slowed there just as much without a census.
pub struct Pause {
    layout: &'static Layout,
    reads_attributes: bool,
    collector_was_on: bool,
    began: u64,
    deadline: Cell<u64>,
    /// Steps until the next look at the clock. It stays 0 once the time is up.
    steps: Cell<u32>,
    times_cut_short: Cell<u32>,
}

impl Pause {
    /// `None` in a Python whose frames cannot be read. The work has that much `time`, until it asks for more.
    ///
    /// # Safety
    /// The calling thread holds the GIL, and has no error set.
    pub unsafe fn during<T>(time: Duration, work: impl FnOnce(&Pause) -> T) -> Option<T> {
        let (began, layout) = (thread_time(), self_test::layout()?);
        // SAFETY: the GIL is held.
        let collector_was_on = unsafe { cpython::PyGC_Disable() } == 1;
        let (deadline, steps, times_cut_short) = Default::default();
        let mut pause = Pause {
            layout,
            reads_attributes: false,
            collector_was_on,
            began,
            deadline,
            steps,
            times_cut_short,
        };
        pause.allow(time);
        pause.reads_attributes = self_test::attributes_pass(&pause);
        Some(work(&pause))
    }

    /// Moves the deadline to this long after the start.
    pub fn allow(&self, deadline: Duration) {
        self.deadline.set(self.began + deadline.as_nanos() as u64);
        self.look_at_clock();
    }

    /// Runs `work` with an earlier deadline: this part of the time that is left.
    pub fn with_share<T>(&self, share: f64, work: impl FnOnce() -> T) -> T {
        let (deadline, now) = (self.deadline.get(), thread_time());
        self.deadline.set(now + (deadline.saturating_sub(now) as f64 * share) as u64);
        let result = work();
        self.deadline.set(deadline);
        self.look_at_clock();
        result
    }

    /// Counts one small step of work, and says whether there is time for it.
    #[inline]
    pub fn step(&self) -> bool {
        match self.steps.get() {
            0 => return false,
            1 => self.look_at_clock(),
            left => self.steps.set(left - 1),
        }
        self.has_time()
    }

    /// As [`Still::step`], for work that takes microseconds.
    pub fn long_step(&self) -> bool {
        (0..16).all(|_| self.step())
    }

    /// If not, some iterator may have ended early.
    #[inline]
    pub fn has_time(&self) -> bool {
        self.steps.get() > 0
    }

    /// Runs `work`, and says whether it and each of its parts had all the time that they needed.
    pub fn completes(&self, work: impl FnOnce()) -> bool {
        let before = self.times_cut_short.get();
        work();
        self.has_time() && self.times_cut_short.get() == before
    }

    #[cold]
    fn look_at_clock(&self) {
        let has_time = thread_time() < self.deadline.get();
        self.steps.set(if has_time { STEPS_BETWEEN_LOOKS } else { 0 });
        self.times_cut_short.set(self.times_cut_short.get() + u32::from(!has_time));
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        if self.collector_was_on {
            // SAFETY: the GIL is held.
            unsafe { cpython::PyGC_Enable() };
        }
    }
}
