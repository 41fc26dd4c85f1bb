//! The sends and receives of a collective that every rank has entered.
//!
//! On a fabric they move as segments, straight between the buffers. Through shared memory or a
//! transport they are copied piece by piece.

use std::collections::VecDeque;

use comm_core::wait::Progress;
use comm_core::{Error, Result};

use super::directory::Directory;
use super::membership::Membership;
use super::step::{Peers, Step};
use crate::network::RequestId;
use crate::protocol::Traffic;

/// How many segments of one send or receive may be in flight. A long segment begins with a
/// handshake. With several in flight, one segment's handshake overlaps with the data of the
/// segments before it.
const SEGMENTS_IN_FLIGHT: usize = 4;

/// One send or receive. `B` is the type of its bytes.
struct Flow<B> {
    peer: usize,
    /// The length of the whole flow.
    total: usize,
    /// The bytes that have neither moved nor been given to the fabric.
    rest: B,
    /// The segments that are in flight on the fabric, oldest first.
    requests: VecDeque<RequestId>,
    is_done: bool,
}

impl<B: AsRef<[u8]>> Flow<B> {
    fn new(peer: usize, rest: B) -> Self {
        let total = rest.as_ref().len();
        Self { peer, total, is_done: total == 0, rest, requests: VecDeque::new() }
    }

    fn has_segment_to_start(&self) -> bool {
        !self.rest.as_ref().is_empty() && self.requests.len() < SEGMENTS_IN_FLIGHT
    }

    /// The length of the next segment, which is at most `limit`.
    fn next_segment_len(&self, peers: &Peers<'_, '_>, limit: usize) -> usize {
        peers.view.segment_bytes(self.total).min(limit).min(self.rest.as_ref().len())
    }

    /// If the oldest segment in flight has ended, removes its request, updates `is_done` and
    /// returns true.
    fn finish_segment(&mut self, peers: &mut Peers<'_, '_>) -> Result<bool> {
        let Some(&oldest) = self.requests.front() else { return Ok(false) };
        if !peers.view.test(oldest)? {
            return Ok(false);
        }
        self.requests.pop_front();
        self.is_done = self.requests.is_empty() && self.rest.as_ref().is_empty();
        Ok(true)
    }
}

impl Flow<&[u8]> {
    /// Moves the send forward by at most `segment` bytes, without waiting. On a fabric, this either
    /// starts the next segment or tests the oldest one. Returns true if it made progress.
    fn advance(&mut self, peers: &mut Peers<'_, '_>, segment: usize) -> Result<bool> {
        if !peers.takes_segments(self.peer) {
            return self.send_by_copy(peers, segment);
        }
        // A send cannot be cancelled, so none is begun in a collective that is known to fail.
        if !self.has_segment_to_start() || peers.view.collective_cannot_complete() {
            return self.finish_segment(peers);
        }
        let len = self.next_segment_len(peers, segment);
        // `len` is at most `rest.len()`, so the split cannot fail.
        let bytes = self.rest.split_off(..len).unwrap_or_default();
        let lane = peers.directory.lane_to(self.peer, Traffic::Collectives);
        // SAFETY: the `Flows` that owns this flow borrows `bytes`, so they stay in place and
        // unchanged. Before that borrow ends, the drop of `Flows` releases any unfinished request.
        self.requests.push_back(unsafe { peers.view.start_send(lane, bytes) }?);
        Ok(true)
    }

    /// Copies at most `limit` more bytes into shared memory or a packet. The send is done only once
    /// all the copies have been flushed. Returns true if it made progress.
    fn send_by_copy(&mut self, peers: &mut Peers<'_, '_>, limit: usize) -> Result<bool> {
        let len = limit.min(self.rest.len());
        let sent = if len > 0 { peers.push(self.peer, &self.rest[..len])? } else { 0 };
        self.rest = &self.rest[sent..];
        self.is_done = self.rest.is_empty() && peers.is_flushed(self.peer)?;
        Ok(sent > 0 || self.is_done)
    }
}

impl Flow<&mut [u8]> {
    /// Moves the receive forward without waiting. On a fabric, this either starts the next segment,
    /// of at most `segment` bytes, or tests the oldest one. Returns true if it made progress.
    fn advance(&mut self, peers: &mut Peers<'_, '_>, segment: usize) -> Result<bool> {
        if !peers.takes_segments(self.peer) {
            return self.receive_by_copy(peers);
        }
        if !self.has_segment_to_start() {
            return self.finish_segment(peers);
        }
        let len = self.next_segment_len(peers, segment);
        // `len` is at most `rest.len()`, so the split cannot fail.
        let buffer = self.rest.split_off_mut(..len).unwrap_or_default();
        let lane = peers.directory.lane_from(self.peer, Traffic::Collectives);
        // SAFETY: the `Flows` that owns this flow borrows `buffer`. Nothing else touches `buffer`,
        // because it has been split off from `rest`. Before the borrow ends, the drop of `Flows`
        // releases any unfinished request.
        self.requests.push_back(unsafe { peers.view.start_recv(lane, buffer) }?);
        Ok(true)
    }

    /// Copies the next piece out of shared memory or a packet. Returns false if none has arrived.
    fn receive_by_copy(&mut self, peers: &mut Peers<'_, '_>) -> Result<bool> {
        let len = peers.pull(self.peer, self.rest)?;
        // The slice is moved out of `self`, so that its unfilled end keeps the full lifetime.
        let buffer = std::mem::take(&mut self.rest);
        self.rest = &mut buffer[len..];
        self.is_done = self.rest.is_empty();
        Ok(len > 0)
    }
}

/// The sends and receives of one step of a schedule. Dropping it takes the buffers back from the
/// fabric, even during a panic.
pub struct Flows<'a> {
    membership: &'a Membership,
    sends: Vec<Flow<&'a [u8]>>,
    receives: Vec<Flow<&'a mut [u8]>>,
    /// The length of the longest segment. A long transfer is cut into segments so that the wait
    /// sees progress, and does not time out.
    segment: usize,
    /// Scratch space for `advance_each`.
    busy: Vec<usize>,
}

impl<'a> Flows<'a> {
    /// Prepares `sends` and `receives`, each of which is a peer and a buffer. Nothing moves until
    /// the result is polled.
    pub fn new(
        membership: &'a Membership,
        sends: &[(usize, &'a [u8])],
        receives: &'a mut [(usize, &mut [u8])],
        segment: usize,
    ) -> Self {
        let sends = sends.iter().map(|&(peer, bytes)| Flow::new(peer, bytes)).collect();
        let receives = receives.iter_mut().map(|(peer, buffer)| Flow::new(*peer, &mut **buffer));
        Self { membership, sends, receives: receives.collect(), segment, busy: Vec::new() }
    }

    /// Makes the fabric give back the buffers of all unfinished segments, because the call has
    /// failed with `error`.
    pub fn release(&mut self, error: impl FnOnce() -> Error) {
        let receives = self.receives.iter_mut().flat_map(|flow| flow.requests.drain(..));
        let sends = self.sends.iter_mut().flat_map(|flow| flow.requests.drain(..));
        let requests: Vec<RequestId> = receives.chain(sends).collect();
        if !requests.is_empty() {
            // `with` fails only in a forked child or a re-entrant call, and neither may use the
            // fabric.
            _ = self.membership.with(|view| view.release(&requests, &error()));
        }
    }
}

impl Drop for Flows<'_> {
    /// Releases the requests that a panic has left unfinished. After a success all have ended, and
    /// after an error the caller has already called `release`.
    fn drop(&mut self) {
        self.release(|| Error::backend("a panic interrupted a transfer"));
    }
}

/// Calls `advance` on each unfinished flow. Returns true if any flow made progress.
///
/// To keep each peer's data in order, a flow is skipped while an earlier flow with the same peer
/// still has bytes in `rest`. `busy` is scratch space for the list of such peers.
fn advance_each<B: AsRef<[u8]>>(
    flows: &mut [Flow<B>],
    busy: &mut Vec<usize>,
    mut advance: impl FnMut(&mut Flow<B>) -> Result<bool>,
) -> Result<bool> {
    busy.clear();
    let mut has_moved = false;
    for flow in flows {
        if flow.is_done || busy.contains(&flow.peer) {
            continue;
        }
        has_moved |= advance(flow)?;
        if !flow.rest.as_ref().is_empty() {
            busy.push(flow.peer);
        }
    }
    Ok(has_moved)
}

impl Flows<'_> {
    /// The peer of each unfinished flow.
    fn unfinished(&self) -> impl Iterator<Item = usize> {
        let sends = self.sends.iter().filter(|flow| !flow.is_done).map(|flow| flow.peer);
        let receives = self.receives.iter().filter(|flow| !flow.is_done).map(|flow| flow.peer);
        sends.chain(receives)
    }
}

impl Step for Flows<'_> {
    fn poll(&mut self, peers: &mut Peers<'_, '_>) -> Result<Progress> {
        let Self { sends, receives, segment, busy, .. } = self;
        let has_received = advance_each(receives, busy, |flow| flow.advance(peers, *segment))?;
        let has_sent = advance_each(sends, busy, |flow| flow.advance(peers, *segment))?;
        Ok(Progress::of(self.unfinished().next().is_none(), has_received || has_sent))
    }

    fn awaited(&self) -> Vec<usize> {
        self.unfinished().collect()
    }

    fn needs_network(&self, directory: &Directory) -> bool {
        self.unfinished().any(|peer| directory.nearby[peer].is_none())
    }
}
