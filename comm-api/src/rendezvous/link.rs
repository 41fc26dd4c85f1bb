//! A TCP connection that never blocks past a deadline.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use comm_core::{Error, Result};

use super::Patience;

pub(super) struct Link {
    stream: TcpStream,
    /// The part of the next record that has come so far.
    inbox: Vec<u8>,
}

impl Link {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, inbox: Vec::new() })
    }

    /// The next `len` bytes, if they have all come. They stay until they are taken.
    pub fn peek(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        let missing = len.saturating_sub(self.inbox.len());
        match (&self.stream).take(missing as u64).read_to_end(&mut self.inbox) {
            Ok(_) => self.inbox.get(..len).map(Some).ok_or_else(|| ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Takes the next `len` bytes, if they have all come.
    pub fn take(&mut self, len: usize) -> io::Result<Option<Vec<u8>>> {
        let ready = self.peek(len)?.is_some();
        Ok(ready.then(|| self.inbox.drain(..len).collect()))
    }

    /// Waits for the next `len` bytes.
    pub fn read(&mut self, len: usize, patience: &Patience) -> Result<Vec<u8>> {
        patience.until(
            self,
            |link| link.take(len).map_err(|error| broken(&error, patience)),
            |_| Vec::new(),
        )
    }

    pub fn write(&mut self, mut bytes: &[u8], patience: &Patience) -> Result<()> {
        let write = |stream: &mut TcpStream| {
            while !bytes.is_empty() {
                match stream.write(bytes) {
                    Ok(written) => bytes = &bytes[written..],
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                    Err(error) => return Err(broken(&error, patience)),
                }
            }
            Ok(Some(()))
        };
        patience.until(&mut self.stream, write, |_| Vec::new())
    }
}

fn broken(error: &io::Error, patience: &Patience) -> Error {
    patience.error(comm_core::ErrorKind::PeerLost, format!("the connection broke: {error}"))
}
