//! One process's use of a set of buffers, as their creator or attached to them.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, poll};

use crate::background::Background;
use crate::buffer::Buffer;
use crate::control::{CREATOR, ControlBlock};
use crate::error::{Error, Result};
use crate::fork::{Origin, Unshared};
use crate::handshake;
use crate::keeper::Keeper;
use crate::lease::{Lease, Purpose, Seat};
use crate::wait::Deadline;

/// The part that a background thread shares.
struct Session {
    seat: Seat,
    /// `None` once closed.
    buffer: Mutex<Option<Arc<Buffer>>>,
}

impl Session {
    fn buffer(&self) -> MutexGuard<'_, Option<Arc<Buffer>>> {
        self.buffer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn close(&self) {
        // Unmapping can take a while, so it comes after the lock is released and the waiters are told.
        let buffer = self.buffer().take();
        self.seat.control.wake_everyone();
        drop(buffer);
    }
}

pub struct Endpoint {
    session: Arc<Session>,
    background: Mutex<Option<Background>>,
    /// This process's ordinal for the GPU that holds the buffers.
    pub gpu: Option<i32>,
}

pub enum Attempt {
    Granted(Lease),
    /// Pass this to [`Endpoint::wait`], then try again.
    Busy {
        rings: u32,
    },
}

impl Endpoint {
    /// Also returns the name by which other processes connect.
    pub fn create(slots: usize, bytes: usize, gpu: Option<i32>) -> Result<(Self, String)> {
        let (buffer, handle) = Buffer::allocate(bytes, gpu)?;
        let (control, control_file) = ControlBlock::create()?;
        let (control, buffer) = (Arc::new(control), Arc::new(buffer));
        let (name, listener) = handshake::listen()?;
        let keeper = Keeper::new((Arc::clone(&control), control_file), (Arc::clone(&buffer), handle));
        let background = Background::spawn(move |stop| keeper.run(listener, stop))?;
        let seat = Seat { control, peer: CREATOR, slots, origin: Origin::here() };
        let session = Arc::new(Session { seat, buffer: Mutex::new(Some(buffer)) });
        Ok((Self { session, background: Mutex::new(Some(background)), gpu }, name))
    }

    /// Call once `line`, from [`handshake::connect`], is readable.
    pub fn attach(line: Unshared<UnixStream>, slots: usize) -> Result<Self> {
        let welcome = handshake::receive_welcome(&line)?;
        let control = Arc::new(ControlBlock::map(welcome.control)?);
        let line = Arc::new(line);
        let buffer = Arc::new(Buffer::import(welcome.buffer, Arc::clone(&line))?);
        let gpu = buffer.gpu();
        let seat = Seat { control, peer: welcome.peer, slots, origin: Origin::here() };
        let session = Arc::new(Session { seat, buffer: Mutex::new(Some(buffer)) });

        // A futex cannot wait for a socket as well. This thread turns the creator's hang-up into a ring, and
        // lets go of the memory even if the process never looks at the channel again.
        let watched = Arc::clone(&session);
        let background = Background::spawn(move |stop| {
            let mut events = [PollFd::new(&stop, PollFlags::IN), PollFd::new(&**line, PollFlags::IN)];
            while !matches!(poll(&mut events, None), Ok(1..)) {}
            watched.close();
        })?;
        Ok(Self { session, background: Mutex::new(Some(background)), gpu })
    }

    /// False once either side has closed, and in a forked child, which must attach for itself.
    pub fn is_open(&self) -> bool {
        !self.session.seat.origin.is_inherited() && self.session.buffer().is_some()
    }

    pub fn attempt(&self, purpose: Purpose) -> Result<Attempt> {
        let seat = &self.session.seat;
        if seat.origin.is_inherited() {
            return Err(Error::Closed);
        }
        let rings = purpose.bell(&seat.control).rings();
        let buffer = self.session.buffer().clone().ok_or(Error::Closed)?;
        Ok(Lease::claim(seat, buffer, purpose).map_or(Attempt::Busy { rings }, Attempt::Granted))
    }

    pub fn wait(&self, purpose: Purpose, rings: u32, deadline: Deadline) {
        purpose.bell(&self.session.seat.control).wait(rings, deadline);
    }

    /// Leases and views keep the memory mapped for as long as they last.
    pub fn close(&self) {
        if !self.session.seat.origin.is_inherited() {
            self.session.close();
            let background = self.background.lock().ok().and_then(|mut background| background.take());
            background.into_iter().for_each(Background::stop);
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.close();
    }
}
