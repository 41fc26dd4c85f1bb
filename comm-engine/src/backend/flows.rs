//! The sends and receives of a collective that every rank has entered.
//!
//! On a fabric they move as segments, straight between the buffers. Through shared memory or a
//! transport they are copied piece by piece.

use comm_core::wait::Progress;
use comm_core::{Error, Result};

use super::membership::Membership;
use super::step::{Peers, Step};
use crate::network::RequestId;
use crate::protocol::Traffic;

/// One send or receive. `B` is the type of its bytes.
struct Flow<B> {
    peer: usize,
    /// The bytes that have neither moved nor been given to the fabric.
    rest: B,
    /// The segment that the fabric has.
    request: Option<RequestId>,
    is_done: bool,
}

impl<B: AsRef<[u8]>> Flow<B> {
    fn new(peer: usize, rest: B) -> Self {
        Self { peer, is_done: rest.as_ref().is_empty(), rest, request: None }
    }

    /// Tests the segment that was given to the fabric, and returns true if it has ended.
    fn finish_segment(&mut self, peers: &mut Peers<'_, '_>, request: RequestId) -> Result<bool> {
        let has_ended = peers.view.test(request)?;
        if has_ended {
            self.request = None;
            self.is_done = self.rest.as_ref().is_empty();
        }
        Ok(has_ended)
    }
}

impl Flow<&[u8]> {
    /// Moves the send forward by at most `segment` bytes, without waiting. Returns true if it made
    /// progress.
    fn advance(&mut self, peers: &mut Peers<'_, '_>, segment: usize) -> Result<bool> {
        if let Some(request) = self.request {
            return self.finish_segment(peers, request);
        }
        let len = segment.min(self.rest.len());
        if !peers.takes_segments(self.peer) {
            let sent = if len > 0 { peers.push(self.peer, &self.rest[..len])? } else { 0 };
            self.rest = &self.rest[sent..];
            self.is_done = self.rest.is_empty() && peers.is_flushed(self.peer)?;
            return Ok(sent > 0 || self.is_done);
        }
        // A send cannot be cancelled, so none is begun in a collective that is known to fail.
        if peers.view.is_collective_doomed() {
            return Ok(false);
        }
        let bytes = self.rest.split_off(..len).unwrap_or_default();
        let lane = peers.directory.lane_to(self.peer, Traffic::Collectives);
        // SAFETY: `Flows` borrows the bytes, and its drop releases the request.
        self.request = Some(unsafe { peers.view.start_send(lane, bytes) }?);
        Ok(true)
    }
}

impl Flow<&mut [u8]> {
    /// Moves the receive forward without waiting. Returns true if it made progress.
    fn advance(&mut self, peers: &mut Peers<'_, '_>, segment: usize) -> Result<bool> {
        if let Some(request) = self.request {
            return self.finish_segment(peers, request);
        }
        if !peers.takes_segments(self.peer) {
            let len = peers.pull(self.peer, self.rest)?;
            self.rest = &mut std::mem::take(&mut self.rest)[len..];
            self.is_done = self.rest.is_empty();
            return Ok(len > 0);
        }
        let room = self.rest.split_off_mut(..segment.min(self.rest.len())).unwrap_or_default();
        let lane = peers.directory.lane_from(self.peer, Traffic::Collectives);
        // SAFETY: `Flows` borrows the room, which is no longer part of `rest`, and its drop
        // releases the request.
        self.request = Some(unsafe { peers.view.start_recv(lane, room) }?);
        Ok(true)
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
    pub fn new(
        membership: &'a Membership,
        sends: &[(usize, &'a [u8])],
        receives: &'a mut [(usize, &mut [u8])],
        segment: usize,
    ) -> Self {
        let sends = sends.iter().map(|&(peer, bytes)| Flow::new(peer, bytes)).collect();
        let receives = receives.iter_mut().map(|(peer, room)| Flow::new(*peer, &mut **room));
        Self { membership, sends, receives: receives.collect(), segment, busy: Vec::new() }
    }

    /// Makes the fabric give back the buffers of all unfinished segments, because the call has
    /// failed with `error`.
    pub fn release(&mut self, error: impl FnOnce() -> Error) {
        let receives = self.receives.iter_mut().filter_map(|flow| flow.request.take());
        let sends = self.sends.iter_mut().filter_map(|flow| flow.request.take());
        let requests: Vec<RequestId> = receives.chain(sends).collect();
        if !requests.is_empty() {
            _ = self.membership.with(|view| view.release(&requests, &error()));
        }
    }
}

impl Drop for Flows<'_> {
    fn drop(&mut self) {
        self.release(|| Error::backend("a panic interrupted a transfer"));
    }
}

/// Advances the first unfinished flow of each peer. That keeps one peer's flows in order, and lets
/// those of different peers overlap. `busy` is scratch space for the peers that still have one.
fn advance_each<B>(
    flows: &mut [Flow<B>],
    busy: &mut Vec<usize>,
    mut advance: impl FnMut(&mut Flow<B>) -> Result<bool>,
) -> Result<Progress> {
    busy.clear();
    let mut has_moved = false;
    for flow in flows {
        if flow.is_done || busy.contains(&flow.peer) {
            continue;
        }
        has_moved |= advance(flow)?;
        if !flow.is_done {
            busy.push(flow.peer);
        }
    }
    Ok(Progress::of(busy.is_empty(), has_moved))
}

impl Step for Flows<'_> {
    fn poll(&mut self, peers: &mut Peers<'_, '_>) -> Result<Progress> {
        let Self { sends, receives, segment, busy, .. } = self;
        let was_receiving = receives.iter().any(|flow| !flow.is_done);
        let was_sending = sends.iter().any(|flow| !flow.is_done);
        let received = advance_each(receives, busy, |flow| flow.advance(peers, *segment))?;
        let sent = advance_each(sends, busy, |flow| flow.advance(peers, *segment))?;
        let has_moved = (was_receiving && received != Progress::Blocked)
            || (was_sending && sent != Progress::Blocked);
        Ok(Progress::of(received == Progress::Done && sent == Progress::Done, has_moved))
    }

    fn awaited(&self) -> Vec<usize> {
        let sends = self.sends.iter().filter(|flow| !flow.is_done).map(|flow| flow.peer);
        let receives = self.receives.iter().filter(|flow| !flow.is_done).map(|flow| flow.peer);
        sends.chain(receives).collect()
    }
}
