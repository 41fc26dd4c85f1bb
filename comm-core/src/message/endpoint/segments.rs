//! Two ways to move the data of a rendezvous with no copy on the sender's side.
//!
//! On a network, *segments* go straight from the sender's buffer to the receiver's. In shared
//! memory, a frame *lends* a part of the sender's buffer, and the receiver copies from there.

use super::frame::{Control, DATA_HEAD};
use super::ledger::{Endpoint, Ledger};
use super::request::RequestId;
use crate::base::Result;

/// The most bytes that one frame lends. This limits how long the receiver holds its endpoint's lock
/// while it copies.
const MOST_LENT_BYTES: usize = 1 << 20;
/// The last bytes of a lent message are sent as a copy, and only after the receiver has read the
/// rest. Their arrival proves that the sender had not failed, and so had not reused its buffer,
/// while the receiver was reading. This is the number of those bytes.
const COPIED_END_BYTES: usize = 16;

impl Endpoint {
    /// Lends `peer` the next piece of the first cleared send. Returns true if anything moved.
    pub(super) fn lend_frame(&mut self, id: RequestId, peer: usize) -> Result<bool> {
        let cursor = &mut self.ledger.requests[id].cursor;
        let len = cursor.left().saturating_sub(COPIED_END_BYTES).min(MOST_LENT_BYTES);
        if len == 0 {
            // Only the copied end is left. Send it once the peer has read all that was lent.
            return Ok(self.link.has_sent(peer)? && self.write_data_frame(id, peer)?);
        }
        // SAFETY: the bytes are in the user's buffer. The request keeps the buffer until `has_sent`
        // has returned true above, or until `shut` has made the link release the bytes.
        let is_lent = unsafe { self.link.try_lend(peer, &DATA_HEAD, cursor.next_bytes(len)?) }?;
        if is_lent {
            self.ledger.count_sent(id, peer, len);
        }
        Ok(is_lent)
    }

    /// Once the previous segment of the first cleared send has gone, ends the send if nothing is
    /// left. Otherwise starts the next segment, if the window has room. Returns true if anything
    /// moved.
    pub(super) fn send_segment(&mut self, id: RequestId, peer: usize) -> Result<bool> {
        let previous = self.ledger.pair(peer).outbound.segment;
        if let Some(len) = previous {
            if !self.link.has_sent(peer)? {
                return Ok(false);
            }
            self.ledger.pair(peer).outbound.segment = None;
            self.ledger.count_sent(id, peer, len);
        }
        let left = self.ledger.requests[id].cursor.left();
        let pair = self.ledger.pair(peer);
        if left == 0 {
            pair.outbound.cleared.pop_front();
            self.ledger.complete(id);
            return Ok(true);
        }
        let len = left.min(pair.limits.segment);
        if !pair.outbound.segment_window.has_room(len) {
            return Ok(previous.is_some());
        }
        pair.outbound.segment_window.charge(len);
        pair.outbound.segment = Some(len);
        let bytes = self.ledger.requests[id].cursor.next_bytes(len)?;
        // SAFETY: the cursor keeps these bytes in place until the next `next_bytes`, which comes
        // only after `has_sent` has returned true. After an error, `shut` makes the link release
        // them.
        unsafe { self.link.start_send(peer, bytes) }?;
        Ok(true)
    }

    /// Takes one step in receiving the earliest cleared message from `peer`. If no segment is in
    /// flight, starts the next one. Otherwise checks whether the segment has arrived. Returns true
    /// if anything moved. The link must have segments.
    pub(super) fn receive_segment(&mut self, peer: usize) -> Result<bool> {
        let pair = self.ledger.pair(peer);
        let longest = pair.limits.segment;
        let Some(&recipient) = pair.inbound.cleared.front() else { return Ok(false) };
        let Some(len) = pair.inbound.segment else {
            let len = self.ledger.left(recipient).min(longest);
            self.ledger.pair(peer).inbound.segment = Some(len);
            let room = self.ledger.next_room(recipient, len)?;
            // SAFETY: the room is in the user's buffer or on the heap, so it does not move. It is
            // kept until `filled` is called below, or until `shut` has made the link release it.
            unsafe { self.link.start_recv(peer, room) }?;
            return Ok(true);
        };
        if !self.link.has_received(peer)? {
            return Ok(false);
        }
        let pair = self.ledger.pair(peer);
        pair.inbound.segment = None;
        pair.inbound.segment_window.pass_segment(len);
        if let Some(total) = pair.inbound.segment_window.take_credit() {
            pair.outbound.control.push_back(Control::SegmentCredit(total));
        }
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
