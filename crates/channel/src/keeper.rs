//! The creator's thread: it admits processes, and takes back the slots of those that die.

use std::fs::File;
use std::io::ErrorKind;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::{AsFd, BorrowedFd};

use crate::buffer::{Buffer, Handle};
use crate::context::ContextOwner;
use crate::control::{CREATOR, ControlBlock, MAX_PEERS, Peer};
use crate::fork::Unshared;
use crate::handshake;
use crate::wait::Deadline;

/// How often to look at the two things that no descriptor announces on every kernel: the end of a dying
/// process, and room for another descriptor. With neither pending, the thread sleeps without a timeout.
const RECHECK: Duration = Duration::from_millis(5);

pub struct Keeper {
    control: Arc<ControlBlock>,
    control_file: Unshared<File>,
    buffer: Arc<Buffer>,
    handle: Handle<Unshared<File>>,
    /// Numbers not in use, the lowest last.
    unused: Vec<Peer>,
    attached: Vec<(Member, Unshared<UnixStream>)>,
    dying: Vec<Member>,
}

struct Member {
    peer: Peer,
    /// `None` if it is in a PID namespace that we cannot see. A GPU slot that it dies with is then never reused.
    process: Option<ContextOwner>,
}

impl Keeper {
    pub fn new(
        (control, control_file): (Arc<ControlBlock>, Unshared<File>),
        (buffer, handle): (Arc<Buffer>, Handle<Unshared<File>>),
    ) -> Self {
        let unused = (CREATOR + 1..=MAX_PEERS as Peer).rev().collect();
        Self { control, control_file, buffer, handle, unused, attached: Vec::new(), dying: Vec::new() }
    }

    /// Serves until `stop`, then keeps the buffer until every other process has let go of it.
    pub fn run(mut self, listener: Unshared<UnixListener>, stop: BorrowedFd) {
        let mut can_accept = true;
        loop {
            let own = [stop, listener.as_fd()];
            let ready = self.sleep(if can_accept { &own } else { &own[..1] }, !can_accept);
            if ready[0] {
                break;
            }
            can_accept = self.admit_all(&listener);
        }
        drop(listener);
        for (_, line) in &self.attached {
            let _ = line.shutdown(Shutdown::Write);
        }
        while !self.attached.is_empty() {
            self.sleep(&[], false);
        }
    }

    /// Waits for an event, deals with departures, and says which of `own` are readable.
    fn sleep(&mut self, own: &[BorrowedFd], recheck: bool) -> Vec<bool> {
        let lines = self.attached.iter().map(|(_, line)| line.as_fd());
        let mut watched: Vec<_> =
            own.iter().copied().chain(lines).map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let until =
            if recheck || !self.dying.is_empty() { Deadline::after(RECHECK) } else { Deadline::NEVER };
        let _ = poll(&mut watched, until.remaining().as_ref());
        let mut ready: Vec<_> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();

        // Peers never write, so a readable line has been hung up.
        let mut hung_up = ready.split_off(own.len()).into_iter();
        let departed = self.attached.extract_if(.., |_| hung_up.next() == Some(true));
        self.dying.extend(departed.map(|(member, _)| member));
        self.reclaim();
        ready
    }

    fn reclaim(&mut self) {
        let (control, on_gpu) = (&self.control, self.buffer.gpu().is_some());
        let is_harmless = |Member { peer, process }: &mut Member| {
            let had_children = control.had_children[usize::from(*peer)].load(SeqCst) != 0;
            !(on_gpu && control.may_be_writing(*peer))
                || process.as_mut().is_some_and(|process| process.context_is_gone(had_children))
        };
        for Member { peer, .. } in self.dying.extract_if(.., is_harmless) {
            control.forget(peer);
            self.unused.push(peer);
        }
    }

    /// Returns false if this process is out of descriptors, which leaves the callers waiting in the backlog.
    fn admit_all(&mut self, listener: &UnixListener) -> bool {
        loop {
            match Unshared::open(|| listener.accept().map(|(line, _)| line)) {
                Ok(line) if handshake::is_same_user(&line) => self.admit(line),
                Ok(_) => {}
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
        }
    }

    fn admit(&mut self, line: Unshared<UnixStream>) {
        let peer = self.unused.pop();
        // Before the welcome, after which the process may take a slot and die.
        let process = handshake::credentials(&line).and_then(|other| ContextOwner::of(other.pid as u32));
        let sent = handshake::send_welcome(&line, peer, &self.control_file, &self.handle);
        match peer {
            Some(peer) if sent.is_ok() => self.attached.push((Member { peer, process }, line)),
            _ => self.unused.extend(peer),
        }
    }
}
