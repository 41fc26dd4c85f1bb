//! Data that has been cleared to send, on a link that moves it straight from buffer to buffer.

use super::Endpoint;
use super::frame::DATA_HEAD;
use crate::base::Result;

/// For a shorter message, waiting for its receive would cost more than a second copy.
const LEAST_LENT: usize = 32 << 10;
/// The most that one frame lends, and so the longest that its reader holds the endpoint's lock.
const MOST_LENT: usize = 1 << 20;
/// The end of a message that is lent goes as a copy, once the rest has been read. It shows the receiver that
/// the sender had not failed, and taken its buffer back, by then.
const COPIED_END: usize = 16;

impl Endpoint {
    /// Whether `peer` is to read a message from the sender's own buffer.
    #[inline(always)]
    pub(super) fn lends(&self, peer: usize, bytes: &[u8]) -> bool {
        bytes.len() >= LEAST_LENT && self.link.can_lend(peer, bytes)
    }

    /// Advances the first of `peer`'s cleared sends, which is lent.
    pub(super) fn lend_frame(&mut self, id: usize, peer: usize) -> Result<bool> {
        let len = self.state.requests[id].left().saturating_sub(COPIED_END).min(MOST_LENT);
        if len == 0 {
            return Ok(self.link.test(peer, true)? && self.send_frame(id, peer, false)?);
        }
        // SAFETY: the bytes are the user's, and the request ends only above or after `release`.
        let is_sent =
            unsafe { self.link.try_lend(peer, &DATA_HEAD, self.state.requests[id].segment(len)?) }?;
        if is_sent {
            self.state.count_sent(id, peer, len);
        }
        Ok(is_sent)
    }

    /// Advances the first of `peer`'s cleared sends.
    pub(super) fn send_segment(&mut self, id: usize, peer: usize) -> Result<bool> {
        if let Some(len) = self.state.pair(peer).out.segment {
            if !self.link.test(peer, true)? {
                return Ok(false);
            }
            self.state.count_sent(id, peer, len);
        }
        let len = self.state.requests[id].left().min(self.state.pair(peer).limits.segment);
        self.state.pair(peer).out.segment = Some(len).filter(|&len| len > 0);
        if len == 0 {
            self.state.pair(peer).out.cleared.pop_front();
            self.state.complete(id);
            return Ok(true);
        }
        // SAFETY: a request keeps its segment until it is asked for the next, and ends only above or
        // after `release`.
        unsafe { self.link.start_send(peer, self.state.requests[id].segment(len)?) }.map(|()| true)
    }

    /// Advances the first of the messages that this rank has cleared `peer` to send.
    pub(super) fn receive_segment(&mut self, peer: usize) -> Result<bool> {
        let pair = self.state.pair(peer);
        let (Some(&target), most @ 1..) = (pair.into.cleared.front(), pair.limits.segment) else {
            return Ok(false);
        };
        let Some(len) = pair.into.segment else {
            let len = self.state.left(target).min(most);
            self.state.pair(peer).into.segment = Some(len);
            // SAFETY: the room is on the heap or the user's, and is kept until `filled` or `release`.
            return unsafe { self.link.start_recv(peer, self.state.room(target, len)?) }
                .map(|()| true);
        };
        if !self.link.test(peer, false)? {
            return Ok(false);
        }
        self.state.pair(peer).into.segment = None;
        if self.state.filled(target, peer, len)? {
            self.state.pair(peer).into.cleared.pop_front();
        }
        Ok(true)
    }
}
