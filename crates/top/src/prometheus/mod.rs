//! Serves snapshots to Prometheus. Nothing is read from the machine until it is scraped.

mod metrics;

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use self::metrics::JobNames;
use crate::Observer;

const MOST_CLIENTS: usize = 128;
const LONGEST_REQUEST: usize = 8192;
const CLIENT_PATIENCE: Duration = Duration::from_secs(3);
/// However often it is scraped, the jobs are asked no more often than this.
const FRESH_FOR: Duration = Duration::from_secs(1);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Exporter {
    listener: TcpListener,
    scrapes: Mutex<Scrapes>,
}

#[derive(Default)]
struct Scrapes {
    observer: Observer,
    names: JobNames,
    latest: Option<(Instant, String)>,
}

/// `PORT` and `:PORT` mean loopback. Any other interface must be named, as in `0.0.0.0:PORT`.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let resolved = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    resolved.ok_or_else(|| "expected PORT or HOST:PORT, such as 19835 or 0.0.0.0:19835".into())
}

impl Exporter {
    pub fn bind(address: SocketAddr) -> io::Result<Exporter> {
        Ok(Exporter { listener: TcpListener::bind(address)?, scrapes: Mutex::default() })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until the process is ended. Each client has a thread, so one that stalls harms only itself.
    pub fn serve(&self) {
        let mut clients = VecDeque::<Weak<TcpStream>>::new();
        thread::scope(|scope| {
            for client in self.listener.incoming() {
                let Ok(client) = client.map(Arc::new) else {
                    // Out of descriptors, perhaps: trying again at once would spin.
                    thread::sleep(Duration::from_millis(100));
                    continue;
                };
                // A scrape is over in moments, so the oldest connection is an idle one.
                clients.retain(|client| client.strong_count() > 0);
                if clients.len() >= MOST_CLIENTS
                    && let Some(oldest) = clients.pop_front().and_then(|oldest| oldest.upgrade())
                {
                    let _ = oldest.shutdown(Shutdown::Both);
                }
                clients.push_back(Arc::downgrade(&client));
                let _ = thread::Builder::new().spawn_scoped(scope, move || self.answer(&client));
            }
        });
    }

    fn answer(&self, mut client: &TcpStream) -> io::Result<()> {
        let request = read_request(client)?;
        let plain = |status, body: &str| (status, "text/plain", body.to_owned());
        let (status, kind, body) =
            match request.as_ref().map(|(method, path)| (method.as_str(), path.as_str())) {
                Some(("GET" | "HEAD", "/metrics")) => ("200 OK", OPEN_METRICS, self.metrics()),
                Some(("GET" | "HEAD", _)) => plain("404 Not Found", "The metrics are at /metrics.\n"),
                Some(_) => plain("501 Not Implemented", "Use GET.\n"),
                None => plain("400 Bad Request", "That was no HTTP request of at most 8 KiB.\n"),
            };
        let length = body.len();
        let body = if request.is_some_and(|(method, _)| method == "HEAD") { "" } else { &body };
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close"
        );
        client.set_write_timeout(Some(CLIENT_PATIENCE))?;
        client.write_all(format!("{head}\r\n\r\n{body}").as_bytes())
    }

    fn metrics(&self) -> String {
        let scrapes = &mut *self.scrapes.lock().unwrap_or_else(PoisonError::into_inner);
        let fresh = scrapes.latest.take().filter(|(taken, _)| taken.elapsed() < FRESH_FOR);
        let latest = fresh.unwrap_or_else(|| {
            let snapshot = scrapes.observer.snapshot();
            (Instant::now(), metrics::encode(&snapshot, &mut scrapes.names, Instant::now()))
        });
        scrapes.latest.insert(latest).1.clone()
    }
}

/// The method, and the path without its query; `None` if the request is malformed or too long.
fn read_request(mut client: &TcpStream) -> io::Result<Option<(String, String)>> {
    let deadline = Instant::now() + CLIENT_PATIENCE;
    let (mut buffer, mut length) = ([0; LONGEST_REQUEST], 0);
    while length < buffer.len() {
        // A timeout of zero is an error, which is what running out of time should be.
        client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match client.read(&mut buffer[length..])? {
            0 => break,
            count => length += count,
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&buffer[..length]) {
            Ok(httparse::Status::Partial) => {}
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|target| target.split('?').next());
                return Ok(request.method.zip(path).map(|(method, path)| (method.into(), path.into())));
            }
            Err(_) => break,
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::parse_address;

    #[test]
    fn loopback_unless_told_otherwise() {
        for (given, meant) in
            [("19835", "127.0.0.1:19835"), (":19835", "127.0.0.1:19835"), ("[::]:1", "[::]:1")]
        {
            assert_eq!(parse_address(given).unwrap().to_string(), meant);
        }
        assert!(["", "70000", "127.0.0.1"].iter().all(|bad| parse_address(bad).is_err()));
    }
}
