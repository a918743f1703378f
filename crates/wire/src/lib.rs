//! Events and the ring: all that a job's processes and their supervisor share.
//!
//! Recordings store these events by their serde names. Add fields with defaults, and never rename one.

pub mod allocator;
pub mod census;
pub mod driver;
mod event;
pub mod files;
pub mod handshake;
pub mod operation;
mod path;
mod ring;
mod shared;

pub use event::{Alloc, Backward, Detail, Event, Frame, Function, Identity, Oom, Space, StackId};
pub use ring::{Receiver, Ring};
pub use shared::prefetch;

/// The environment variable that holds the name of the run, from which its sockets' addresses follow.
pub const SUPERVISOR_VARIABLE: &str = "VRAMSCOPE_SUPERVISOR";

/// Whether repeated allocations and steps are recognised. Turning that off only costs time, which tests rely on.
pub fn takes_short_path() -> bool {
    std::env::var_os("VRAMSCOPE_SHORT_PATH").is_none_or(|value| value != "0")
}

/// Marks a branch as rare, so that the compiler moves it out of the way of the usual one.
#[cold]
#[inline(always)]
pub fn cold_path() {}

/// Work that is done inside a process, under the GIL. These are bits, so that requests merge.
pub mod task {
    /// Say which rank or worker this is.
    pub const INTRODUCE: u32 = 1;
    /// Walk the heap from the user's names.
    pub const CENSUS: u32 = 1 << 1;
    /// Also search garbage and libraries for what the user's names do not reach.
    pub const SEARCH: u32 = 1 << 2;
    /// Give back unused memory.
    pub const RELEASE: u32 = 1 << 3;
    /// An allocation has just failed, so completeness matters more than the pause.
    pub const OOM: u32 = 1 << 4;
    /// The interpreter is about to exit.
    pub const EXIT: u32 = 1 << 5;
    /// Not a task: a backward pass is changing the autograd graph, so it must not be read.
    pub const GRAPH_BUSY: u32 = 1 << 6;
    /// Not a task: a CUDA graph is being captured, so nothing may be freed.
    pub const CAPTURING: u32 = 1 << 7;
    /// A new supervisor has attached, and has been told nothing yet.
    pub const ATTACHED: u32 = 1 << 8;
    /// Stop recording, and undo what attaching did.
    pub const LEAVE: u32 = 1 << 9;
    /// Not a task: the process was running before it was recorded.
    pub const LATE: u32 = 1 << 10;
    /// As [`SEARCH`], though nothing is suspected yet. So only garbage is searched, until memory stays missing.
    pub const MAY_SEARCH: u32 = 1 << 11;
}

/// Nanoseconds on the clock that all of a machine's processes share.
#[inline]
pub fn now() -> u64 {
    nanos(rustix::time::ClockId::Monotonic)
}

/// Nanoseconds of CPU that the calling thread has used.
pub fn thread_time() -> u64 {
    nanos(rustix::time::ClockId::ThreadCPUTime)
}

#[inline]
fn nanos(clock: rustix::time::ClockId) -> u64 {
    let time = rustix::time::clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
