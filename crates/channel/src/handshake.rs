//! How a process finds the creator and is handed the memory.
//!
//! The socket has an abstract name, so it leaves no file behind, and a pickled channel is plain data that
//! stays good for any number of workers.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::fd::{AsFd, OwnedFd};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::buffer::Handle;
use crate::control::Peer;
use crate::cuda::{Export, IpcHandle};
use crate::error::{Context, Error, Result};
use crate::fork::Unshared;

/// Sent in place of a peer's number when none is left.
const NO_ROOM: Peer = 0;

pub struct Welcome {
    pub peer: Peer,
    pub control: OwnedFd,
    pub buffer: Handle<OwnedFd>,
}

pub fn listen() -> Result<(String, Unshared<UnixListener>)> {
    let mut random = [0; 16];
    getrandom(&mut random, GetRandomFlags::empty()).cannot("choose a socket name")?;
    let name = format!("vramscope-channel-{:032x}", u128::from_ne_bytes(random));
    let listener = Unshared::open(|| {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true).map(|()| listener)
    });
    Ok((name, listener.cannot("listen on a Unix socket")?))
}

pub fn connect(name: &str) -> Result<Unshared<UnixStream>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let open =
        || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).map(UnixStream::from);
    let line = Unshared::open(open).cannot("create a Unix socket")?;
    match SocketAddrUnix::new_abstract_name(name.as_bytes())
        .and_then(|address| net::connect(&*line, &address))
    {
        Err(Errno::CONNREFUSED) => return Err(Error::Closed),
        result => result.cannot("connect to the buffers' creator")?,
    }
    if is_same_user(&line) { Ok(line) } else { Err(Error::OtherUser) }
}

/// An abstract socket has no permissions, so each side checks the other.
pub fn is_same_user(line: &UnixStream) -> bool {
    credentials(line).is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

/// Of the process at the other end.
pub fn credentials(line: &UnixStream) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    let socket = rustix::fd::AsRawFd::as_raw_fd(line);
    // SAFETY: `peer` has room for `length` bytes. (rustix's wrapper cannot hold the pid 0 that stands for a
    // process in another namespace.)
    let status = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length)
    };
    (status == 0).then_some(peer)
}

pub fn send_welcome(
    line: &UnixStream,
    peer: Option<Peer>,
    control: &File,
    buffer: &Handle<Unshared<File>>,
) -> io::Result<()> {
    let mut bytes = peer.unwrap_or(NO_ROOM).to_ne_bytes().to_vec();
    let mut files = vec![control.as_fd()];
    match buffer {
        Handle::Host(file) => files.push(file.as_fd()),
        Handle::Device(export) => bytes.extend(export.uuid.iter().chain(&export.handle.0)),
    }
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(line, &[IoSlice::new(&bytes)], &mut ancillary, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
    Ok(())
}

/// Call once `line` is readable.
pub fn receive_welcome(line: &UnixStream) -> Result<Welcome> {
    let (mut peer, mut uuid, mut handle) = ([0; size_of::<Peer>()], [0; 16], [0; 64]);
    let mut parts = [IoSliceMut::new(&mut peer), IoSliceMut::new(&mut uuid), IoSliceMut::new(&mut handle)];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let length = match net::recvmsg(line, &mut parts, &mut ancillary, RecvFlags::CMSG_CLOEXEC) {
        Ok(received) if received.bytes > 0 => received.bytes,
        _ => return Err(Error::Closed),
    };
    let mut files = ancillary.drain().flat_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => files.collect(),
        _ => Vec::new(),
    });
    // The kernel drops the descriptors for which the receiver has no room.
    let mut next_file = || files.next().ok_or(Errno::MFILE).cannot("receive the buffers");
    let control = next_file()?;
    let buffer = match length == peer.len() {
        true => Handle::Host(next_file()?),
        false => Handle::Device(Export { uuid, handle: IpcHandle(handle) }),
    };
    match Peer::from_ne_bytes(peer) {
        NO_ROOM => Err(Error::TooManyPeers),
        peer => Ok(Welcome { peer, control, buffer }),
    }
}
