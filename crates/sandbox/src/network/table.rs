//! The machine's sockets, as /proc/net lists them.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Tcp,
    Udp,
}

pub struct Row {
    /// IPv4 addresses are given as such, also for an IPv6 socket.
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub is_listening: bool,
    pub user: u32,
    /// 0 once the socket has been closed.
    pub inode: u64,
}

pub fn rows(protocol: Protocol) -> Vec<Row> {
    let files = match protocol {
        Protocol::Tcp => ["/proc/net/tcp", "/proc/net/tcp6"],
        Protocol::Udp => ["/proc/net/udp", "/proc/net/udp6"],
    };
    files.map(|file| fs::read_to_string(file).unwrap_or_default()).concat().lines().filter_map(row).collect()
}

fn row(line: &str) -> Option<Row> {
    const LISTEN: &str = "0A";
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, remote, state, _, _, _, user, _, inode, ..] = fields[..] else { return None };
    Some(Row {
        local: endpoint(local)?,
        remote: endpoint(remote)?,
        is_listening: state == LISTEN,
        user: user.parse().ok()?,
        inode: inode.parse().ok()?,
    })
}

/// The address is printed as 32-bit words, each in the machine's byte order.
fn endpoint(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let short = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = short.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// The inodes of the Unix sockets that are bound to an abstract name, and can be connected or sent to.
pub fn abstract_sockets(name: &[u8]) -> Vec<u64> {
    const LISTENING: &str = "00010000";
    const DATAGRAM: &str = "0002";
    let shown = format!("@{}", String::from_utf8_lossy(name).replace('\0', "@"));
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let inode_of = |line: &str| {
        let fields: Vec<_> = line.strip_suffix(&shown)?.split_whitespace().collect();
        let [_, _, _, flags, kind, _, inode] = fields[..] else { return None };
        (flags == LISTENING || kind == DATAGRAM).then(|| inode.parse().ok())?
    };
    String::from_utf8_lossy(&table).lines().filter_map(inode_of).collect()
}

/// Whether the address is one of this machine's. The kernel routes to those from themselves. Nothing is sent.
pub fn is_local(ip: IpAddr) -> bool {
    let source = || {
        let any: IpAddr =
            if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let probe = UdpSocket::bind((any, 0))?;
        probe.connect((ip, 1))?;
        probe.local_addr()
    };
    ip.is_loopback() || ip.is_unspecified() || source().is_ok_and(|source| source.ip() == ip)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_of_both_families_are_read() {
        for (text, expected) in [
            ("0100007F:1F90", "127.0.0.1:8080"),
            ("0000000000000000FFFF00000100007F:0050", "127.0.0.1:80"),
            ("00000000000000000000000001000000:0050", "[::1]:80"),
        ] {
            assert_eq!(endpoint(text), expected.parse().ok());
        }
    }
}
