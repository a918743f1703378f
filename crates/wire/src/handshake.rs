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

/// Makes a ring and offers it. It never blocks, even if the supervisor is stopped. If no ring can be
/// made, the supervisor is sent the error's number instead.
pub fn connect(run: &str) -> io::Result<Ring> {
    let socket = socket()?;
    net::connect(&socket, &address(run)?)?;
    let (ring, file) = Ring::create().inspect_err(|error| {
        let number = error.raw_os_error().unwrap_or_default().to_le_bytes();
        let _ = net::send(&socket, &[GREETING, &number].concat(), SendFlags::NOSIGNAL);
    })?;
    let files = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(&socket, &[IoSlice::new(GREETING)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(ring)
}

pub struct Listener {
    socket: OwnedFd,
    /// Connected, with the ring still to come.
    waiting: Vec<OwnedFd>,
}

impl Listener {
    pub fn bind(run: &str) -> io::Result<Listener> {
        let socket = socket()?;
        net::bind(&socket, &address(run)?)?;
        net::listen(&socket, 4096)?;
        Ok(Listener { socket, waiting: Vec::new() })
    }

    /// The rings that have arrived, or why they could not, each with its process's id in the supervisor's own namespace.
    pub fn arrivals(&mut self) -> Vec<(u32, io::Result<Ring>)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        self.waiting.extend(std::iter::from_fn(|| net::accept_with(&self.socket, flags).ok()).take(256));
        let mut arrivals = Vec::new();
        self.waiting.retain(|connection| match receive(connection.as_fd()) {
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

fn receive(connection: BorrowedFd<'_>) -> io::Result<(u32, io::Result<Ring>)> {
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
    let rest = greeting[..length].strip_prefix(GREETING).filter(|_| peer.uid == rustix::process::geteuid());
    let ring = match (file, rest) {
        (Some(file), Some([])) => Ring::open(file),
        (None, Some(&[a, b, c, d])) => Err(io::Error::from_raw_os_error(i32::from_le_bytes([a, b, c, d]))),
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    Ok((peer.pid.as_raw_nonzero().get() as u32, ring))
}
