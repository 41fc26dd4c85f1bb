//! Carries the agreement messages. They use the library's own memory, since the peers may never come.
//!
//! The receiver does not know a message's length, so an 8-byte prefix gives it.

use comm_core::schedule::AGREEMENT_BYTES;
use comm_core::wait::Progress;
use comm_core::{Error, Result};

use super::ffi::OwnedRequest;
use super::peers::{Peers, Pending};
use super::progress::Transfers;
use super::tags::Tag;

const PREFIX: usize = 8;
const CAPACITY: usize = PREFIX + AGREEMENT_BYTES;

/// Over TCP, Open MPI sends a message of 64 KiB only after a handshake, which doubles its time. Two
/// shorter ones need none.
const SEGMENT: usize = 60 << 10;

pub(super) struct AgreementBuffers {
    outgoing: OwnedRequest,
    incoming: OwnedRequest,
}

impl Default for AgreementBuffers {
    fn default() -> Self {
        let buffer = || OwnedRequest::new(vec![0; CAPACITY]);
        Self { outgoing: buffer(), incoming: buffer() }
    }
}

impl AgreementBuffers {
    /// The message to send, and the one received.
    pub fn bodies(&mut self) -> (&mut [u8], &[u8]) {
        (&mut self.outgoing.bytes()[PREFIX..], &self.incoming.bytes()[PREFIX..])
    }

    pub fn swap(&mut self, to: Option<usize>, len: usize, from: Option<usize>) -> Swap<'_> {
        let len = PREFIX + len;
        self.outgoing.bytes()[..PREFIX].copy_from_slice(&(len as u64).to_le_bytes());
        let (sent, received) = (to.and(Some(0)), from.and(Some(0)));
        Swap { buffers: self, to: to.unwrap_or(0), len, from: from.unwrap_or(0), sent, received }
    }
}

/// One step of the agreement: a send, a receive, or both.
pub(super) struct Swap<'a> {
    buffers: &'a mut AgreementBuffers,
    to: usize,
    len: usize,
    from: usize,
    /// The bytes that have moved or that MPI is moving; `None` once all have.
    sent: Option<usize>,
    received: Option<usize>,
}

impl Swap<'_> {
    fn send(&mut self, peers: &mut Peers, sent: usize) -> Result<Option<usize>> {
        let outgoing = &mut self.buffers.outgoing;
        if !outgoing.test()? {
            return Ok(Some(sent));
        } else if sent == self.len {
            return Ok(None);
        } else if let Some((engine, to)) = peers.nearby(self.to) {
            return Ok(Some(sent + engine.push_bytes(to, &outgoing.bytes()[sent..self.len])?));
        }
        let end = self.len.min(sent + SEGMENT);
        outgoing.send(sent..end, peers.to(self.to, Tag::Collective))?;
        Ok(Some(end))
    }

    fn receive(&mut self, peers: &mut Peers, received: usize) -> Result<Option<usize>> {
        let incoming = &mut self.buffers.incoming;
        if !incoming.test()? {
            return Ok(Some(received));
        }
        let prefix = incoming.bytes().first_chunk().filter(|_| received > 0);
        let len = prefix.map(|prefix| u64::from_le_bytes(*prefix));
        if len.is_some_and(|len| len > CAPACITY as u64) {
            return Err(Error::backend(format!("rank {} sent a malformed length", self.from)));
        } else if len.is_some_and(|len| len <= received as u64) {
            return Ok(None);
        } else if let Some((engine, from)) = peers.nearby(self.from) {
            let room = &mut incoming.bytes()[received..];
            return Ok(Some(received + engine.pull_bytes(from, room)?));
        }
        incoming.recv(received, peers.from(self.from, Tag::Collective))?;
        Ok(Some(received + SEGMENT))
    }
}

/// The buffers outlive a failed call, and may be dropped on a thread that cannot call MPI.
impl Drop for Swap<'_> {
    fn drop(&mut self) {
        self.buffers.incoming.cancel();
    }
}

impl Transfers for Swap<'_> {
    fn poll(&mut self, peers: &mut Peers) -> Result<Progress> {
        let before = (self.sent, self.received);
        self.sent = self.sent.map_or(Ok(None), |sent| self.send(peers, sent))?;
        self.received = self.received.map_or(Ok(None), |received| self.receive(peers, received))?;
        let now = (self.sent, self.received);
        Ok(Progress::of(now == (None, None), now != before))
    }

    fn pending(&self) -> Vec<(usize, Pending)> {
        let peers = [self.sent.and(Some(self.to)), self.received.and(Some(self.from))];
        peers.into_iter().flatten().map(|peer| (peer, Pending::Agreement)).collect()
    }
}
