//! Carries the messages of the agreement, which opens every collective.
//!
//! These messages are copied through the library's own memory and never the user's, because the
//! peers may never enter the call. The receiver does not know a message's length, so a prefix gives
//! it.

use comm_core::schedule::AGREEMENT_BYTES;
use comm_core::wait::Progress;
use comm_core::{Error, Result};

use super::directory::Directory;
use super::step::{Peers, Step};

/// The prefix is a little-endian word that holds the length of the whole message, prefix included.
const PREFIX_BYTES: usize = 8;
const CAPACITY: usize = PREFIX_BYTES + AGREEMENT_BYTES;

/// A group's two buffers for the agreement, each with space for the prefix.
pub struct AgreementBuffers {
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

impl Default for AgreementBuffers {
    fn default() -> Self {
        Self { outgoing: vec![0; CAPACITY], incoming: vec![0; CAPACITY] }
    }
}

impl AgreementBuffers {
    /// Returns the outgoing buffer and the incoming buffer, without their length prefixes.
    pub fn bodies(&mut self) -> (&mut [u8], &[u8]) {
        (&mut self.outgoing[PREFIX_BYTES..], &self.incoming[PREFIX_BYTES..])
    }

    /// Returns a step that sends the first `len` bytes of the outgoing message `to` one peer, and
    /// receives a message `from` another.
    pub fn swap(&mut self, to: Option<usize>, len: usize, from: Option<usize>) -> Swap<'_> {
        let len = PREFIX_BYTES + len;
        self.outgoing[..PREFIX_BYTES].copy_from_slice(&(len as u64).to_le_bytes());
        Swap { to, unsent: &self.outgoing[..len], from, buffer: &mut self.incoming, received: 0 }
    }
}

/// One send and one receive of the agreement, under way together.
pub struct Swap<'a> {
    /// The peer to send to, or `None` once the message has been sent.
    to: Option<usize>,
    unsent: &'a [u8],
    /// The peer to receive from, or `None` once the whole message has arrived.
    from: Option<usize>,
    buffer: &'a mut [u8],
    received: usize,
}

impl Swap<'_> {
    /// Sends as much of the message as can be sent without waiting. Returns true if it made
    /// progress.
    fn send(&mut self, peers: &mut Peers<'_, '_>, to: usize) -> Result<bool> {
        let mut has_moved = false;
        if !self.unsent.is_empty() {
            let len = peers.push(to, self.unsent)?;
            self.unsent = &self.unsent[len..];
            has_moved = len > 0;
        }
        if self.unsent.is_empty() && peers.is_flushed(to)? {
            self.to = None;
            has_moved = true;
        }
        Ok(has_moved)
    }

    /// Receives as much of the message as has arrived, and clears `self.from` once the length in
    /// the prefix has been reached. Returns true if it made progress.
    fn receive(&mut self, peers: &mut Peers<'_, '_>, from: usize) -> Result<bool> {
        let len = peers.pull(from, &mut self.buffer[self.received..])?;
        self.received += len;
        // The message's length is unknown until the whole prefix has arrived.
        let Some(prefix) = self.buffer[..self.received].first_chunk() else { return Ok(len > 0) };
        let message_len = u64::from_le_bytes(*prefix);
        let received = self.received as u64;
        if message_len < received || message_len > CAPACITY as u64 {
            return Err(Error::backend(format!("rank {from} sent a malformed length")));
        }
        if message_len == received {
            self.from = None;
        }
        Ok(len > 0)
    }
}

impl Step for Swap<'_> {
    fn poll(&mut self, peers: &mut Peers<'_, '_>) -> Result<Progress> {
        let mut has_moved = false;
        if let Some(to) = self.to {
            has_moved |= self.send(peers, to)?;
        }
        if let Some(from) = self.from {
            has_moved |= self.receive(peers, from)?;
        }
        Ok(Progress::of(self.to.is_none() && self.from.is_none(), has_moved))
    }

    fn awaited(&self) -> Vec<usize> {
        self.to.into_iter().chain(self.from).collect()
    }

    fn needs_network(&self, directory: &Directory) -> bool {
        self.to.into_iter().chain(self.from).any(|peer| directory.nearby[peer].is_none())
    }
}
