//! A send's way out: its header in order, and its data when it may go.

use super::Endpoint;
use super::endpoint::State;
use super::frame::{Control, DATA_HEAD, HeadBytes, MORE_HEAD, Route};
use super::pair::{Amount, Notice, Pair};
use super::request::Stage;
use crate::backend::Limits;
use crate::base::limits::MAX_HEAD_BYTES;
use crate::base::{Error, Result};
use crate::kernel::LEAST_STREAMED;

impl Pair {
    /// Whether the window has room for one more header, and for `len` eager bytes.
    #[inline]
    pub(super) fn has_room(&self, window: Amount, len: usize) -> (bool, bool) {
        let used = self.out.sent.since(self.out.credited);
        (used.messages < window.messages, used.bytes + len as u64 <= window.bytes)
    }
}

impl Endpoint {
    /// Whether a send should ask if `peer` is still there, which it does once in each `period`.
    #[inline]
    pub fn is_due_for_check(&mut self, peer: usize, period: u64) -> bool {
        self.meet(peer);
        std::mem::replace(&mut self.state.pair(peer).checked, period) != period
    }

    /// Asks the link for longer frames to `peer`, the first time that `len` bytes need several.
    #[inline(always)]
    pub(super) fn widen(&mut self, peer: usize, len: usize) {
        let pair = self.state.pair(peer);
        if len > pair.limits.frame && !std::mem::replace(&mut pair.is_widened, true) {
            self.link.widen(peer);
            let Limits { frame, least_frame, .. } = self.link.limits(peer);
            pair.limits = Limits { frame, least_frame, ..pair.limits };
        }
    }

    pub(super) fn post_send(&mut self, id: usize, peer: usize) -> Result<()> {
        if peer == self.state.rank {
            return self.state.send_to_self(id);
        }
        let out = &mut self.state.pair(peer).out;
        out.queued.push_back(id);
        if out.queued.len() == 1 { self.write(peer).map(drop) } else { Ok(()) }
    }

    /// Sends `peer` what is due: all control frames, and one frame from each queue.
    pub(super) fn write(&mut self, peer: usize) -> Result<bool> {
        let mut moved = self.flush(peer)?;
        self.state.queue_notices(peer);
        let out = &mut self.state.pair(peer).out;
        while let Some(control) = out.control.front() {
            if !self.link.try_send(peer, control.encode().as_flattened(), &[], false)? {
                return Ok(moved);
            }
            out.control.pop_front();
            (out.needs_flush, moved) = (true, true);
        }
        if let Some(&id) = out.queued.front() {
            moved |= match self.state.requests[id].stage {
                Stage::Queued => self.announce(id, peer)?,
                _ => self.send_frame(id, peer, true)?,
            };
        }
        let pair = self.state.pair(peer);
        let has_segments = pair.limits.segment > 0;
        if let Some(&id) = pair.out.cleared.front()
            && self.state.is_ready(id)?
        {
            moved |= match has_segments {
                true => self.send_segment(id, peer)?,
                false if self.state.requests[id].is_lent => self.lend_frame(id, peer)?,
                false => self.send_frame(id, peer, false)?,
            };
        }
        Ok(moved && self.flush(peer).map(|_| true)?)
    }

    fn flush(&mut self, peer: usize) -> Result<bool> {
        if !(self.state.pair(peer).out.needs_flush && self.link.is_flushed(peer)?) {
            return Ok(false);
        }
        self.state.pair(peer).out.needs_flush = false;
        while let Some(id) = self.state.pair(peer).out.unflushed.pop() {
            self.state.complete(id);
        }
        Ok(true)
    }

    /// Sends a header, with the first of the data if the message is eager.
    fn announce(&mut self, id: usize, peer: usize) -> Result<bool> {
        let (window, total) = (self.state.window, self.state.requests[id].total);
        let on_host = self.state.requests[id].input()?.memory.bytes().host();
        let is_lent = on_host.is_some_and(|bytes| self.lends(peer, bytes));
        self.state.requests[id].is_lent = is_lent;
        let is_short = total <= self.state.pair(peer).limits.eager && !is_lent;
        // Credit may have come since this rank last had a reason to read.
        while is_short
            && !self.state.pair(peer).has_room(window, total).1
            && self.read(Some(peer))?
        {}
        let (has_header, has_bytes) = self.state.pair(peer).has_room(window, total);
        if !has_header {
            return Ok(false);
        }
        let State { requests, calls, device, .. } = &self.state;
        let (request, call) = (&requests[id], &calls[requests[id].call]);
        let (header, direct) =
            (call.header, call.direct(device.as_deref(), request.lent()?.on_device()));
        let route = match direct {
            Some(true) if total > 0 => Route::Direct { is_whole: true },
            _ if is_short && has_bytes && self.state.is_ready(id)? => Route::Eager,
            Some(is_whole) if !is_short && self.state.is_ready(id)? => Route::Direct { is_whole },
            _ => Route::Host,
        };
        let head: &mut HeadBytes = &mut [0; MAX_HEAD_BYTES];
        let head = header.encode(route, self.state.requests[id].input()?, head);
        let eager_len = if route == Route::Eager { total } else { 0 };
        if !self.send_data(id, peer, head, eager_len)? {
            return Ok(false);
        }
        let out = &mut self.state.pair(peer).out;
        let number = out.sent.messages;
        out.sent.add(eager_len);
        if route == Route::Eager {
            self.state.requests[id].stage = Stage::Moving;
            self.state.retire_if_sent(id, peer, true);
        } else {
            out.queued.pop_front();
            out.offered.insert(number, id);
            self.state.requests[id].stage = Stage::Offered(number);
        }
        Ok(true)
    }

    pub(super) fn send_frame(&mut self, id: usize, peer: usize, is_eager: bool) -> Result<bool> {
        let head = if is_eager { &MORE_HEAD } else { &DATA_HEAD };
        let is_sent = self.send_data(id, peer, head, self.state.requests[id].left())?;
        if is_sent {
            self.state.retire_if_sent(id, peer, is_eager);
        }
        Ok(is_sent)
    }

    /// Sends `head`, with the next frame's worth of the `left` bytes.
    fn send_data(&mut self, id: usize, peer: usize, head: &[u8], left: usize) -> Result<bool> {
        let (total, call) = (self.state.requests[id].total, self.state.requests[id].call);
        let has_receives = self.state.calls[call].has_receives;
        self.widen(peer, left);
        let pair = self.state.pair(peer);
        let is_one_way = pair.receives == 0 && !has_receives;
        let (len, is_streamed) =
            (pair.frame_len(total, left, is_one_way), is_one_way && total >= LEAST_STREAMED);
        if !self.link.try_send(peer, head, self.state.requests[id].segment(len)?, is_streamed)? {
            return Ok(false);
        }
        self.state.pair(peer).out.needs_flush = true;
        self.state.count_sent(id, peer, len);
        Ok(true)
    }
}

impl State {
    pub(super) fn count_sent(&mut self, id: usize, peer: usize, len: usize) {
        self.requests[id].moved += len;
        self.calls[self.requests[id].call].has_moved = true;
        self.pair(peer).moves += 1;
    }

    /// Takes a send off the front of its queue, if all its data has gone.
    fn retire_if_sent(&mut self, id: usize, peer: usize, is_eager: bool) {
        if self.requests[id].left() == 0 {
            let out = &mut self.pair(peer).out;
            if is_eager { &mut out.queued } else { &mut out.cleared }.pop_front();
            out.unflushed.push(id);
        }
    }

    /// `Closing` follows every header, and `Closed` every clear-to-send.
    #[inline]
    fn queue_notices(&mut self, peer: usize) {
        if !self.is_closing {
            return;
        }
        let has_cleared_all = self.deferred.is_empty();
        let out = &mut self.pair(peer).out;
        for (notice, control, is_time) in [
            (&mut out.closing, Control::Closing, out.queued.is_empty()),
            (&mut out.closed, Control::Closed, has_cleared_all),
        ] {
            if is_time && *notice == Notice::Due {
                *notice = Notice::Sent;
                out.control.push_back(control);
            }
        }
    }

    /// Tells `peer` that this rank is exiting.
    pub(super) fn close_pair(&mut self, peer: usize) {
        let pair = self.pair(peer);
        pair.out.closing.make_due();
        if pair.into.is_closing {
            pair.out.closed.make_due();
        }
        self.activate(peer);
    }

    pub(super) fn read_control(&mut self, peer: usize, control: Control) -> Result<()> {
        let malformed =
            || Error::backend(format!("rank {peer} sent a malformed answer to a message"));
        let pair = self.pair(peer);
        match control {
            Control::Clear { number } => {
                let id = pair.out.offered.remove(&number).ok_or_else(malformed)?;
                pair.out.cleared.push_back(id);
                self.requests[id].stage = Stage::Moving;
            }
            Control::ClearDirect { number, is_whole, timestamp } => {
                let id = pair.out.offered.remove(&number).ok_or_else(malformed)?;
                self.commit_send(id, (peer, number), is_whole, timestamp)?;
            }
            Control::Commit { number, timestamp } => {
                let id = pair.into.proposed.remove(&number).ok_or_else(malformed)?;
                self.commit_receive(id, timestamp)?;
            }
            Control::Credit { messages, bytes } => {
                if messages > pair.out.sent.messages || bytes > pair.out.sent.bytes {
                    return Err(malformed());
                }
                pair.out.credited = Amount { messages, bytes };
                pair.moves += 1;
            }
            Control::Closing => {
                pair.into.is_closing = true;
                if self.is_closing {
                    self.close_pair(peer);
                }
            }
            Control::Closed => pair.into.is_closed = true,
        }
        Ok(())
    }
}
