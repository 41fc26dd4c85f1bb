//! The server's end of one connection. No method blocks. If the table has no room for an incoming
//! value, the value is discarded as it arrives.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags};

use super::connection::Connection;
use super::protocol::{
    CHECK, Dialect, FULL, GET, NOT_READY, ONE_KEY, PADDING_KEY, READY, SET, VALIDATE, VALIDATION,
    Will,
};
use super::table::{Table, Value};

/// How many of one client's requests, or pieces of a value, are served before the server moves on
/// to its other clients.
const MAX_STEPS: usize = 16;
/// How much of a value is read at a time.
const PIECE_BYTES: usize = 64 << 10;

pub(super) struct Peer {
    connection: Connection,
    /// True once the peer has sent `VALIDATE`, which must be its first request.
    has_validated: bool,
    /// True once the peer has sent a `CHECK` for a key with the table's `rank_prefix`, as the
    /// greeting of each of our clients does. Until then the connection counts as unidentified, and
    /// the server may close it.
    is_client: bool,
    incoming: Option<Incoming>,
    /// Whether a value has been discarded since the last `CHECK`.
    has_overflowed: bool,
    /// The pieces of the answer that have not been sent yet, in reverse order.
    unsent: Vec<Arc<Value>>,
    /// How many bytes of the next piece have been sent.
    sent: usize,
    /// The wills that this peer has left: keys to set, with their values, when the connection
    /// closes.
    wills: HashMap<Will, Arc<Value>>,
}

/// A `SET` whose value has not all come.
struct Incoming {
    key: String,
    /// The part of the value that has arrived, or `None` if the value is being discarded.
    value: Option<Value>,
    /// How many bytes of the value have yet to arrive.
    missing: usize,
}

impl Peer {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            has_validated: false,
            is_client: false,
            incoming: None,
            has_overflowed: false,
            unsent: Vec::new(),
            sent: 0,
            wills: HashMap::new(),
        }
    }

    pub fn is_client(&self) -> bool {
        self.is_client
    }

    /// The socket, and the event to wait for. No request is read while an answer is unsent.
    pub fn poll_fd(&self) -> PollFd<'_> {
        let events = if self.unsent.is_empty() { PollFlags::IN } else { PollFlags::OUT };
        PollFd::new(self.connection.socket(), events)
    }

    /// Serves the peer's requests as far as possible without waiting. Returns false once the
    /// connection is to be closed.
    pub fn serve(&mut self, table: &Table) -> bool {
        for _ in 0..MAX_STEPS {
            match self.step(table) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => {
                    self.execute_wills(table);
                    return false;
                }
            }
        }
        true
    }

    /// Stores the values that the peer asked to have set when it disconnects (its wills). A key
    /// that already has a value is left alone.
    fn execute_wills(&mut self, table: &Table) {
        for (will, value) in self.wills.drain() {
            if table.get(&will.key).is_none() {
                table.set(&will.key, value);
            }
            table.release(&will);
        }
    }

    /// Sends what is left of the last answer, and then reads one request or one piece of a value.
    /// Fails with `WouldBlock` if the socket is not ready. Any other error ends the connection.
    fn step(&mut self, table: &Table) -> io::Result<()> {
        self.flush()?;
        if self.incoming.is_none() {
            self.handle_request(table)?;
        }
        self.receive(table)
    }

    /// Sends the rest of the last answer. Fails with `WouldBlock` if the socket's buffer fills.
    fn flush(&mut self) -> io::Result<()> {
        while let Some(piece) = self.unsent.last() {
            self.sent += self.connection.write_some(&piece.bytes[self.sent..])?;
            if self.sent == piece.bytes.len() {
                self.unsent.pop();
                self.sent = 0;
            }
        }
        Ok(())
    }

    /// Carries out one request, or begins a `SET`. If the request has not all arrived, this fails
    /// with `WouldBlock`, and the next call parses it again from its start.
    fn handle_request(&mut self, table: &Table) -> io::Result<()> {
        let mut request = RequestReader { connection: &mut self.connection, len: 0 };
        let opcode: [u8; 1] = request.array()?;
        match (opcode, self.has_validated) {
            ([VALIDATE], false) if request.array()? == VALIDATION => self.has_validated = true,
            ([SET], true) => {
                let key = request.key()?;
                let missing = request.length(Dialect::Ours.max_value_bytes())?;
                // If `value` is `None`, the bytes are discarded as they arrive. That happens to the
                // greeting's padding, and to a value that the table has no memory for.
                let is_padding = key.as_bytes() == PADDING_KEY;
                let value = if is_padding { None } else { table.allocate(&key, missing).ok() };
                // An empty value that cancels a `Will` takes effect even if it is discarded.
                let is_cancellation = missing == 0 && Will::parse(&key).is_some();
                if value.is_none() && !is_padding && !is_cancellation {
                    self.has_overflowed = true;
                }
                self.incoming = Some(Incoming { key, value, missing });
            }
            ([CHECK], true) if request.array()? == ONE_KEY => {
                let key = request.key()?;
                if table.is_for_ranks(&key) {
                    self.is_client = true;
                }
                // `SET` has no answer, so the next `CHECK` reports a discarded value. The `take`
                // clears the flag, so each overflow is reported once.
                let answer = if std::mem::take(&mut self.has_overflowed) {
                    FULL
                } else if table.get(&key).is_some() {
                    READY
                } else {
                    NOT_READY
                };
                self.unsent = vec![Value::uncharged(&[answer])];
            }
            ([GET], true) => {
                let value = table.get(&request.key()?).ok_or(ErrorKind::NotFound)?;
                let len = (value.bytes.len() as u64).to_ne_bytes();
                // `unsent` is in reverse order, so the length goes out first.
                self.unsent = vec![value, Value::uncharged(&len)];
            }
            _ => return Err(ErrorKind::InvalidData.into()),
        }
        // The whole request has been parsed, so its bytes can now be consumed.
        request.connection.take(request.len).map(drop)
    }

    /// Reads a piece of the incoming value, if there is one, and stores the value once it is whole.
    fn receive(&mut self, table: &Table) -> io::Result<()> {
        let Some(incoming) = &mut self.incoming else { return Ok(()) };
        let len = incoming.missing.min(PIECE_BYTES);
        let piece = self.connection.take(len)?.ok_or(ErrorKind::WouldBlock)?;
        incoming.missing -= len;
        if let Some(value) = &mut incoming.value {
            value.bytes.extend(piece);
        }
        if let Some(whole) = self.incoming.take_if(|incoming| incoming.missing == 0) {
            self.store(&whole.key, whole.value.map(Arc::new), table);
        }
        Ok(())
    }

    /// Stores a value that has arrived whole, or records or cancels a will (a value to store when
    /// this peer disconnects). `value` is `None` if it was discarded.
    fn store(&mut self, key: &str, value: Option<Arc<Value>>, table: &Table) {
        match (Will::parse(key), value) {
            // An ordinary key.
            (None, Some(value)) => table.set(key, value),
            (None, None) => {}
            (Some(will), Some(value)) if !value.bytes.is_empty() => {
                // The will of an unidentified connection is ignored. The server may close such a
                // connection without calling `execute_wills`. Then `table.hold` would never be
                // undone, and the table would keep the session's keys for ever.
                if self.is_client {
                    table.hold(&will);
                    self.wills.insert(will, value);
                }
            }
            // An empty or discarded value cancels the will.
            (Some(will), _) => {
                if self.wills.remove(&will).is_some() {
                    table.release(&will);
                }
            }
        }
    }
}

/// Reads the fields of a request without consuming them. A field that has not all arrived gives
/// `WouldBlock`.
struct RequestReader<'a> {
    connection: &'a mut Connection,
    /// How many bytes of the request have been read.
    len: usize,
}

impl RequestReader<'_> {
    fn bytes(&mut self, len: usize) -> io::Result<&[u8]> {
        let start = self.len;
        self.len += len;
        let request = self.connection.peek(self.len)?.ok_or(ErrorKind::WouldBlock)?;
        Ok(&request[start..])
    }

    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        self.bytes(N)?.try_into().map_err(io::Error::other)
    }

    /// Reads a length, and fails if it is over `limit`.
    fn length(&mut self, limit: usize) -> io::Result<usize> {
        match usize::try_from(u64::from_ne_bytes(self.array()?)) {
            Ok(len) if len <= limit => Ok(len),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }

    fn key(&mut self) -> io::Result<String> {
        let len = self.length(Dialect::Ours.max_key_bytes())?;
        String::from_utf8(self.bytes(len)?.into()).map_err(io::Error::other)
    }
}
