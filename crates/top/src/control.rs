//! The socket through which `top`, `release` and the Python API talk to a job's supervisor.
//!
//! It has an abstract address, so nothing is left on disk after a kill. Such addresses have no file
//! permissions, so each side checks the other's user.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vramscope_report::{Location, Report};

const PREFIX: &str = "vramscope/control/";
const LONGEST_MESSAGE: u64 = 256 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Answered by a [`Report`] of the job so far.
    Report,
    /// Answered by a [`Released`] for each of these processes that the job has.
    Release { pids: Vec<u32> },
    /// Answered by the line that allocated each of these live blocks, where that is known.
    Origins { pid: u32, addresses: Vec<u64> },
}

/// What one process did when asked to give memory back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Released {
    pub pid: u32,
    pub role: String,
    /// Why it did nothing, if so.
    pub refusal: Option<String>,
    /// The largest holders of what is still live.
    pub holders: Vec<Holding>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub device: vramscope_report::Device,
    pub holder: String,
    pub bytes: u64,
}

/// A running `vramscope run`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Supervisor {
    address: String,
}

impl Supervisor {
    /// Every supervisor in this network namespace. Those of other users refuse to answer.
    pub fn all() -> Vec<Supervisor> {
        let sockets = std::fs::read("/proc/net/unix").unwrap_or_default();
        let mut addresses: Vec<String> = String::from_utf8_lossy(&sockets)
            .lines()
            .filter_map(|line| line.rsplit_once(" @"))
            .filter(|(_, address)| address.starts_with(PREFIX))
            .map(|(_, address)| address.to_owned())
            .collect();
        addresses.sort();
        addresses.dedup();
        addresses.into_iter().map(|address| Supervisor { address }).collect()
    }

    /// The supervisor that listens under this name.
    pub fn of_run(run: &str) -> Supervisor {
        Supervisor { address: format!("{PREFIX}{run}") }
    }

    pub fn origins(&self, pid: u32, addresses: Vec<u64>) -> io::Result<Vec<Option<Location>>> {
        self.ask(&Request::Origins { pid, addresses }, Duration::from_secs(2))
    }

    pub fn report(&self) -> io::Result<Report> {
        self.ask(&Request::Report, Duration::from_secs(2))
    }

    pub fn release(&self, pids: &[u32]) -> io::Result<Vec<Released>> {
        self.ask(&Request::Release { pids: pids.to_vec() }, Duration::from_secs(60))
    }

    fn ask<T: DeserializeOwned>(&self, request: &Request, patience: Duration) -> io::Result<T> {
        let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&self.address)?)?;
        let connection = Connection::with_own_user(stream, patience)?;
        connection.send(request)?;
        connection.receive()
    }
}

/// The supervisor's end.
pub struct Listener(UnixListener);

impl Listener {
    /// Listens under a name that is unique to this run.
    pub fn bind(run: &str) -> io::Result<Listener> {
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(format!("{PREFIX}{run}"))?).map(Listener)
    }

    /// Waits for the next request. A caller of another user is an error.
    pub fn accept(&self) -> io::Result<(Request, Connection)> {
        let connection = Connection::with_own_user(self.0.accept()?.0, Duration::from_secs(2))?;
        Ok((connection.receive()?, connection))
    }
}

/// Carries one line of JSON each way.
pub struct Connection(UnixStream);

impl Connection {
    fn with_own_user(stream: UnixStream, patience: Duration) -> io::Result<Connection> {
        if rustix::net::sockopt::socket_peercred(&stream)?.uid != rustix::process::geteuid() {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "the job belongs to another user"));
        }
        stream.set_read_timeout(Some(patience))?;
        stream.set_write_timeout(Some(patience))?;
        Ok(Connection(stream))
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        (&self.0).write_all(&line)
    }

    fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut line = String::new();
        BufReader::new((&self.0).take(LONGEST_MESSAGE)).read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_is_found_and_answers() {
        let run = format!("test-{}", std::process::id());
        let listener = Listener::bind(&run).unwrap();
        let supervisor = Supervisor::all().into_iter().find(|found| found.address.ends_with(&run)).unwrap();
        let server = std::thread::spawn(move || {
            let (request, connection) = listener.accept().unwrap();
            connection.send(&Report { dropped_events: 7, ..Report::default() }).unwrap();
            request
        });
        assert_eq!(supervisor.report().unwrap().dropped_events, 7);
        assert_eq!(server.join().unwrap(), Request::Report);
    }
}
