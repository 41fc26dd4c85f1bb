//! A message's way in: to the receive that it matches, or to wait for one.

use super::endpoint::State;
use super::frame::{Control, Frame, Route};
use super::pair::{Pair, Target};
use super::request::{Arrival, Data, Stage, Unexpected, writable};
use super::{Endpoint, Header, Lent, OpaqueByte};
use crate::backend::envelope;
use crate::base::{ElementType, Error, ErrorKind, Result};
use crate::buffer::{Layout, Placement, zeroed};
use crate::kernel::deliver;

/// A long message that does not fit its receive is taken in all the same, so that its sender can go on, as
/// long as all such come to no more than this.
const MOST_REFUSED_BYTES: usize = 256 << 20;

/// How many frames one look at the link reads.
const FRAMES_AT_A_TIME: usize = 4096;

const WAITS: &str = "the message waits for the next receive";

fn malformed(peer: usize, what: &str) -> Error {
    Error::backend(format!("rank {peer} sent {what}")).with_ranks([peer])
}

impl Endpoint {
    /// Reads the next frame from `peer` or from any rank.
    pub(super) fn read(&mut self, peer: Option<usize>) -> Result<bool> {
        let mut stranger = None;
        let found = self.link.try_recv(peer, &mut |peer, head, body| {
            match self.state.pairs.get(peer).filter(|_| peer != self.state.rank) {
                Some(Some(_)) => self.state.read_frame(peer, head, body)?,
                Some(None) => stranger = Some(peer),
                None => return Err(Error::backend("a message came from no rank of the group")),
            }
            Ok(stranger.is_none())
        })?;
        if let Some(stranger) = stranger {
            self.meet(stranger);
            return self.read(Some(stranger));
        }
        Ok(found)
    }

    /// Reads what has come from `peer` or from any rank, with no receive to ask for it.
    pub fn drain(&mut self, peer: Option<usize>) -> Result<bool> {
        self.check_usable()?;
        peer.inspect(|&peer| self.meet(peer));
        let mut frames = 0;
        while peer != Some(self.state.rank) && frames < FRAMES_AT_A_TIME && self.read(peer)? {
            frames += 1;
        }
        Ok(self.poll()? || frames > 0)
    }

    /// The sender and layout of the message that a receive would take.
    pub fn probe(
        &self,
        source: Option<usize>,
        header: Header,
    ) -> Result<Option<(usize, Layout<'static>)>> {
        let found = self.state.matching.message_for(header.tag, source);
        let message = found.map(|(_, message)| &self.state.unexpected[message]);
        message
            .map(|message| Ok((message.source, envelope::decode(&message.envelope)?)))
            .transpose()
    }

    /// The sender and tag of each of the user's messages that no receive has taken. It is for an endpoint that
    /// is about to end.
    pub fn unreceived(&mut self) -> impl Iterator<Item = (usize, u32)> {
        // With no receive the senders get no credit, so their windows end this loop. An error ends it too.
        while self.is_idle() && self.check_usable().is_ok() && self.read(None).unwrap_or(false) {}
        let messages = self.state.matching.messages();
        messages.filter_map(|(tag, source)| Some((source, u32::try_from(tag).ok()?)))
    }

    /// Whether this rank has sent itself `count` messages that no receive has taken.
    pub fn has_own_messages(&self, header: Header, count: usize) -> bool {
        self.state.matching.line(header.tag, self.state.rank).take(count).count() == count
    }
}

impl State {
    fn read_frame(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<()> {
        let Pair { into, limits, .. } = self.pair(peer);
        match (Frame::decode(head), into.eager, into.cleared.front()) {
            (Some(Frame::Message(header, route, envelope)), None, _) => {
                let target = self.arrive(peer, header, route, envelope)?;
                self.pair(peer).into.eager = target;
                target.map_or(Ok(()), |target| self.read_eager(target, peer, body))
            }
            (Some(Frame::More), Some(target), _) => self.read_eager(target, peer, body),
            (Some(Frame::Data), _, Some(&target)) if limits.segment == 0 => {
                if self.fill(target, peer, body)? {
                    self.pair(peer).into.cleared.pop_front();
                }
                Ok(())
            }
            (Some(Frame::Control(control)), ..) => self.read_control(peer, control),
            _ => Err(malformed(peer, "a malformed frame")),
        }
    }

    fn read_eager(&mut self, target: Target, peer: usize, body: &[u8]) -> Result<()> {
        if self.fill(target, peer, body)? {
            self.pair(peer).into.eager = None;
        }
        Ok(())
    }

    /// Takes a header, and returns where its eager data goes.
    fn arrive(
        &mut self,
        peer: usize,
        header: Header,
        route: Route,
        envelope: &[u8],
    ) -> Result<Option<Target>> {
        let place = self.matching.next_place();
        let (receive, refused_by) =
            self.find_receive(Arrival { source: peer, header, envelope, place });
        let total = match receive {
            Some(id) => self.requests[id].total,
            None => envelope::decode(envelope)
                .map_err(|_| malformed(peer, "a malformed header"))?
                .bytes(),
        };
        let (is_eager, window) = (route == Route::Eager, self.window);
        let pair = self.pair(peer);
        let number = pair.into.arrived.messages;
        pair.into.arrived.add(if is_eager { total.min(window.bytes as usize + 1) } else { 0 });
        let unasked = pair.into.arrived.since(pair.into.credited);
        if unasked.messages > window.messages
            || unasked.bytes > window.bytes
            || !is_eager && total == 0
        {
            return Err(malformed(peer, "more than it had room for"));
        }
        if let Some(id) = receive
            && is_eager
            && self.is_ready(id)?
        {
            self.free(peer, total);
            return Ok(Some(Target::Request(id)));
        }
        let data = if is_eager { Data::Host(zeroed(total)?, 0) } else { Data::WithSender };
        let envelope = if receive.is_none() { envelope.to_vec() } else { Vec::new() };
        let message = self.unexpected.insert(Unexpected {
            source: peer,
            header,
            envelope,
            place,
            route,
            number,
            total,
            data,
            refused_by,
            is_returned: false,
        });
        self.assign(message, receive);
        // At once, so that the clear-to-send goes in this poll.
        if let Some(id) = receive.filter(|_| !is_eager)
            && self.deliver(id, message)?
        {
            self.deferred.pop();
        }
        self.pair(peer).into.filling += usize::from(is_eager);
        self.credit(peer);
        Ok(is_eager.then_some(Target::Unexpected(message)))
    }

    /// The earliest receive that a new message fits, and the last call that it has not. Earlier ones fail.
    pub(super) fn find_receive(&mut self, message: Arrival<'_>) -> (Option<usize>, Option<u64>) {
        let mut refused_by = None;
        while let Some(id) = self.matching.receive_for(message.header.tag, message.source) {
            if self.try_match(id, message, &mut refused_by) {
                return (Some(id), refused_by);
            }
            self.deferred.push(id);
        }
        (None, refused_by)
    }

    /// Keeps a message for the receive that has matched it, or else in its line.
    pub(super) fn assign(&mut self, index: usize, receive: Option<usize>) {
        if let Some(id) = receive {
            self.requests[id].stage = Stage::Matched(index);
            self.deferred.push(id);
            return;
        }
        let Unexpected { source, header, place, refused_by, .. } = self.unexpected[index];
        self.matching.add_message((header.tag, source, place), index);
        if refused_by.is_some() {
            self.take_in(index);
        }
    }

    pub(super) fn post_receive(&mut self, id: usize) -> Result<()> {
        let (source, tag) = (self.requests[id].peer, self.calls[self.requests[id].call].header.tag);
        let Some((key, index)) = self.matching.message_for(tag, source) else {
            self.requests[id].stage = Stage::Posted(self.matching.add_receive(tag, source, id));
            return Ok(());
        };
        let Unexpected { source, header, place, mut refused_by, ref mut envelope, .. } =
            self.unexpected[index];
        let envelope = std::mem::take(envelope);
        let message = Arrival { source, header, envelope: &envelope, place };
        let fits = self.try_match(id, message, &mut refused_by);
        (self.unexpected[index].envelope, self.unexpected[index].refused_by) =
            (envelope, refused_by);
        if fits {
            self.matching.remove_message(key);
            self.requests[id].stage = Stage::Matched(index);
        } else {
            self.take_in(index);
        }
        if !(fits && self.deliver(id, index)?) {
            self.deferred.push(id);
        }
        Ok(())
    }

    /// Takes a receive out of its line for this message, and says whether that fits. If not, the receive has
    /// its error, and is to be deferred.
    fn try_match(&mut self, id: usize, message: Arrival<'_>, refused_by: &mut Option<u64>) -> bool {
        let Arrival { source: peer, header, envelope, .. } = message;
        let request = &mut self.requests[id];
        if let Stage::Posted(key) = std::mem::replace(&mut request.stage, Stage::Moving) {
            self.matching.remove_receive(key);
        }
        let index = request.call;
        if request.peer.replace(peer).is_none() {
            self.attach(peer, false);
        }
        let serial = self.calls[index].serial;
        let fit = (*refused_by != Some(serial)).then(|| self.fit(id, peer, envelope));
        let call = &mut self.calls[index];
        call.has_moved = true;
        if let Some(Ok(())) = fit {
            call.outcome.source = Some(peer);
            call.outcome.labels_differ |= header.labels_differ(call.header);
            if call.keeps_receipts {
                self.add_receipt(id, message);
            }
            return true;
        }
        call.outcome.error = call.outcome.error.take().or(fit.and_then(Result::err));
        (*refused_by, self.requests[id].stage) = (Some(serial), Stage::Refused);
        false
    }

    fn fit(&mut self, id: usize, peer: usize, envelope: &[u8]) -> Result<()> {
        let lent = self.requests[id].lent()?;
        if let Lent::RecvOpaque { limit, .. } = *lent {
            return self.fit_opaque(id, peer, &envelope::decode(envelope)?, limit);
        }
        match lent.layout() {
            Some(layout) if envelope::matches(envelope, layout).is_some() => Ok(()),
            Some(layout) => {
                let sent = envelope::decode(envelope)?;
                let cause = format!("rank {peer} sent {sent}, but `out` has {layout}; {WAITS}");
                Err(Error::new(ErrorKind::Mismatch, cause).with_ranks([peer]))
            }
            None => {
                let (sent, call) =
                    (envelope::decode(envelope)?, &self.calls[self.requests[id].call]);
                let place =
                    if envelope::is_on_gpu(envelope) { &call.placement } else { &Placement::Host };
                let tensor = envelope::allocate(sent.dtype, sent.dims(), place);
                self.receive_into(id, tensor.map_err(|error| error.with_note(WAITS))?)
            }
        }
    }

    fn fit_opaque(&mut self, id: usize, peer: usize, sent: &Layout, limit: usize) -> Result<()> {
        if sent.dtype != ElementType::of::<OpaqueByte>() {
            let cause = format!("rank {peer} sent {sent}; {WAITS}");
            return Err(Error::new(ErrorKind::Mismatch, cause).with_ranks([peer]));
        }
        if sent.bytes() <= limit {
            let tensor = envelope::allocate(sent.dtype, sent.dims(), &Placement::Host);
            return self.receive_into(id, tensor.map_err(|error| error.with_note(WAITS))?);
        }
        let request = &mut self.requests[id];
        request.total = sent.bytes();
        request.sink = Some(Vec::new());
        self.calls[request.call].outcome.discarded = Some(sent.bytes());
        Ok(())
    }

    /// Asks for the data of a message that did not fit, if there is room for it.
    fn take_in(&mut self, index: usize) {
        let Unexpected { source, number, total, ref mut data, .. } = self.unexpected[index];
        if let Data::WithSender = data
            && total <= MOST_REFUSED_BYTES - self.refused_bytes
            && let Ok(bytes) = zeroed(total)
        {
            (*data, self.refused_bytes) = (Data::Host(bytes, 0), self.refused_bytes + total);
            self.pair(source).into.filling += 1;
            self.clear(source, number, Target::Unexpected(index));
        }
    }

    fn clear(&mut self, peer: usize, number: u64, target: Target) {
        let pair = self.pair(peer);
        pair.out.control.push_back(Control::Clear { number });
        pair.into.cleared.push_back(target);
    }

    /// Gives a receive the message that it has matched, or asks the sender for it. Returns false if that
    /// must wait.
    pub(super) fn deliver(&mut self, id: usize, index: usize) -> Result<bool> {
        let Unexpected { source, route, number, total, is_returned, .. } = self.unexpected[index];
        let is_ready = self.is_ready(id)?;
        let discards = self.requests[id].sink.is_some();
        match &self.unexpected[index].data {
            Data::WithSender => {
                match (self.propose(id, (source, number), route, is_ready)?, is_ready) {
                    (true, _) => {}
                    (false, false) => return Ok(false),
                    (false, true) => {
                        self.requests[id].stage = Stage::Moving;
                        self.clear(source, number, Target::Request(id));
                    }
                }
            }
            Data::WithDroppedReceive => return Ok(false),
            Data::Host(_, filled) if !is_ready || *filled < total => return Ok(false),
            Data::Host(bytes, _) => {
                if total > 0 && !discards {
                    writable(&mut self.requests[id].transfer)?.write(0, bytes)?;
                }
                self.refused_bytes -= if route == Route::Eager { 0 } else { total };
                self.complete(id);
            }
            Data::Device(..) if discards => self.complete(id),
            Data::Device(..) => match self.copy_from_self(id, index, is_ready)? {
                true => self.complete(id),
                false => return Ok(false),
            },
        }
        self.unexpected.remove(index);
        if source != self.rank && !is_returned {
            self.free(source, if route == Route::Eager { total } else { 0 });
        }
        Ok(true)
    }

    /// Gives a message's share of the window back.
    fn free(&mut self, peer: usize, eager_bytes: usize) {
        self.pair(peer).into.taken.add(eager_bytes);
        self.credit(peer);
    }

    fn credit(&mut self, peer: usize) {
        let window = self.window;
        self.pair(peer).credit(window);
        self.activate(peer);
    }

    pub(super) fn left(&self, target: Target) -> usize {
        match target {
            Target::Request(id) => self.requests[id].left(),
            Target::Unexpected(index) => match &self.unexpected[index].data {
                Data::Host(bytes, filled) => bytes.len() - filled,
                _ => 0,
            },
        }
    }

    pub(super) fn room(&mut self, target: Target, len: usize) -> Result<&mut [u8]> {
        match target {
            Target::Request(id) => self.requests[id].room(len),
            Target::Unexpected(index) => match &mut self.unexpected[index].data {
                Data::Host(bytes, filled) => Ok(&mut bytes[*filled..][..len]),
                _ => Ok(&mut []),
            },
        }
    }

    /// Counts the last room as filled, and says whether that was the end of the message.
    pub(super) fn filled(&mut self, target: Target, peer: usize, len: usize) -> Result<bool> {
        let is_last = len == self.left(target);
        self.pair(peer).moves += 1;
        match target {
            Target::Request(id) => {
                self.requests[id].filled(len)?;
                self.calls[self.requests[id].call].has_moved = true;
                is_last.then(|| self.complete(id));
            }
            Target::Unexpected(index) => {
                if let Data::Host(_, filled) = &mut self.unexpected[index].data {
                    *filled += len;
                }
                self.pair(peer).into.filling -= usize::from(is_last);
            }
        }
        Ok(is_last)
    }

    fn fill(&mut self, target: Target, peer: usize, body: &[u8]) -> Result<bool> {
        if body.len() > self.left(target) {
            return Err(malformed(peer, "more than it announced"));
        }
        let whole = if let Target::Request(id) = target { self.requests[id].total } else { 0 };
        deliver(self.room(target, body.len())?, body, whole);
        self.filled(target, peer, body.len())
    }
}
