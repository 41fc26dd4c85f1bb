//! The server's end of one connection. It never blocks, and holds only the bytes that have really come.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags};

use super::connection::Connection;
use super::protocol::{
    CHECK, GET, MAX_KEY_BYTES, MAX_VALUE_BYTES, NOT_READY, ONE_KEY, READY, SET, VALIDATE,
    VALIDATION, WILL,
};
use super::server::Table;

/// How many of one client's requests are served before the others have their turn.
const TURN: usize = 16;

pub(super) struct Peer {
    connection: Connection,
    has_greeted: bool,
    /// The pieces of the answer that have yet to go, last first, and how much of the next has gone.
    unsent: Vec<Arc<[u8]>>,
    sent: usize,
    /// The keys to set when the connection closes, and their values.
    wills: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Peer {
    pub fn new(connection: Connection) -> Self {
        Self { connection, has_greeted: false, unsent: Vec::new(), sent: 0, wills: Vec::new() }
    }

    pub fn has_greeted(&self) -> bool {
        self.has_greeted
    }

    pub fn has_will(&self) -> bool {
        !self.wills.is_empty()
    }

    pub fn poll_fd(&self) -> PollFd<'_> {
        let events = if self.unsent.is_empty() { PollFlags::IN } else { PollFlags::OUT };
        PollFd::new(&self.connection, events)
    }

    /// Does what can be done without waiting. Returns false once the connection is to be closed.
    pub fn serve(&mut self, table: &Table) -> bool {
        let served = (0..TURN).try_for_each(|_| self.flush().and_then(|()| self.answer(table)));
        let is_open = served.err().is_none_or(|error| error.kind() == ErrorKind::WouldBlock);
        if !is_open {
            let due = self.wills.iter().filter(|(key, _)| table.get(key).is_none());
            due.for_each(|(key, value)| table.set(key, value));
        }
        is_open
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(piece) = self.unsent.last() {
            self.sent += self.connection.write_some(&piece[self.sent..])?;
            if self.sent == piece.len() {
                (_, self.sent) = (self.unsent.pop(), 0);
            }
        }
        Ok(())
    }

    /// Carries out one request. It is read from its start each time, until all of it has come.
    fn answer(&mut self, table: &Table) -> io::Result<()> {
        let mut request = Request { connection: &mut self.connection, len: 0 };
        match (request.array()?, self.has_greeted) {
            ([VALIDATE], false) if request.array()? == VALIDATION => self.has_greeted = true,
            ([SET], true) => {
                let (key, value) = (request.blob(MAX_KEY_BYTES)?, request.blob(MAX_VALUE_BYTES)?);
                if let Some(key) = key.strip_suffix(WILL.as_bytes()) {
                    self.wills.retain(|(known, _)| known != key);
                    self.wills.extend((!value.is_empty()).then(|| (key.into(), value)));
                } else {
                    table.set(&key, &value);
                }
            }
            ([CHECK], true) if request.array()? == ONE_KEY => {
                let value = table.get(&request.blob(MAX_KEY_BYTES)?);
                self.unsent = vec![[value.map_or(NOT_READY, |_| READY)].into()];
            }
            ([GET], true) => {
                let value = table.get(&request.blob(MAX_KEY_BYTES)?).ok_or(ErrorKind::NotFound)?;
                let len = (value.len() as u64).to_ne_bytes();
                self.unsent = vec![value, len.into()];
            }
            _ => return Err(ErrorKind::InvalidData.into()),
        }
        request.connection.take(request.len).map(drop)
    }
}

/// The fields of a request. One that has not all come is `WouldBlock`.
struct Request<'a> {
    connection: &'a mut Connection,
    len: usize,
}

impl Request<'_> {
    fn bytes(&mut self, len: usize) -> io::Result<&[u8]> {
        self.len += len;
        Ok(&self.connection.peek(self.len)?.ok_or(ErrorKind::WouldBlock)?[self.len - len..])
    }

    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        self.bytes(N)?.try_into().map_err(io::Error::other)
    }

    fn blob(&mut self, limit: usize) -> io::Result<Vec<u8>> {
        match usize::try_from(u64::from_ne_bytes(self.array()?)) {
            Ok(len) if len <= limit => self.bytes(len).map(Vec::from),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }
}
