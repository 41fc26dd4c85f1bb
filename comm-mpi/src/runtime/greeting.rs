//! Carries the agreement's greetings, in the library's own memory, since the peers may never come.
//!
//! The receiver does not know a greeting's length, so 8 bytes that give it go first.

use comm_core::wait::Progress;
use comm_core::{Error, Result};

use super::ffi::Parcel;
use super::link::Step;
use super::peers::{Peers, Purpose};
use crate::schedule::GREETING_BYTES;

const PREFIX: usize = 8;
const CAPACITY: usize = PREFIX + GREETING_BYTES;

/// Over TCP, Open MPI sends a message of 64 KiB only after a handshake, which doubles its time. Two
/// shorter ones need none.
const PIECE: usize = 60 << 10;

pub(super) struct Greetings {
    outgoing: Parcel,
    incoming: Parcel,
}

impl Default for Greetings {
    fn default() -> Self {
        Self { outgoing: Parcel::new(vec![0; CAPACITY]), incoming: Parcel::new(vec![0; CAPACITY]) }
    }
}

impl Greetings {
    /// The greeting to send, and the one received.
    pub fn buffers(&mut self) -> (&mut [u8], &[u8]) {
        (&mut self.outgoing.bytes()[PREFIX..], &self.incoming.bytes()[PREFIX..])
    }

    pub fn swap(&mut self, to: usize, len: usize, from: usize) -> Swap<'_> {
        let len = PREFIX + len;
        self.outgoing.bytes()[..PREFIX].copy_from_slice(&(len as u64).to_le_bytes());
        Swap { greetings: self, to, len, from, sent: Some(0), received: Some(0) }
    }
}

pub(super) struct Swap<'a> {
    greetings: &'a mut Greetings,
    to: usize,
    len: usize,
    from: usize,
    /// The bytes that have moved or that MPI is moving; `None` once all have.
    sent: Option<usize>,
    received: Option<usize>,
}

impl Swap<'_> {
    fn send(&mut self, peers: &mut Peers, sent: usize) -> Result<Option<usize>> {
        let outgoing = &mut self.greetings.outgoing;
        if !outgoing.test()? {
            return Ok(Some(sent));
        } else if sent == self.len {
            return Ok(None);
        } else if let Some((engine, to)) = peers.nearby(self.to) {
            return Ok(Some(sent + engine.push_bytes(to, &outgoing.bytes()[sent..self.len])?));
        }
        let end = self.len.min(sent + PIECE);
        outgoing.send(peers.comm(), sent..end, peers.to(self.to, Purpose::Collective))?;
        Ok(Some(end))
    }

    fn receive(&mut self, peers: &mut Peers, received: usize) -> Result<Option<usize>> {
        let incoming = &mut self.greetings.incoming;
        if !incoming.test()? {
            return Ok(Some(received));
        }
        let prefix = incoming.bytes().first_chunk().filter(|_| received > 0);
        match prefix.map(|prefix| u64::from_le_bytes(*prefix)) {
            Some(len) if len > CAPACITY as u64 => {
                return Err(Error::backend(format!(
                    "rank {} sent a malformed greeting",
                    self.from
                )));
            }
            Some(len) if len <= received as u64 => return Ok(None),
            _ => {}
        }
        if let Some((engine, from)) = peers.nearby(self.from) {
            return Ok(Some(
                received + engine.pull_bytes(from, &mut incoming.bytes()[received..])?,
            ));
        }
        incoming.recv(peers.comm(), received, peers.from(self.from, Purpose::Collective))?;
        Ok(Some(received + PIECE))
    }
}

impl Step for Swap<'_> {
    fn poll(&mut self, peers: &mut Peers) -> Result<Progress> {
        let before = (self.sent, self.received);
        self.sent = self.sent.map_or(Ok(None), |sent| self.send(peers, sent))?;
        self.received = self.received.map_or(Ok(None), |received| self.receive(peers, received))?;
        let now = (self.sent, self.received);
        Ok(Progress::of(now == (None, None), now != before))
    }

    fn awaited(&self) -> Vec<usize> {
        self.sent.map(|_| self.to).into_iter().chain(self.received.map(|_| self.from)).collect()
    }
}
