//! A message's way in: to the receive that it matches, or into its matching queue to wait for one.

use super::borrowed::{Borrowed, LentTensor};
use super::call::NewCall;
use super::cursor::{Backing, Cursor};
use super::frame::{Announcement, Control, Frame, Header, Route};
use super::ledger::{Endpoint, Ledger};
use super::matching::Line;
use super::pair::{Direction, Recipient};
use super::polling::malformed;
use super::request::{RequestId, Stage};
use super::table::Small;
use super::unexpected::{Arrival, Data, MessageId, Unexpected};
use crate::backend::envelope;
use crate::base::{ElementType, Error, ErrorKind, Result};
use crate::buffer::{Layout, Output, Placement, Writable, zeroed};
use crate::kernel::{copy, deliver};
use crate::message::transfer::{Lent, OpaqueByte};

/// A long message that does not fit its receive is fetched all the same, so that its sender can go
/// on. This is the limit on the total bytes of such messages.
const MOST_REFUSED_BYTES: usize = 256 << 20;

/// A message of up to this many bytes probably comes in one frame, whichever rank sends it.
const LIKELY_ONE_FRAME: usize = 4 << 10;

const MESSAGE_WAITS: &str = "the message waits for the next receive";

/// The receive that a message goes to.
pub(super) struct Match {
    /// `None` if no posted receive takes the message.
    pub receive: Option<RequestId>,
    /// As in [`Unexpected`].
    pub refused_by: Option<u64>,
}

impl Endpoint {
    /// Posts the receives among `transfers`, in order. If `call` is then in the ledger, the caller
    /// must [seal](Self::seal) it, even after an error.
    ///
    /// For a blocking call, `spins` is how many times a receive may retry the link for its message
    /// before the receive is posted. For a nonblocking call it is `None`.
    ///
    /// # Safety
    ///
    /// What the transfers refer to or own stays in place and unused, until the call has ended.
    #[inline(always)]
    pub unsafe fn post_receives(
        &mut self,
        call: &mut NewCall<'_>,
        transfers: &mut [Lent<'_>],
        spins: Option<u32>,
    ) -> Result<()> {
        self.check_usable()?;
        for (position, transfer) in transfers.iter_mut().enumerate() {
            let source = transfer.peer();
            if let Some(source) = source {
                self.meet(source);
            }
            let backing = match transfer {
                Lent::Send(..) => continue,
                Lent::Recv(output, _) => {
                    if let Some(spins) = spins
                        && self.receive_at_once(call, output, source, spins)?
                    {
                        // This is the usual end of a short blocking receive, which needs no
                        // request.
                        continue;
                    }
                    // SAFETY: the caller's promise. A request releases its buffer before its call
                    // ends.
                    Backing::Buffer(unsafe { Borrowed::of_output(output) })
                }
                Lent::RecvTensor(_) => Backing::NewTensor,
                Lent::RecvOpaque { limit, .. } => Backing::NewOpaque { limit: *limit },
            };
            let id = self.ledger.add_request(call, position, source, Cursor::new(backing));
            self.ledger.post_receive(id)?;
        }
        Ok(())
    }

    /// The fast path of a blocking receive. If the next frame is a whole message that matches and
    /// fits, copies it straight into `output` and returns true. Any other frame is left on the link
    /// for the ordinary path.
    #[inline(always)]
    fn receive_at_once(
        &mut self,
        call: &mut NewCall<'_>,
        output: &mut Output<'_>,
        source: Option<usize>,
        spins: u32,
    ) -> Result<bool> {
        let Writable::Host(room) = output.memory.bytes() else { return Ok(false) };
        if !self.ledger.expects_a_whole_message(call, source, room.len()) {
            return Ok(false);
        }
        let ledger = &mut self.ledger;
        let mut sender = None;
        let mut take_if_whole = |peer: usize, head: &[u8], body: &[u8]| {
            let Some(Some(pair)) = ledger.pairs.get_mut(peer) else { return Ok(false) };
            let Some(Frame::Message(message)) = Frame::decode(head) else { return Ok(false) };
            let is_the_message = source.is_none_or(|source| source == peer)
                && message.route == Route::Eager
                && message.header.tag() == call.header.tag()
                && !message.header.labels_differ(call.header)
                && envelope::matches(message.envelope, &output.layout).is_some()
                && body.len() == room.len();
            if !is_the_message {
                return Ok(false);
            }
            // Count the message in the window. The ordinary path reports a sender that overruns it.
            let admitted = pair.inbound.window.admit(body.len());
            if admitted.is_none() {
                return Ok(false);
            }
            copy(room, body);
            sender = Some(peer);
            Ok(true)
        };
        for _ in 0..=spins {
            // `try_recv` returns true once a frame has come, whether or not the frame was taken.
            if self.link.try_recv(source, &mut take_if_whole)? {
                break;
            }
            std::hint::spin_loop();
        }
        let Some(sender) = sender else { return Ok(false) };
        call.source = Some(sender);
        let has_queued_credit = self.ledger.release_share(sender, output.layout.bytes());
        if has_queued_credit {
            // No poll may follow for a long time, so send the credit now.
            self.write(sender)?;
        }
        Ok(true)
    }

    /// The sender and layout of the message that a receive would take.
    pub fn probe(
        &self,
        source: Option<usize>,
        header: Header,
    ) -> Result<Option<(usize, Layout<'static>)>> {
        let Some(id) = self.ledger.waiting.first(header.tag(), source) else { return Ok(None) };
        let message = &self.ledger.unexpected[id];
        Ok(Some((message.source, envelope::decode(&message.envelope)?)))
    }

    /// The sender and tag of each of the user's messages that no receive has taken. It first reads
    /// what is left on the link, so it is only for an endpoint that is about to end.
    pub fn unreceived(&mut self) -> impl Iterator<Item = (usize, u32)> {
        if self.is_idle() && self.check_usable().is_ok() {
            // This loop ends even if peers keep sending. With no receive they get no credit, so
            // their windows fill up. A read error also ends it: the messages read so far are still
            // worth listing.
            while self.read(None).unwrap_or(false) {}
        }
        self.ledger.waiting.senders_and_tags()
    }
}

impl Ledger {
    /// Whether the fast path is worth trying and safe: a message of `len` bytes from `source` is
    /// likely to come in one frame, and there is no earlier call or message that must match first.
    #[inline(always)]
    fn expects_a_whole_message(&self, call: &NewCall, source: Option<usize>, len: usize) -> bool {
        if !self.calls.is_empty() || !self.unexpected.is_empty() {
            return false;
        }
        let Some(source) = source else {
            return self.pairs.len() > 1 && len <= LIKELY_ONE_FRAME;
        };
        // If this call also sends, the peer's call probably also receives, and the peer then uses
        // the frame length for `BothWays`.
        let direction = if call.has_sends { Direction::BothWays } else { Direction::OneWay };
        let pair = self.pairs[source].as_ref();
        source != self.rank && pair.is_some_and(|pair| len <= pair.frame_len(len, direction))
    }

    /// Matches a new receive with the first waiting message for it. If there is no such message,
    /// puts the receive in its matching queue.
    #[inline]
    fn post_receive(&mut self, id: RequestId) -> Result<()> {
        let line = self.line_of(id);
        match self.waiting.first(line.tag, line.source.map(Small::get)) {
            None => self.posted.push(&mut self.requests, line, id),
            Some(message) => self.match_waiting(id, message)?,
        }
        Ok(())
    }

    /// Matches a new receive with a waiting message. If the message does not fit, the receive fails
    /// and the message stays in its matching queue.
    fn match_waiting(&mut self, id: RequestId, message_id: MessageId) -> Result<()> {
        let message = &mut self.unexpected[message_id];
        // `try_match` needs all of `self`, so the envelope is moved out and put back afterwards.
        let envelope = std::mem::take(&mut message.envelope);
        let Unexpected { source, header, order, mut refused_by, .. } = *message;
        let arrival = Arrival { source, header, envelope: &envelope, order };
        let fits = self.try_match(id, arrival, &mut refused_by);
        let message = &mut self.unexpected[message_id];
        message.envelope = envelope;
        message.refused_by = refused_by;
        if !fits {
            self.take_in(message_id);
            return Ok(());
        }
        self.waiting.remove(message);
        self.deliver_or_defer(id, message_id)
    }

    /// Handles the first frame of a message, and matches the message with a posted receive if there
    /// is one.
    ///
    /// An eager message goes straight into its receive's buffer, if that buffer is ready. Every
    /// other message is stored as an `Unexpected`, even one that has matched, until its receive can
    /// take the data.
    #[inline]
    pub(super) fn read_announcement(
        &mut self,
        peer: usize,
        announcement: Announcement<'_>,
        body: &[u8],
    ) -> Result<()> {
        if self.pair(peer).inbound.eager.is_some() {
            // A new message must not begin while an eager message is only partly here.
            return Err(malformed(peer, "a malformed frame"));
        }
        let Announcement { header, route, envelope } = announcement;
        let arrival = Arrival { source: peer, header, envelope, order: self.next_arrival() };
        let found = self.find_receive(arrival);
        let total = match found.receive {
            Some(id) => self.requests[id].cursor.total(),
            None => announced_len(peer, envelope)?,
        };
        let is_eager = route == Route::Eager;
        let admitted = self.pair(peer).inbound.window.admit(if is_eager { total } else { 0 });
        let number = admitted.ok_or_else(|| malformed(peer, "more than it had room for"))?;
        if let Some(id) = found.receive
            && is_eager
            && self.is_ready(id)?
        {
            // This is the usual way for an eager message: straight into its receive's buffer.
            self.release_share(peer, total);
            return self.read_eager(Recipient::Request(id), peer, body);
        }

        let message = self.unexpected.insert(Unexpected {
            source: peer,
            header,
            envelope: if found.receive.is_none() { envelope.to_vec() } else { Vec::new() },
            order: arrival.order,
            route,
            number,
            total,
            data: if is_eager { Data::empty(total)? } else { Data::WithSender },
            refused_by: found.refused_by,
            is_returned: false,
        });
        match found.receive {
            // The clear-to-send is queued now, so that it goes in this poll.
            Some(id) if !is_eager => self.deliver_or_defer(id, message)?,
            // The message waits for a receive, or for its receive's buffer to be ready.
            receive => self.assign(message, receive),
        }
        // This header may have filled the sender's window, in which case a credit may be due.
        self.pair(peer).queue_credit();
        self.activate(peer);
        if is_eager {
            self.pair(peer).inbound.filling += 1;
            self.read_eager(Recipient::Unexpected(message), peer, body)?;
        }
        Ok(())
    }

    /// Reads a later frame of an eager message.
    #[inline]
    pub(super) fn read_more(&mut self, peer: usize, body: &[u8]) -> Result<()> {
        match self.pair(peer).inbound.eager {
            Some(recipient) => self.read_eager(recipient, peer, body),
            None => Err(malformed(peer, "a malformed frame")),
        }
    }

    #[inline(always)]
    fn read_eager(&mut self, recipient: Recipient, peer: usize, body: &[u8]) -> Result<()> {
        let is_complete = self.fill(recipient, peer, body)?;
        self.pair(peer).inbound.eager = if is_complete { None } else { Some(recipient) };
        Ok(())
    }

    /// Handles a data frame, which belongs to the earliest message that this rank has cleared.
    pub(super) fn read_data(&mut self, peer: usize, body: &[u8]) -> Result<()> {
        let pair = self.pair(peer);
        let recipient = match pair.inbound.cleared.front() {
            // On a link that has segments, cleared data never comes in frames.
            Some(&recipient) if pair.limits.segment == 0 => recipient,
            _ => return Err(malformed(peer, "a malformed frame")),
        };
        if self.fill(recipient, peer, body)? {
            self.pair(peer).inbound.cleared.pop_front();
        }
        Ok(())
    }

    /// Matches a message with the earliest posted receive that it fits. Earlier receives that have
    /// the right tag and source, but that the message does not fit, fail with a mismatch.
    #[inline(always)]
    pub(super) fn find_receive(&mut self, arrival: Arrival<'_>) -> Match {
        let mut refused_by = None;
        while let Some(id) = self.earliest_receive(arrival) {
            if self.try_match(id, arrival, &mut refused_by) {
                return Match { receive: Some(id), refused_by };
            }
        }
        Match { receive: None, refused_by }
    }

    /// The earliest posted receive for this message. There are two candidates: the first receive
    /// that names the sender, and the first receive from any rank.
    #[inline(always)]
    fn earliest_receive(&self, arrival: Arrival<'_>) -> Option<RequestId> {
        let tag = arrival.header.tag();
        let named = self.posted.first(Line { tag, source: Some(Small::new(arrival.source)) });
        if !self.posted.has_wildcards() {
            return named;
        }
        let from_any = self.posted.first(Line { tag, source: None });
        let call_serial = |id: RequestId| self.calls[self.requests[id].call].serial;
        match (named, from_any) {
            (Some(named), Some(any)) if call_serial(any) < call_serial(named) => Some(any),
            (Some(named), _) => Some(named),
            (None, _) => from_any,
        }
    }

    /// Tries to give a message to the receive `id`, and returns true if the message fits.
    ///
    /// Either way the receive leaves the queue of posted receives. If the message does not fit, the
    /// receive's call gets the error, and `refused_by` is set to that call's serial number.
    #[inline(always)]
    fn try_match(&mut self, id: RequestId, arrival: Arrival, refused_by: &mut Option<u64>) -> bool {
        if self.requests[id].is_posted() {
            let line = self.line_of(id);
            self.posted.remove(&mut self.requests, line, id);
        }
        let request = &mut self.requests[id];
        request.stage = Stage::Moving;
        if request.peer.is_none() {
            // From now on, a receive from any rank counts as a receive from this sender.
            request.peer = Some(Small::new(arrival.source));
            self.pair(arrival.source).receives += 1;
            self.activate(arrival.source);
        }
        let call = self.call_of(id);
        call.has_moved = true;
        let serial = call.serial;
        if *refused_by == Some(serial) {
            // The message did not fit an earlier receive of this call, which has the error. If this
            // later receive took it, the call would get its messages out of order.
            self.refuse(id);
            return false;
        }
        if let Err(mismatch) = self.fit(id, arrival) {
            self.call_of(id).details().error.get_or_insert(mismatch);
            *refused_by = Some(serial);
            self.refuse(id);
            return false;
        }
        let call = self.call_of(id);
        if arrival.header.labels_differ(call.header) {
            call.details().labels_differ = true;
        }
        if self.terms_of(id).keeps_receipts {
            self.add_receipt(id, arrival);
        }
        true
    }

    /// Marks a receive as refused. A later poll ends it, once no unexpected message from its peer
    /// is still arriving.
    #[cold]
    fn refuse(&mut self, id: RequestId) {
        self.requests[id].stage = Stage::Refused;
        self.deferred.push(id);
    }

    /// Checks that a message fits the receive's buffer. If the receive has no buffer, allocates
    /// one.
    #[inline(always)]
    fn fit(&mut self, id: RequestId, arrival: Arrival<'_>) -> Result<()> {
        if arrival.header.is_captured() != self.call_of(id).header.is_captured() {
            return Err(capture_mismatch(arrival));
        }
        if let Backing::Buffer(buffer) = &self.requests[id].cursor.backing {
            let layout = buffer.layout();
            return match envelope::matches(arrival.envelope, &layout) {
                Some(_) => Ok(()),
                None => Err(mismatch(arrival, Some(&layout))),
            };
        }
        self.make_room(id, arrival)
    }

    /// Allocates a tensor for a receive that has no buffer. An opaque message that is over its
    /// limit gets a sink instead, which discards the data.
    fn make_room(&mut self, id: RequestId, arrival: Arrival<'_>) -> Result<()> {
        let sent = envelope::decode(arrival.envelope)?;
        let mut placement = &Placement::Host;
        if let Backing::NewOpaque { limit } = self.requests[id].cursor.backing {
            if sent.dtype != ElementType::of::<OpaqueByte>() {
                return Err(mismatch(arrival, None));
            }
            let total = sent.bytes();
            if total > limit {
                self.requests[id].cursor.backing = Backing::Sink { total, piece: Vec::new() };
                self.call_of(id).details().discarded = Some(total);
                return Ok(());
            }
        } else if envelope::is_on_gpu(arrival.envelope) {
            placement = &self.terms_of(id).placement;
        }
        let tensor = envelope::allocate(sent.dtype, sent.dims(), placement)
            .map_err(|error| error.with_note(MESSAGE_WAITS))?;
        let slot = &mut self.call_of(id).details().tensor;
        if slot.is_some() {
            // A second tensor would free the first while its request still points to it.
            return Err(Error::invalid("a call can receive only one tensor"));
        }
        // SAFETY: the call keeps the tensor until it is removed, which is after its requests end.
        let buffer = unsafe { slot.insert(LentTensor::new(tensor)?).borrow() }?;
        self.requests[id].cursor.backing = Backing::Buffer(buffer);
        Ok(())
    }

    /// If `receive` is `Some`, reserves the message for that receive, which a later poll completes.
    /// Otherwise puts the message in its matching queue.
    pub(super) fn assign(&mut self, message_id: MessageId, receive: Option<RequestId>) {
        if let Some(id) = receive {
            self.requests[id].stage = Stage::Matched(message_id);
            self.deferred.push(id);
            return;
        }
        let message = &self.unexpected[message_id];
        self.waiting.add(message, message_id);
        if message.refused_by.is_some() {
            self.take_in(message_id);
        }
    }

    /// Fetches the data of a message that did not fit a receive into this rank's own memory, so
    /// that the sender does not stay blocked. Does nothing if there is no room for the data.
    fn take_in(&mut self, message_id: MessageId) {
        let message = &mut self.unexpected[message_id];
        let Unexpected { source, number, total, .. } = *message;
        // Two kinds of message are not fetched. A synchronous sender would take the clear-to-send
        // to mean that its message has matched. A sender that is capturing a graph has no data yet.
        let is_wanted = matches!(message.data, Data::WithSender)
            && !message.header.is_synchronous
            && !message.header.is_captured();
        if !is_wanted || total == 0 || total > MOST_REFUSED_BYTES - self.refused_bytes {
            return;
        }
        let Ok(bytes) = zeroed(total) else { return };
        message.data = Data::Host { bytes, filled: 0 };
        self.refused_bytes += total;
        let pair = self.pair(source);
        pair.outbound.control.push_back(Control::Clear { number });
        pair.inbound.cleared.push_back(Recipient::Unexpected(message_id));
        pair.inbound.filling += 1;
    }

    /// Delivers a matched message now if that is possible, and otherwise leaves it to a later poll.
    fn deliver_or_defer(&mut self, id: RequestId, message: MessageId) -> Result<()> {
        self.requests[id].stage = Stage::Matched(message);
        let is_settled = self.deliver(id, message)?;
        if !is_settled {
            self.deferred.push(id);
        }
        Ok(())
    }

    /// Gives a receive the data of the message that it has matched, or asks the sender for the
    /// data.
    ///
    /// Returns false if the caller must keep the receive on the deferred list. That happens if the
    /// message cannot be delivered yet. It also happens after the delivery of an empty rendezvous,
    /// whose receive must wait in `Confirming` until its clear-to-send has gone.
    pub(super) fn deliver(&mut self, id: RequestId, message_id: MessageId) -> Result<bool> {
        let is_delivered = match &self.unexpected[message_id].data {
            Data::WithSender => self.ask_sender(id, message_id)?,
            Data::WithDroppedReceive => false,
            Data::Host { .. } => self.copy_from_host(id, message_id)?,
            Data::Device { .. } => self.copy_from_device(id, message_id)?,
        };
        if !is_delivered {
            return Ok(false);
        }
        let message = self.unexpected.remove(message_id);
        if message.is_returned {
            // Its send was ended, or its share of the window freed, at its first delivery.
        } else if message.source == self.rank {
            self.end_send_to_self(message.number);
        } else {
            self.release_share(message.source, message.eager_bytes());
        }
        let must_stay_deferred = matches!(self.requests[id].stage, Stage::Confirming);
        Ok(!must_stay_deferred)
    }

    /// Answers the offer that a receive has matched. Returns false if the receive's buffer is not
    /// ready for the data.
    fn ask_sender(&mut self, id: RequestId, message_id: MessageId) -> Result<bool> {
        let goes_gpu_to_gpu = self.propose_launch(id, message_id)?;
        if goes_gpu_to_gpu {
            return Ok(true);
        }
        if !self.is_ready(id)? {
            return Ok(false);
        }
        let Unexpected { source, number, total, .. } = self.unexpected[message_id];
        self.pair(source).outbound.control.push_back(Control::Clear { number });
        if total == 0 {
            // No data will come to show that the sender has got the clear-to-send. So the receive
            // must stay pending until that frame has left this rank.
            self.requests[id].stage = Stage::Confirming;
        } else {
            self.requests[id].stage = Stage::Moving;
            self.pair(source).inbound.cleared.push_back(Recipient::Request(id));
        }
        Ok(true)
    }

    /// Copies a message from this rank's memory into its receive's buffer, and ends the receive.
    /// Returns false if part of the message has yet to come, or if the buffer is not ready.
    fn copy_from_host(&mut self, id: RequestId, message_id: MessageId) -> Result<bool> {
        if !self.is_ready(id)? || !self.unexpected[message_id].is_here() {
            return Ok(false);
        }
        let message = &self.unexpected[message_id];
        let cursor = &mut self.requests[id].cursor;
        if let Data::Host { bytes, .. } = &message.data
            && !bytes.is_empty()
            && !cursor.discards()
        {
            cursor.buffer_mut()?.writable()?.write(0, bytes)?;
        }
        if message.route != Route::Eager {
            // A message that is not eager is only here if `take_in` has fetched and counted it.
            self.refused_bytes -= message.total;
        }
        self.complete(id);
        Ok(true)
    }

    /// Frees a message's share of its sender's window. Returns true if this queued a credit frame.
    #[inline(always)]
    fn release_share(&mut self, peer: usize, eager_bytes: usize) -> bool {
        let pair = self.pair(peer);
        pair.inbound.window.release(eager_bytes);
        let has_queued = pair.queue_credit();
        if has_queued {
            self.activate(peer);
        }
        has_queued
    }

    /// Copies a frame's body to `recipient`. Returns true if that was the end of the message.
    #[inline(always)]
    fn fill(&mut self, recipient: Recipient, peer: usize, body: &[u8]) -> Result<bool> {
        if body.len() > self.left(recipient) {
            return Err(malformed(peer, "more than it announced"));
        }
        match recipient {
            Recipient::Request(id) => {
                let cursor = &mut self.requests[id].cursor;
                let total = cursor.total();
                // This `deliver` is the copy routine from `kernel`, not the method above.
                deliver(cursor.next_room(body.len())?, body, total);
            }
            Recipient::Unexpected(_) => copy(self.next_room(recipient, body.len())?, body),
        }
        self.filled(recipient, peer, body.len())
    }

    /// How many bytes `recipient` still lacks.
    #[inline(always)]
    pub(super) fn left(&self, recipient: Recipient) -> usize {
        match recipient {
            Recipient::Request(id) => self.requests[id].cursor.left(),
            Recipient::Unexpected(id) => match &self.unexpected[id].data {
                Data::Host { bytes, filled } => bytes.len() - filled,
                _ => 0,
            },
        }
    }

    /// Room for the next `len` bytes of `recipient`.
    pub(super) fn next_room(&mut self, recipient: Recipient, len: usize) -> Result<&mut [u8]> {
        match recipient {
            Recipient::Request(id) => self.requests[id].cursor.next_room(len),
            Recipient::Unexpected(id) => match &mut self.unexpected[id].data {
                Data::Host { bytes, filled } => Ok(&mut bytes[*filled..][..len]),
                _ => Ok(&mut []),
            },
        }
    }

    /// Notes that the `len` bytes from `next_room` have been written. Returns true if the message
    /// is now complete, in which case a receive has also been ended.
    #[inline(always)]
    pub(super) fn filled(&mut self, recipient: Recipient, peer: usize, len: usize) -> Result<bool> {
        let is_last = len == self.left(recipient);
        self.pair(peer).moves += 1;
        match recipient {
            Recipient::Request(id) => {
                self.requests[id].cursor.filled(len)?;
                if is_last {
                    self.complete(id);
                } else {
                    self.call_of(id).has_moved = true;
                }
            }
            Recipient::Unexpected(id) => {
                if let Data::Host { filled, .. } = &mut self.unexpected[id].data {
                    *filled += len;
                }
                if is_last {
                    self.pair(peer).inbound.filling -= 1;
                }
            }
        }
        Ok(is_last)
    }
}

/// The length in bytes of the message that `envelope` describes.
fn announced_len(peer: usize, envelope: &[u8]) -> Result<usize> {
    let layout = envelope::decode(envelope).map_err(|_| malformed(peer, "a malformed header"))?;
    Ok(layout.bytes())
}

/// The error for a message that does not fit its receive. `out` is the layout of the receive's
/// buffer, if the receive has a buffer.
#[cold]
fn mismatch(arrival: Arrival<'_>, out: Option<&Layout<'_>>) -> Error {
    let peer = arrival.source;
    let sent = match envelope::decode(arrival.envelope) {
        Ok(sent) => sent,
        Err(error) => return error,
    };
    let cause = match out {
        Some(out) => format!("rank {peer} sent {sent}, but `out` has {out}; {MESSAGE_WAITS}"),
        None => format!("rank {peer} sent {sent}; {MESSAGE_WAITS}"),
    };
    Error::new(ErrorKind::Mismatch, cause).with_ranks([peer])
}

/// The error for a message whose send is captured in a CUDA graph while its receive is not, or the
/// other way round.
#[cold]
fn capture_mismatch(arrival: Arrival<'_>) -> Error {
    let peer = arrival.source;
    let cause = if arrival.header.is_captured() {
        format!(
            "rank {peer} is capturing its send in a CUDA graph, but this receive is not captured"
        )
    } else {
        format!(
            "this receive is being captured in a CUDA graph, but the send of rank {peer} is not"
        )
    };
    Error::new(ErrorKind::Mismatch, format!("{cause}; {MESSAGE_WAITS}")).with_ranks([peer])
}
