//! A connection to our server, or to torch's `TCPStore`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use comm_core::base::lock;
use comm_core::process::Owner;

use super::Store;
use super::connection::Connection;
use super::protocol::{Dialect, FULL, NOT_READY, OURS, READY};
use super::table::full;

/// How often `wait` asks whether its key exists. `wait` polls instead of blocking in the server,
/// because blocking would hold up other threads' requests on the same connection.
const POLL: Duration = Duration::from_millis(50);

pub(super) struct Client {
    stream: Mutex<TcpStream>,
    dialect: Dialect,
    /// The process that opened the connection. A forked child must not use the connection.
    owner: Owner,
    local_ip: IpAddr,
}

impl Client {
    /// Wraps a connection whose greeting has been answered. The server gets `timeout` for each
    /// later answer.
    pub fn new(
        greeted: Connection,
        dialect: Dialect,
        timeout: Option<Duration>,
    ) -> io::Result<Self> {
        let stream = greeted.into_blocking()?;
        stream.set_read_timeout(timeout)?;
        stream.set_write_timeout(timeout)?;
        let local_ip = stream.local_addr()?.ip();
        Ok(Self { stream: Mutex::new(stream), dialect, owner: Owner::current(), local_ip })
    }

    /// Sends `request`, and reads its answer with `read`. Fails in a forked child, which shares the
    /// parent's socket. Any I/O error shuts the connection down for good.
    fn request<T>(
        &self,
        request: &[u8],
        read: impl FnOnce(&TcpStream) -> io::Result<T>,
    ) -> io::Result<T> {
        self.owner.check().map_err(io::Error::other)?;
        let stream = lock(&self.stream);
        let answer = (&*stream).write_all(request).and_then(|()| read(&stream));
        answer.map_err(|cause| {
            // The connection cannot be used again, since a late answer would be taken for the next
            // request's.
            _ = stream.shutdown(Shutdown::Both);
            match cause.kind() {
                // A blocking socket reports its timeout as `WouldBlock`.
                ErrorKind::WouldBlock => {
                    io::Error::new(ErrorKind::TimedOut, "the server is silent")
                }
                ErrorKind::UnexpectedEof => io::Error::new(cause.kind(), "the server has closed"),
                _ => cause,
            }
        })
    }

    /// Asks the server whether `key` has a value.
    fn has(&self, key: &str) -> io::Result<bool> {
        self.request(&self.dialect.check(key), |stream| match read_array(stream)? {
            [READY] => Ok(true),
            [NOT_READY] => Ok(false),
            _ => Err(not_a_store()),
        })
    }

    /// Reads the value of `key`, which must exist. The answer is a length and then the bytes.
    fn get(&self, key: &str) -> io::Result<Vec<u8>> {
        self.request(&self.dialect.get(key), |stream| {
            let len = u64::from_ne_bytes(read_array(stream)?);
            let limit = Dialect::Ours.max_value_bytes();
            if len > limit as u64 {
                let cause = format!("the value has {len} bytes, over {limit}");
                return Err(io::Error::new(ErrorKind::InvalidData, cause));
            }
            // The buffer grows only as bytes arrive, so a false length cannot make it allocate
            // much.
            let mut value = Vec::new();
            let read = stream.take(len).read_to_end(&mut value)?;
            if read as u64 == len { Ok(value) } else { Err(ErrorKind::UnexpectedEof.into()) }
        })
    }
}

fn read_array<const N: usize>(mut stream: &TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

pub(super) fn not_a_store() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "what answers there is not a rendezvous or a TCPStore")
}

impl Store for Client {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.dialect.check_lengths(key, value)?;
        // `SET` has no answer. So a `CHECK` follows it, whose answer tells whether the server has
        // kept the value. It does not matter which key is checked.
        let mut request = self.dialect.set(key, value);
        request.extend(self.dialect.check(OURS));
        match self.request(&request, read_array)? {
            [READY | NOT_READY] => Ok(()),
            [FULL] => Err(full(value.len())),
            _ => Err(not_a_store()),
        }
    }

    fn wait(&self, key: &str, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        self.dialect.check_lengths(key, &[])?;
        let start = Instant::now();
        while !self.has(key)? {
            let left = timeout.saturating_sub(start.elapsed());
            if left.is_zero() {
                return Ok(None);
            }
            std::thread::sleep(left.min(POLL));
        }
        self.get(key).map(Some)
    }

    fn local_ip(&self) -> Option<IpAddr> {
        Some(self.local_ip)
    }
}
