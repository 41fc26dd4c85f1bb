//! A TCP connection that never blocks past a deadline.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use comm_core::wait::Wait;
use comm_core::{Error, Result};

use super::polling::poll_until;

pub(super) struct Connection {
    stream: TcpStream,
    /// The part of the next record that has come so far.
    received: Vec<u8>,
}

impl Connection {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, received: Vec::new() })
    }

    /// Returns the next `len` bytes without consuming them, or `None` if they have not all arrived.
    pub fn peek(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        let missing = len.saturating_sub(self.received.len());
        // `read_to_end` returns `Ok` once it has the missing bytes, or the peer has closed the
        // connection. If it fails with `WouldBlock`, the bytes read so far stay in `received`.
        match (&self.stream).take(missing as u64).read_to_end(&mut self.received) {
            Ok(_) if self.received.len() < len => Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) => Ok(Some(&self.received[..len])),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Takes the next `len` bytes, if they have all come.
    pub fn take(&mut self, len: usize) -> io::Result<Option<Vec<u8>>> {
        if self.peek(len)?.is_none() {
            return Ok(None);
        }
        Ok(Some(self.received.drain(..len).collect()))
    }

    /// Waits for the next `len` bytes.
    pub fn read(&mut self, len: usize, wait: Wait<'_>) -> Result<Vec<u8>> {
        poll_until(wait, self, |this| this.take(len).map_err(broken), |_| Vec::new())
    }

    /// Writes as many of `bytes` as the socket's buffer takes, and returns how many that was.
    pub fn write_some(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    /// The socket, for polling.
    pub fn socket(&self) -> &TcpStream {
        &self.stream
    }

    /// Turns this into a blocking stream. Any bytes that were peeked at and not taken are lost.
    pub fn into_blocking(self) -> io::Result<TcpStream> {
        self.stream.set_nonblocking(false).map(|()| self.stream)
    }
}

fn broken(cause: io::Error) -> Error {
    Error::new(comm_core::ErrorKind::PeerLost, format!("the connection broke: {cause}"))
        .with_source(cause)
}
