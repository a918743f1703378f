//! Lets another thread end the supervisor's sleep, so that the loop need not poll for that thread's results.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};

/// Without a descriptor to spare it does nothing, and the loop wakes at its next tick.
#[derive(Clone)]
pub struct Wakeup(Option<Arc<OwnedFd>>);

impl Wakeup {
    pub fn new() -> Wakeup {
        Wakeup(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok().map(Arc::new))
    }

    pub fn wake(&self) {
        self.file().inspect(|file| _ = rustix::io::write(file, &1u64.to_ne_bytes()));
    }

    pub fn clear(&self) {
        self.file().inspect(|file| _ = rustix::io::read(file, &mut [0; 8]));
    }

    /// It is readable from [`Wakeup::wake`] until [`Wakeup::clear`].
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_deref().map(AsFd::as_fd)
    }
}
