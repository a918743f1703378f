//! Socket addresses, as system calls take them.

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The size of `sockaddr_storage`.
pub const LONGEST: usize = 128;
/// The size of `sun_path`.
pub const LONGEST_PATH: usize = 108;

pub enum Address {
    Inet(SocketAddr),
    Path(PathBuf),
    /// The name of a Unix socket that has no file.
    Abstract(Vec<u8>),
    Netlink,
    /// `AF_UNSPEC`, with which `connect` undoes a connection.
    Unspecified,
    Other,
}

impl Address {
    pub fn parse(bytes: &[u8]) -> Address {
        let Some((&family, rest)) = bytes.split_first_chunk() else { return Address::Other };
        let inet = |ip: Option<IpAddr>| {
            let port = rest.first_chunk().copied().map(u16::from_be_bytes);
            ip.zip(port).map_or(Address::Other, |pair| Address::Inet(pair.into()))
        };
        match (u16::from_ne_bytes(family).into(), rest) {
            (libc::AF_INET, _) => inet(chunk_at::<4>(rest, 2).map(IpAddr::from)),
            (libc::AF_INET6, _) => inet(chunk_at::<16>(rest, 6).map(IpAddr::from)),
            (libc::AF_UNIX, [0, name @ ..]) => Address::Abstract(name.into()),
            (libc::AF_UNIX, [_, ..]) => {
                let path = rest.split(|&byte| byte == 0).next().unwrap_or(rest);
                Address::Path(OsStr::from_bytes(path).into())
            }
            (libc::AF_NETLINK, _) => Address::Netlink,
            (libc::AF_UNSPEC, _) => Address::Unspecified,
            _ => Address::Other,
        }
    }
}

fn chunk_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

pub fn encode_inet(address: SocketAddr) -> Vec<u8> {
    let start = |family: i32| [(family as u16).to_ne_bytes(), address.port().to_be_bytes()].concat();
    match address.ip() {
        IpAddr::V4(ip) => [&start(libc::AF_INET)[..], &ip.octets(), &[0; 8]].concat(),
        IpAddr::V6(ip) => [&start(libc::AF_INET6)[..], &[0; 4], &ip.octets(), &[0; 4]].concat(),
    }
}

/// `name` is a path and a zero, or a zero and an abstract name. The kernel reports addresses in that form too.
pub fn encode_unix(name: &[u8]) -> Vec<u8> {
    [&(libc::AF_UNIX as u16).to_ne_bytes(), name].concat()
}
