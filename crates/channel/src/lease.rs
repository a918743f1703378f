//! The right to touch one slot, given back when it is dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::board::{self, Pin};
use crate::buffer::Buffer;
use crate::control::{Control, ControlBlock, Peer};
use crate::error::{Error, Result};
use crate::fork::{Origin, has_children};
use crate::wait::{Bell, Deadline, is_readable};

#[derive(Clone, Copy)]
pub enum Purpose {
    Send,
    Receive,
    Publish,
    Fetch { newer_than: u64 },
}

impl Purpose {
    fn writes(self) -> bool {
        matches!(self, Self::Send | Self::Publish)
    }

    /// The bell that rings when a claim that failed is worth another try.
    pub fn bell(self, control: &Control) -> &Bell {
        if self.writes() { &control.freed } else { &control.filled }
    }

    pub fn timed_out(self) -> Error {
        Error::TimedOut(match self {
            Self::Send => "a free slot: the receiver is behind, or is still holding its messages",
            Self::Receive => "a message",
            Self::Publish => "other processes to finish fetching or publishing",
            Self::Fetch { newer_than: 0 } => "the first version to be published",
            Self::Fetch { .. } => "a newer version to be published",
        })
    }
}

/// One process's place at a set of buffers.
#[derive(Clone)]
pub struct Seat {
    pub control: Arc<ControlBlock>,
    pub peer: Peer,
    pub slots: usize,
    pub origin: Origin,
}

pub struct Lease {
    seat: Seat,
    /// `None` once committed.
    purpose: Option<Purpose>,
    pub buffer: Arc<Buffer>,
    pub slot: usize,
    /// Of a broadcast's contents; 0 on a channel.
    pub version: u64,
}

impl Lease {
    pub fn claim(seat: &Seat, buffer: Arc<Buffer>, purpose: Purpose) -> Option<Self> {
        let Seat { control, peer, slots, .. } = seat;
        let versioned = |version| (board::slot_of(version), version);
        let (slot, version) = match purpose {
            Purpose::Send => (control.queue.reserve(*slots, *peer)?, 0),
            Purpose::Receive => (control.queue.take(*slots, *peer)?, 0),
            Purpose::Publish => versioned(control.board.reserve(*peer)?),
            Purpose::Fetch { newer_than } => loop {
                match control.board.pin(*peer, newer_than) {
                    Pin::Held(version) => break versioned(version),
                    Pin::NothingNewer => return None,
                    Pin::Overtaken => control.freed.ring(),
                }
            },
        };
        if purpose.writes() && buffer.gpu().is_some() {
            control.had_children[usize::from(*peer)].store(has_children().into(), SeqCst);
        }
        Some(Self { seat: seat.clone(), purpose: Some(purpose), buffer, slot, version })
    }

    pub fn tag(&self) -> Vec<u8> {
        self.seat.control.queue.tag(self.slot)
    }

    pub fn is_for_writing(&self) -> bool {
        self.purpose.is_some_and(Purpose::writes)
    }

    pub fn is_inherited(&self) -> bool {
        self.seat.origin.is_inherited()
    }

    /// Shows readers what was written. Only a channel keeps the tag.
    pub fn commit(mut self, tag: &[u8]) -> Result<()> {
        // The watching thread may not have run yet, and a message to the dead must not count as sent.
        let now = Deadline::after(Duration::ZERO);
        if self.is_inherited() || self.buffer.line.as_ref().is_some_and(|line| is_readable(&***line, now)) {
            return Err(Error::Closed);
        }
        let control = &self.seat.control;
        match self.purpose.take_if(|purpose| purpose.writes()) {
            Some(Purpose::Send) => {
                control.queue.commit(self.slot, tag);
                control.filled.ring();
            }
            Some(_) => {
                control.board.commit(self.version);
                control.wake_everyone();
            }
            None => {}
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(purpose) = self.purpose.filter(|_| !self.is_inherited()) else { return };
        let control = &self.seat.control;
        match purpose {
            Purpose::Send | Purpose::Receive => control.queue.free(self.slot),
            Purpose::Publish => control.board.abandon(),
            Purpose::Fetch { .. } => control.board.unpin(self.seat.peer, self.slot),
        }
        control.freed.ring();
    }
}
