//! Answers the calls that make sockets or name their peers.
//!
//! A socket gets an address only in `bind`, `listen`, `connect` or a send, so the tracer knows every socket of the
//! job's that can be reached. A destination is allowed if it is on this machine, and if all the sockets that the
//! kernel lists for it are the job's. The hub's proxy is the one exception.

mod address;
mod names;
pub mod table;
mod unix;

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::path::Path;

use libc::c_int;
use rustix::fs::{getxattr, stat};
use rustix::io::Errno;

use self::address::{Address, encode_inet};
pub use self::names::local_names;
use self::table::{Protocol, Row, is_local};
use self::unix::{Peer, UnixSockets};
use crate::Network;
use crate::calls::SocketCall;
use crate::files::Files;
use crate::scratch::{PRIVATE, RefusalLog};
use crate::tracee::{Call, Reply, Tracee};

const DNS_PORT: u16 = 53;
/// The size of `struct mmsghdr`, and the most that the kernel takes in one call.
const MESSAGE_BYTES: u64 = 64;
const MOST_MESSAGES: u64 = 1024;

pub struct Sockets {
    is_closed: bool,
    proxy: SocketAddr,
    /// The inodes of the job's sockets.
    own: HashSet<u64>,
    unix: UnixSockets,
    /// Holds a port on which the kernel refuses every datagram.
    dead_end: UdpSocket,
    /// The UDP sockets that were connected to the dead end, and what each had asked for.
    diverted: HashMap<u64, SocketAddr>,
    refusals: RefusalLog,
}

/// What becomes of the result of a call.
pub enum Review {
    Keep,
    /// The result is a descriptor that the job must not have.
    CloseAndRepeat,
}

/// A message's destination and first bytes, in the job's memory.
struct Message {
    address: u64,
    address_length: u64,
    data: u64,
    data_length: u64,
}

impl Sockets {
    pub fn new(network: Network, scratch: &Path, proxy: SocketAddr) -> io::Result<Sockets> {
        // A connected socket takes datagrams only from its peer.
        let dead_end = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        dead_end.connect(dead_end.local_addr()?)?;
        Ok(Sockets {
            is_closed: network == Network::Deny,
            proxy,
            own: HashSet::new(),
            unix: UnixSockets::new(scratch.join(PRIVATE)),
            dead_end,
            diverted: HashMap::new(),
            refusals: RefusalLog::open(scratch)?,
        })
    }

    pub fn check(&mut self, kind: SocketCall, call: &mut Call, files: &mut Files) -> io::Result<Reply> {
        match kind {
            SocketCall::Socket if self.is_closed && !is_checkable(call.int(0), call.int(1), call.int(2)) => {
                return Err(Errno::AFNOSUPPORT.into());
            }
            SocketCall::Accept if self.is_closed => return Ok(Reply::RunAndReview),
            SocketCall::GetName if self.unix.has_moved_any() => return self.get_name(call),
            SocketCall::Socket | SocketCall::Accept | SocketCall::GetName => {}
            SocketCall::Listen => _ = self.adopt(call)?,
            SocketCall::Bind => self.bind(call, files)?,
            SocketCall::Connect => self.connect(call, files)?,
            SocketCall::SendTo => {
                let [_, data, data_length, _, address, address_length] = call.arguments;
                let message = Message { address, address_length, data, data_length };
                if let Some(moved) = self.send(call, files, message)? {
                    set_address(call, 4, &moved)?;
                }
            }
            SocketCall::SendMessage => {
                let mut header: [u64; 7] = call.thread.read_words(call.arguments[1])?;
                if let Some(moved) = self.send(call, files, Message::read(call.thread, call.arguments[1])?)? {
                    (header[0], header[1]) = (call.store(&moved)?, moved.len() as u64);
                    call.arguments[1] = call.store_words(&header)?;
                }
            }
            SocketCall::SendMessages => {
                for index in 0..u64::from(call.arguments[2] as u32).min(MOST_MESSAGES) {
                    let message = Message::read(call.thread, call.arguments[1] + index * MESSAGE_BYTES)?;
                    if self.send(call, files, message)?.is_some() {
                        // The caller falls back to `sendmsg`.
                        return Err(Errno::NOSYS.into());
                    }
                }
            }
        }
        Ok(Reply::Run)
    }

    /// Looks at a call that has succeeded, and that [`Sockets::check`] asked to review.
    pub fn review(&mut self, call: &Call, result: u64) -> Review {
        if !matches!(call.number, libc::SYS_accept | libc::SYS_accept4) {
            let _ = self.restore_name(call);
        } else if let Some(peer) = self.foreign_peer(call.thread, result as c_int) {
            self.refusals.add(&format!("a connection from {peer}"));
            return Review::CloseAndRepeat;
        }
        Review::Keep
    }

    /// Notes that the socket in the first argument is the job's, and gives its inode.
    fn adopt(&mut self, call: &Call) -> io::Result<u64> {
        let inode = stat(call.thread.descriptor_link(call.int(0))).map_err(|_| Errno::BADF)?.st_ino;
        self.own.insert(inode);
        Ok(inode)
    }

    fn bind(&mut self, call: &mut Call, files: &mut Files) -> io::Result<()> {
        self.adopt(call)?;
        if let Address::Path(path) = read_address(call.thread, call.arguments[1], call.arguments[2])? {
            let place = files.resolve(call.thread, libc::AT_FDCWD, &path, false)?;
            if let Some(moved) = self.unix.bind(files, &place, &path)? {
                set_address(call, 1, &moved)?;
            }
        }
        Ok(())
    }

    fn connect(&mut self, call: &mut Call, files: &mut Files) -> io::Result<()> {
        let socket = self.adopt(call)?;
        self.diverted.remove(&socket);
        let moved = match read_address(call.thread, call.arguments[1], call.arguments[2])? {
            Address::Unspecified => None,
            // Programs connect a UDP socket to a public address just to learn their own, and that must work.
            Address::Inet(peer)
                if self.is_closed
                    && protocol(call.thread, call.int(0)) == Some(Protocol::Udp)
                    && !self.is_own(Protocol::Udp, peer) =>
            {
                self.diverted.insert(socket, peer);
                let ip: IpAddr = match peer {
                    SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                    SocketAddr::V6(_) => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
                };
                Some(encode_inet((ip, self.dead_end.local_addr()?.port()).into()))
            }
            peer => self.admit(call, files, peer)?,
        };
        moved.map_or(Ok(()), |moved| set_address(call, 1, &moved))
    }

    /// Gives the address to send to in place of the message's own, if any.
    fn send(&mut self, call: &Call, files: &mut Files, message: Message) -> io::Result<Option<Vec<u8>>> {
        let socket = self.adopt(call)?;
        let peer = match self.diverted.get(&socket) {
            _ if message.address != 0 && message.address_length as u32 != 0 => {
                read_address(call.thread, message.address, message.address_length)?
            }
            Some(&peer) => Address::Inet(peer),
            None => return Ok(None),
        };
        if matches!(peer, Address::Inet(peer) if peer.port() == DNS_PORT && self.is_closed) {
            // The host says more to the user than the name server's address does.
            let query = call.thread.read(message.data, message.data_length.min(512) as usize)?;
            if let Some(host) = names::queried_host(&query).filter(|host| !host.ends_with(".arpa")) {
                self.refusals.add(&host);
            }
            return Err(Errno::CONNREFUSED.into());
        }
        self.admit(call, files, peer)
    }

    /// Fails unless the job may reach `peer`. Gives the address to use in its place, if any.
    fn admit(&mut self, call: &Call, files: &mut Files, peer: Address) -> io::Result<Option<Vec<u8>>> {
        let (refused, error) = match peer {
            Address::Path(path) => {
                match self.unix.peer(&files.resolve(call.thread, libc::AT_FDCWD, &path, true)?)? {
                    Peer::Moved(short) => return Ok(Some(short)),
                    Peer::Foreign if self.is_closed => (path.display().to_string(), Errno::CONNREFUSED),
                    Peer::InPlace | Peer::Foreign => return Ok(None),
                }
            }
            _ if !self.is_closed => return Ok(None),
            Address::Inet(peer) => match protocol(call.thread, call.int(0)).ok_or(Errno::AFNOSUPPORT)? {
                Protocol::Tcp if canonical(peer) == self.proxy => return Ok(None),
                protocol if self.is_own(protocol, peer) => return Ok(None),
                _ if !is_local(peer.ip().to_canonical()) => (peer.to_string(), Errno::NETUNREACH),
                // Nothing listens yet, as when a rank starts before its store does.
                protocol if receivers(protocol, peer).is_empty() => return Err(Errno::CONNREFUSED.into()),
                _ => (peer.to_string(), Errno::CONNREFUSED),
            },
            Address::Abstract(name) => match &table::abstract_sockets(&name)[..] {
                [] => return Err(Errno::CONNREFUSED.into()),
                inodes if inodes.iter().all(|inode| self.own.contains(inode)) => return Ok(None),
                _ => (format!("@{}", String::from_utf8_lossy(&name)), Errno::CONNREFUSED),
            },
            // Without CAP_NET_ADMIN, routing messages can only ask the kernel questions.
            Address::Netlink => return Ok(None),
            Address::Unspecified | Address::Other => return Err(Errno::AFNOSUPPORT.into()),
        };
        self.refusals.add(&refused);
        Err(error.into())
    }

    /// A port with no socket is not the job's, since the firewall may forward it.
    fn is_own(&self, protocol: Protocol, peer: SocketAddr) -> bool {
        let receivers =
            if is_local(peer.ip().to_canonical()) { receivers(protocol, peer) } else { Vec::new() };
        !receivers.is_empty() && receivers.iter().all(|row| self.own.contains(&row.inode))
    }

    /// The other end of a TCP connection that the job has accepted, if another program holds it.
    fn foreign_peer(&self, thread: Tracee, accepted: c_int) -> Option<SocketAddr> {
        protocol(thread, accepted)?;
        let (inode, rows) = (stat(thread.descriptor_link(accepted)).ok()?.st_ino, table::rows(Protocol::Tcp));
        let this_end = rows.iter().find(|row| row.inode == inode)?;
        let other_end = rows.iter().find(|row| (row.local, row.remote) == (this_end.remote, this_end.local));
        let is_foreign = match other_end {
            Some(row) => row.inode != 0 && !self.own.contains(&row.inode),
            None => !is_local(this_end.remote.ip()),
        };
        is_foreign.then_some(this_end.remote)
    }

    /// The caller's buffer may be too small for the short address, so only a full-size one is reviewed.
    fn get_name(&self, call: &Call) -> io::Result<Reply> {
        let has_room = read_length(call)? >= size_of::<libc::sockaddr_un>();
        Ok(if has_room { Reply::RunAndReview } else { Reply::Run })
    }

    /// Makes `getsockname` and `getpeername` give the path that the job asked for.
    fn restore_name(&self, call: &Call) -> io::Result<()> {
        let reported = call.thread.read(call.arguments[1], read_length(call)?.min(address::LONGEST))?;
        if let Some(asked) = self.unix.asked_for(&reported) {
            call.thread
                .write(call.arguments[1], &asked[..asked.len().min(size_of::<libc::sockaddr_un>())])?;
            call.thread.write(call.arguments[2], &(asked.len() as u32).to_ne_bytes())?;
        }
        Ok(())
    }
}

impl Message {
    /// From a `struct msghdr`.
    fn read(thread: Tracee, header: u64) -> io::Result<Message> {
        let [address, address_length, parts, part_count] = thread.read_words(header)?;
        let [data, data_length] = if part_count > 0 { thread.read_words(parts)? } else { [0, 0] };
        Ok(Message { address, address_length, data, data_length })
    }
}

/// Whether the tracer can tell where such a socket's messages go.
fn is_checkable(family: c_int, kind: c_int, protocol: c_int) -> bool {
    match family {
        libc::AF_UNIX => true,
        libc::AF_NETLINK => protocol == libc::NETLINK_ROUTE,
        libc::AF_INET | libc::AF_INET6 => matches!(
            (kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK), protocol),
            (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) | (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP)
        ),
        _ => false,
    }
}

fn protocol(thread: Tracee, socket: c_int) -> Option<Protocol> {
    let mut name = [0; 32];
    getxattr(thread.descriptor_link(socket), "system.sockprotoname", &mut name[..]).ok()?;
    match &name[..3] {
        b"TCP" => Some(Protocol::Tcp),
        b"UDP" => Some(Protocol::Udp),
        _ => None,
    }
}

/// The sockets that might get what is sent to an address of this machine.
fn receivers(protocol: Protocol, peer: SocketAddr) -> Vec<Row> {
    let peer = canonical(peer);
    let matches = |row: &Row| {
        (protocol == Protocol::Udp || row.is_listening)
            && row.local.port() == peer.port()
            && (row.local.ip() == peer.ip() || row.local.ip().is_unspecified() || peer.ip().is_unspecified())
    };
    table::rows(protocol).into_iter().filter(matches).collect()
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn read_address(thread: Tracee, address: u64, length: u64) -> io::Result<Address> {
    Ok(Address::parse(&thread.read(address, (length as u32 as usize).min(address::LONGEST))?))
}

/// The `socklen_t` that the third argument points to.
fn read_length(call: &Call) -> io::Result<usize> {
    let bytes = call.thread.read(call.arguments[2], size_of::<u32>())?;
    Ok(u32::from_ne_bytes(bytes.as_chunks().0[0]) as usize)
}

/// The length comes after the address.
fn set_address(call: &mut Call, position: usize, address: &[u8]) -> io::Result<()> {
    (call.arguments[position], call.arguments[position + 1]) = (call.store(address)?, address.len() as u64);
    Ok(())
}
