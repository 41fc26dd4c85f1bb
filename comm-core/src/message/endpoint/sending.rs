//! A send's way out. Headers go in the order of the calls, and data goes when flow control allows.

use super::borrowed::Borrowed;
use super::call::{DirectAccess, NewCall};
use super::cursor::{Backing, Cursor};
use super::flow::is_worth_lending;
use super::frame::{DATA_HEAD, HeadBytes, Header, MORE_HEAD, Route};
use super::ledger::{Endpoint, Ledger, pair_in};
use super::pair::{Direction, Pair};
use super::polling::FRAMES_IN_A_ROW;
use super::request::{RequestId, Stage};
use crate::backend::{Limits, Link};
use crate::base::Result;
use crate::buffer::Readable;
use crate::kernel::LEAST_STREAMED;
use crate::message::transfer::Lent;

/// In a call that also receives, a send writes only this many frames at first. From then on the
/// call reads one frame for each that it writes, so the few frames in flight stay in the cache.
const FRAMES_BEFORE_RECEIVING: usize = 2;

/// Writes a send's frames to one peer. It works on a cursor, so the send needs no request.
struct FrameWriter<'a> {
    link: &'a mut dyn Link,
    peer: usize,
    pair: &'a mut Pair,
    direction: Direction,
}

impl<'a> FrameWriter<'a> {
    #[inline(always)]
    fn new(link: &'a mut dyn Link, peer: usize, pair: &'a mut Pair, call_receives: bool) -> Self {
        let is_receiving = call_receives || pair.receives > 0;
        let direction = if is_receiving { Direction::BothWays } else { Direction::OneWay };
        Self { link, peer, pair, direction }
    }

    /// Whether the peer is to read this message from the sender's own buffer.
    #[inline(always)]
    fn lends(&self, cursor: &Cursor) -> bool {
        if !is_worth_lending(self.pair.limits.medium, cursor.total()) {
            return false;
        }
        let memory = cursor.buffer().and_then(Borrowed::readable);
        matches!(memory, Ok(Readable::Host(bytes)) if self.link.can_lend(self.peer, bytes))
    }

    /// Whether this message should be sent eagerly, provided that the window has room for it.
    #[inline(always)]
    fn prefers_eager(&self, header: Header, cursor: &Cursor) -> bool {
        cursor.total() <= self.pair.eager_limit && !header.is_synchronous && !self.lends(cursor)
    }

    /// Writes a message's first frame: the header and, if the route is eager, the start of the
    /// data. Returns the message's number, or `None` if the link is full. The caller must have
    /// checked that the window has room.
    #[inline(always)]
    fn announce(
        &mut self,
        header: Header,
        route: Route,
        cursor: &mut Cursor,
        room: &mut HeadBytes,
    ) -> Result<Option<u64>> {
        let buffer = cursor.buffer()?;
        let eager_bytes = if route == Route::Eager { buffer.len() } else { 0 };
        let head = header.encode(route, &buffer.layout(), buffer.on_device().is_some(), room);
        if !self.write_frame(head, cursor, eager_bytes)? {
            return Ok(None);
        }
        Ok(Some(self.pair.outbound.window.charge(eager_bytes)))
    }

    /// Writes one frame, with at most `most` bytes from the cursor. Returns false if the link is
    /// full.
    #[inline(always)]
    fn write_frame(&mut self, head: &[u8], cursor: &mut Cursor, most: usize) -> Result<bool> {
        if most > self.pair.limits.frame && !self.pair.is_widened {
            self.widen();
        }
        let total = cursor.total();
        let len = most.min(self.pair.frame_len(total, self.direction));
        let is_streamed = self.direction == Direction::OneWay && total >= LEAST_STREAMED;
        if !self.link.try_send(self.peer, head, cursor.next_bytes(len)?, is_streamed)? {
            return Ok(false);
        }
        cursor.moved += len;
        self.pair.moves += 1;
        Ok(true)
    }

    /// Asks the link for longer frames.
    #[cold]
    fn widen(&mut self) {
        self.pair.is_widened = true;
        self.link.widen(self.peer);
        let Limits { frame, least_frame, .. } = self.link.limits(self.peer);
        self.pair.limits = Limits { frame, least_frame, ..self.pair.limits };
    }
}

impl Endpoint {
    /// Whether it is time to check again that `peer` has not left. This returns true only once for
    /// each `period` of the clock, and remembers that it has.
    #[inline(always)]
    pub fn is_due_for_check(&mut self, peer: usize, period: u64) -> bool {
        self.meet(peer);
        self.ledger.pair(peer).checked_in.replace(period) != Some(period)
    }

    /// Posts the sends among `transfers`, in order. If `call` is then in the ledger, the caller
    /// must [seal](Self::seal) it, even after an error.
    ///
    /// # Safety
    ///
    /// What the transfers refer to or own stays in place and unused, until the call has ended.
    #[inline(always)]
    pub unsafe fn post_sends(&mut self, call: &mut NewCall<'_>, transfers: &[Lent]) -> Result<()> {
        self.check_usable()?;
        for (position, transfer) in transfers.iter().enumerate() {
            if let Lent::Send(input, dst) = transfer {
                // SAFETY: the caller's promise. A request releases its buffer before its call ends.
                let buffer = unsafe { Borrowed::of_input(input) };
                self.post_send(call, position, *dst, Cursor::new(Backing::Buffer(buffer)))?;
            }
        }
        Ok(())
    }

    /// Posts one send. As much as possible is written at once, and the send gets a request only if
    /// it cannot end now.
    #[inline(always)]
    fn post_send(
        &mut self,
        call: &mut NewCall<'_>,
        position: usize,
        peer: usize,
        mut cursor: Cursor,
    ) -> Result<()> {
        self.meet(peer);
        let has_begun = peer != self.ledger.rank && self.send_at_once(call, peer, &mut cursor)?;
        if has_begun && cursor.left() == 0 && self.link.is_flushed(peer)? {
            // This is the usual end of a short send, which needs no request.
            return Ok(());
        }
        let id = self.ledger.add_request(call, position, Some(peer), cursor);
        if has_begun {
            self.ledger.pair(peer).outbound.queued.push_back(id);
            self.ledger.requests[id].stage = Stage::Moving;
            self.ledger.note_eager_frame(id, peer);
            return Ok(());
        }
        self.queue_send(id, peer)
    }

    /// The fast path of a send. If the send is from host memory, can go eagerly and has nothing
    /// queued ahead of it, writes its first frames. Returns true if its header has gone.
    #[inline(always)]
    fn send_at_once(&mut self, call: &NewCall, peer: usize, cursor: &mut Cursor) -> Result<bool> {
        let pair = self.ledger.pair(peer);
        let is_first = pair.outbound.queued.is_empty() && pair.outbound.control.is_empty();
        let has_room = pair.outbound.window.has_room(cursor.total());
        let mut writer = FrameWriter::new(&mut *self.link, peer, pair, call.has_receives);
        let can_go = is_first
            && has_room
            && cursor.on_device().is_none()
            && writer.prefers_eager(call.header, cursor);
        if !can_go {
            return Ok(false);
        }
        let announced = writer.announce(call.header, Route::Eager, cursor, &mut self.head)?;
        if announced.is_none() {
            return Ok(false);
        }
        let frames = if call.has_receives { FRAMES_BEFORE_RECEIVING } else { FRAMES_IN_A_ROW };
        for _ in 1..frames {
            let left = cursor.left();
            if left == 0 || !writer.write_frame(&MORE_HEAD, cursor, left)? {
                break;
            }
        }
        Ok(true)
    }

    /// Queues a send that has not begun, and tries to write it at once if it is first in the queue.
    #[inline(never)]
    fn queue_send(&mut self, id: RequestId, peer: usize) -> Result<()> {
        if peer == self.ledger.rank {
            return self.ledger.send_to_self(id);
        }
        let queued = &mut self.ledger.pair(peer).outbound.queued;
        queued.push_back(id);
        if queued.len() == 1 {
            self.write(peer)?;
        }
        Ok(())
    }

    /// Writes what is due to `peer`: all control frames, then one frame of the first queued send,
    /// and then one piece of the first cleared send. Returns true if anything moved.
    #[inline(always)]
    pub(super) fn write(&mut self, peer: usize) -> Result<bool> {
        if self.ledger.is_closing {
            self.ledger.queue_notices(peer);
        }
        let pair = self.ledger.pair(peer);
        if pair.sends == 0 && pair.has_delivered_controls() {
            return Ok(false);
        }
        self.write_queues(peer)
    }

    fn write_queues(&mut self, peer: usize) -> Result<bool> {
        let mut has_moved = self.flush(peer)?;
        let outbound = &mut self.ledger.pair(peer).outbound;
        while let Some(control) = outbound.control.front() {
            if !self.link.try_send(peer, control.encode().as_flattened(), &[], false)? {
                return Ok(has_moved);
            }
            outbound.control.pop_front();
            outbound.needs_flush = true;
            has_moved = true;
        }
        if let Some(&id) = outbound.queued.front() {
            has_moved |= match self.ledger.requests[id].stage {
                Stage::Queued => self.announce_queued(id, peer)?,
                _ => self.write_eager_frame(id, peer)?,
            };
        }
        if let Some(&id) = self.ledger.pair(peer).outbound.cleared.front()
            && self.ledger.is_ready(id)?
        {
            has_moved |= self.advance_cleared(id, peer)?;
        }
        if has_moved {
            self.flush(peer)?;
        }
        Ok(has_moved)
    }

    /// If the link has delivered the frames that it was holding, ends the sends that waited for
    /// that and returns true.
    #[inline(always)]
    fn flush(&mut self, peer: usize) -> Result<bool> {
        let outbound = &mut self.ledger.pair(peer).outbound;
        if !outbound.needs_flush || !self.link.is_flushed(peer)? {
            return Ok(false);
        }
        outbound.needs_flush = false;
        while let Some(id) = self.ledger.pair(peer).outbound.unflushed.pop() {
            self.ledger.complete(id);
        }
        Ok(true)
    }

    /// The writer for the send `id`, and that send's cursor.
    #[inline(always)]
    fn writer(&mut self, id: RequestId, peer: usize) -> (FrameWriter<'_>, &mut Cursor) {
        let request = &mut self.ledger.requests[id];
        let has_receives = self.ledger.calls[request.call].has_receives;
        let pair = pair_in(&mut self.ledger.pairs, peer);
        (FrameWriter::new(&mut *self.link, peer, pair, has_receives), &mut request.cursor)
    }

    /// Sends the header of the first queued send. Returns false if the window or the link is full.
    fn announce_queued(&mut self, id: RequestId, peer: usize) -> Result<bool> {
        let Some(route) = self.choose_route(id, peer)? else { return Ok(false) };
        let request = &mut self.ledger.requests[id];
        let call = &mut self.ledger.calls[request.call];
        let pair = pair_in(&mut self.ledger.pairs, peer);
        let mut writer = FrameWriter::new(&mut *self.link, peer, pair, call.has_receives);
        let sent = writer.announce(call.header, route, &mut request.cursor, &mut self.head)?;
        let Some(number) = sent else { return Ok(false) };
        if route == Route::Eager {
            request.stage = Stage::Moving;
            self.ledger.note_eager_frame(id, peer);
        } else {
            request.stage = Stage::Offered(number);
            call.has_moved = true;
            pair.outbound.queued.pop_front();
            pair.outbound.offered.insert(number, id);
            pair.outbound.needs_flush = true;
        }
        Ok(true)
    }

    /// Chooses the route of a queued send. Returns `None` if the window has no room for its header.
    fn choose_route(&mut self, id: RequestId, peer: usize) -> Result<Option<Route>> {
        let header = self.ledger.call_of(id).header;
        let (writer, cursor) = self.writer(id, peer);
        let total = cursor.total();
        let is_long = total > writer.pair.eager_limit || writer.lends(cursor);
        let prefers_eager = writer.prefers_eager(header, cursor);
        if prefers_eager {
            // The window may only seem full, with a credit waiting unread on the link. So read
            // until there is room, or no frame is left.
            while !self.ledger.pair(peer).outbound.window.has_room(total)
                && self.read(Some(peer))?
            {}
        }
        let window = &self.ledger.pair(peer).outbound.window;
        if !window.has_room(0) {
            return Ok(None);
        }
        let can_be_eager = prefers_eager && window.has_room(total);
        // A buffer on the link's GPU is offered for GPU to GPU, however short. Otherwise eager is
        // best, then a long message through scratch memory, and last a plain rendezvous.
        let route = match self.ledger.direct_access(id) {
            DirectAccess::Whole if total > 0 => Route::Direct { is_whole: true },
            _ if can_be_eager && self.ledger.is_ready(id)? => Route::Eager,
            DirectAccess::ThroughScratch if is_long && self.ledger.is_ready(id)? => {
                Route::Direct { is_whole: false }
            }
            _ => Route::Rendezvous,
        };
        Ok(Some(route))
    }

    /// Sends the next frame of the first queued send, which is eager.
    #[inline]
    fn write_eager_frame(&mut self, id: RequestId, peer: usize) -> Result<bool> {
        let (mut writer, cursor) = self.writer(id, peer);
        let is_sent = writer.write_frame(&MORE_HEAD, cursor, cursor.left())?;
        if is_sent {
            self.ledger.note_eager_frame(id, peer);
        }
        Ok(is_sent)
    }

    /// Moves the next piece of the first cleared send: as a segment if the link has segments, else
    /// by lending the buffer if that is possible and worthwhile, else as a copy in a frame.
    fn advance_cleared(&mut self, id: RequestId, peer: usize) -> Result<bool> {
        if self.ledger.pair(peer).limits.segment > 0 {
            return self.send_segment(id, peer);
        }
        let (writer, cursor) = self.writer(id, peer);
        if cursor.moved == 0 && writer.lends(cursor) {
            self.ledger.requests[id].stage = Stage::Lending;
        }
        match self.ledger.requests[id].stage {
            Stage::Lending => self.lend_frame(id, peer),
            _ => self.write_data_frame(id, peer),
        }
    }

    /// Sends a copy of the next piece of the first cleared send.
    pub(super) fn write_data_frame(&mut self, id: RequestId, peer: usize) -> Result<bool> {
        let (mut writer, cursor) = self.writer(id, peer);
        if !writer.write_frame(&DATA_HEAD, cursor, cursor.left())? {
            return Ok(false);
        }
        let outbound = &mut writer.pair.outbound;
        outbound.needs_flush = true;
        if cursor.left() == 0 {
            outbound.cleared.pop_front();
            outbound.unflushed.push(id);
        }
        self.ledger.call_of(id).has_moved = true;
        Ok(true)
    }
}

impl Ledger {
    /// Notes that a frame of the first queued send has gone. After its last frame, the send waits
    /// only for the link to be flushed.
    #[inline(always)]
    fn note_eager_frame(&mut self, id: RequestId, peer: usize) {
        self.call_of(id).has_moved = true;
        let outbound = &mut pair_in(&mut self.pairs, peer).outbound;
        outbound.needs_flush = true;
        if self.requests[id].cursor.left() == 0 {
            outbound.queued.pop_front();
            outbound.unflushed.push(id);
        }
    }

    /// Lets an offered send go on, now that its clear-to-send has come.
    pub(super) fn clear_send(&mut self, id: RequestId, peer: usize) {
        if self.requests[id].cursor.total() == 0 {
            return self.complete(id);
        }
        self.requests[id].stage = Stage::Moving;
        self.pair(peer).outbound.cleared.push_back(id);
    }
}
