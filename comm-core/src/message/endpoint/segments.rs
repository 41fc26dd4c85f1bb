//! Cleared data that moves with no copy on the sender's side.
//!
//! On a network, *segments* go straight from the sender's buffer to the receiver's. In shared
//! memory, a frame *lends* a part of the sender's buffer, and the receiver copies from there.

use super::frame::DATA_HEAD;
use super::ledger::{Endpoint, Ledger};
use super::request::RequestId;
use crate::base::Result;

/// The most that one frame lends. It bounds how long the reader holds its endpoint's lock.
const MOST_LENT_BYTES: usize = 1 << 20;
/// This much of the end of a lent message goes as a copy, once the rest has been read. It proves to
/// the receiver that the sender had not failed and taken its buffer back by then.
const COPIED_END_BYTES: usize = 16;

impl Endpoint {
    /// Lends `peer` the next piece of the first cleared send. Returns true if anything moved.
    pub(super) fn lend_frame(&mut self, id: RequestId, peer: usize) -> Result<bool> {
        let cursor = &mut self.ledger.requests[id].cursor;
        let len = cursor.left().saturating_sub(COPIED_END_BYTES).min(MOST_LENT_BYTES);
        if len == 0 {
            return Ok(self.link.has_sent(peer)? && self.write_data_frame(id, peer)?);
        }
        // SAFETY: the bytes are the user's buffer. The request keeps that until `has_sent` has
        // returned true above, or until `shut` has made the link release it.
        let is_lent = unsafe { self.link.try_lend(peer, &DATA_HEAD, cursor.next_bytes(len)?) }?;
        if is_lent {
            self.ledger.count_sent(id, peer, len);
        }
        Ok(is_lent)
    }

    /// Starts the next segment of the first cleared send, once the last one has gone. Returns true
    /// if anything moved.
    pub(super) fn send_segment(&mut self, id: RequestId, peer: usize) -> Result<bool> {
        if let Some(len) = self.ledger.pair(peer).outbound.segment {
            if !self.link.has_sent(peer)? {
                return Ok(false);
            }
            self.ledger.count_sent(id, peer, len);
        }
        let left = self.ledger.requests[id].cursor.left();
        let pair = self.ledger.pair(peer);
        if left == 0 {
            pair.outbound.segment = None;
            pair.outbound.cleared.pop_front();
            self.ledger.complete(id);
            return Ok(true);
        }
        let len = left.min(pair.limits.segment);
        pair.outbound.segment = Some(len);
        let bytes = self.ledger.requests[id].cursor.next_bytes(len)?;
        // SAFETY: the cursor keeps these bytes in place until it is asked for the next, which is
        // after `has_sent` has returned true. Otherwise `shut` makes the link release them.
        unsafe { self.link.start_send(peer, bytes) }?;
        Ok(true)
    }

    /// Starts or ends a segment of the earliest message that this rank has cleared `peer` to send.
    /// Returns true if anything moved.
    #[inline(always)]
    pub(super) fn receive_segment(&mut self, peer: usize) -> Result<bool> {
        let pair = self.ledger.pair(peer);
        let longest = pair.limits.segment;
        let Some(&recipient) = pair.inbound.cleared.front().filter(|_| longest > 0) else {
            return Ok(false);
        };
        let Some(len) = pair.inbound.segment else {
            let len = self.ledger.left(recipient).min(longest);
            self.ledger.pair(peer).inbound.segment = Some(len);
            let room = self.ledger.next_room(recipient, len)?;
            // SAFETY: the room is the user's buffer or on the heap. It is kept until `filled`
            // below, or until `shut` has made the link release it.
            unsafe { self.link.start_recv(peer, room) }?;
            return Ok(true);
        };
        if !self.link.has_received(peer)? {
            return Ok(false);
        }
        self.ledger.pair(peer).inbound.segment = None;
        if self.ledger.filled(recipient, peer, len)? {
            self.ledger.pair(peer).inbound.cleared.pop_front();
        }
        Ok(true)
    }
}

impl Ledger {
    fn count_sent(&mut self, id: RequestId, peer: usize, len: usize) {
        self.requests[id].cursor.moved += len;
        self.call_of(id).has_moved = true;
        self.pair(peer).moves += 1;
    }
}
