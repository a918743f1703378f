//! The state that all attached processes share.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::sync::atomic::AtomicU32;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fd::{AsFd, AsRawFd};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::board::Board;
use crate::error::{Context, Result};
use crate::fork::Unshared;
use crate::queue::Queue;
use crate::wait::Bell;

/// An attached process, numbered from 1. Its threads share the number.
pub type Peer = u16;
pub const CREATOR: Peer = 1;
pub const MAX_PEERS: usize = 1024;

/// Atomics only, and all zero at first. It is sized for the limits: pages never touched cost nothing.
#[repr(C)]
pub struct Control {
    /// Rung when there may be something new to read.
    pub filled: Bell,
    /// Rung when there may be room to write.
    pub freed: Bell,
    /// By peer: nonzero if it had children when it last began to write to a GPU.
    pub had_children: [AtomicU32; MAX_PEERS + 1],
    pub board: Board,
    pub queue: Queue,
}

impl Control {
    /// Whether work that `peer` started could still be writing to a slot.
    pub fn may_be_writing(&self, peer: Peer) -> bool {
        self.board.is_written_by(peer) || self.queue.held_by(peer).next().is_some()
    }

    /// Takes back all that a departed peer held.
    pub fn forget(&self, peer: Peer) {
        self.queue.held_by(peer).for_each(|slot| self.queue.free(slot));
        self.board.forget(peer);
        // Even if it held nothing: it may have died between a change and its ring.
        self.wake_everyone();
    }

    pub fn wake_everyone(&self) {
        self.filled.ring();
        self.freed.ring();
    }
}

/// A mapping of the [`Control`].
pub struct ControlBlock(MmapRaw);

impl ControlBlock {
    pub fn create() -> Result<(Self, Unshared<File>)> {
        let file = Unshared::open(|| {
            let file = File::from(memfd_create("vramscope-channel", MemfdFlags::CLOEXEC)?);
            file.set_len(size_of::<Control>() as u64)?;
            io::Result::Ok(file)
        })
        .cannot("create the control block")?;
        Ok((Self::map(&*file)?, file))
    }

    pub fn map(file: impl AsFd) -> Result<Self> {
        let mapping = MmapOptions::new().len(size_of::<Control>()).map_raw(file.as_fd().as_raw_fd());
        mapping.map(Self).cannot("map the control block")
    }
}

impl Deref for ControlBlock {
    type Target = Control;

    fn deref(&self) -> &Control {
        // SAFETY: the mapping is page-aligned, large enough and lives as long as `self`. `Control` holds only
        // atomics, which are valid for any bytes and may be changed by other processes.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
