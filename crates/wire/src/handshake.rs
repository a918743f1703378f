//! How a process hands its ring to the supervisor.
//!
//! The process keeps no descriptor afterwards, so it may close or reuse any that it likes.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::Ring;

const GREETING: &[u8] = concat!("vramscope ", env!("CARGO_PKG_VERSION")).as_bytes();

fn address(run: &str) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("vramscope/rings/{run}").as_bytes())?)
}

fn socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

/// The name of the `vramscope attach` that was given this process.
pub fn attach_run(pid: u32) -> String {
    format!("attach-{pid}")
}

/// A process's connection to a supervisor. Nothing here blocks, even if the supervisor is stopped.
pub struct Call {
    socket: OwnedFd,
    /// Its pid, or 0 if it is outside this process's namespace.
    pub supervisor: u32,
}

impl Call {
    /// Anyone can listen at an abstract address, so the supervisor must be root or this process's own user.
    pub fn to(run: &str) -> io::Result<Call> {
        let socket = socket()?;
        net::connect(&socket, &address(run)?)?;
        let (supervisor, user) = crate::shared::peer(socket.as_fd())?;
        let is_trusted = user == 0 || user == rustix::process::geteuid().as_raw();
        is_trusted.then_some(Call { socket, supervisor }).ok_or(io::ErrorKind::PermissionDenied.into())
    }

    /// If no ring can be made, the supervisor is sent the error's number instead.
    pub fn hand_over_ring(self) -> io::Result<Ring> {
        let (ring, file) = Ring::create().inspect_err(|error| {
            let number = error.raw_os_error().unwrap_or_default().to_le_bytes();
            let _ = net::send(&self.socket, &[GREETING, &number].concat(), SendFlags::NOSIGNAL);
        })?;
        let files = [file.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&self.socket, &[IoSlice::new(GREETING)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(ring)
    }
}

pub struct Listener {
    socket: OwnedFd,
    /// The user whose processes it admits.
    user: u32,
    /// Connected, with the ring still to come.
    waiting: Vec<OwnedFd>,
}

impl Listener {
    pub fn bind(run: &str) -> io::Result<Listener> {
        Listener::bind_for(run, rustix::process::geteuid().as_raw())
    }

    /// Root may attach to another user's job.
    pub fn bind_for(run: &str, user: u32) -> io::Result<Listener> {
        let socket = socket()?;
        net::bind(&socket, &address(run)?)?;
        net::listen(&socket, 4096)?;
        Ok(Listener { socket, user, waiting: Vec::new() })
    }

    /// The rings that have arrived, or why they could not, each with its process's id in the supervisor's own namespace.
    pub fn arrivals(&mut self) -> Vec<(u32, io::Result<Ring>)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        self.waiting.extend(std::iter::from_fn(|| net::accept_with(&self.socket, flags).ok()).take(256));
        let mut arrivals = Vec::new();
        self.waiting.retain(|connection| match receive(connection.as_fd(), self.user) {
            Ok(arrival) => {
                arrivals.push(arrival);
                false
            }
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        });
        arrivals
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn receive(connection: BorrowedFd<'_>, user: u32) -> io::Result<(u32, io::Result<Ring>)> {
    let mut greeting = [0; 64];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(&mut greeting)];
    let length = net::recvmsg(connection, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let peer = net::sockopt::socket_peercred(connection)?;
    let rest = greeting[..length].strip_prefix(GREETING).filter(|_| peer.uid.as_raw() == user);
    let ring = match (file, rest) {
        (Some(file), Some([])) => Ring::open(file),
        (None, Some(&[a, b, c, d])) => Err(io::Error::from_raw_os_error(i32::from_le_bytes([a, b, c, d]))),
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    Ok((peer.pid.as_raw_nonzero().get() as u32, ring))
}
