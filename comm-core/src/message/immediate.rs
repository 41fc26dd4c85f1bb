//! A blocking call's eager messages, moved with no request while nothing else is going on.
//!
//! What is left when the peer is late, or another frame comes first, is posted as usual.

use super::endpoint::State;
use super::frame::{Control, Frame, MORE_HEAD, Route};
use super::pair::Target;
use super::request::Stage;
use super::{Endpoint, Header, Lent};
use crate::backend::envelope;
use crate::base::Result;
use crate::buffer::{Input, Layout, Output, Writable};
use crate::kernel::{LEAST_STREAMED, copy};

/// The longest head that is built here, in a buffer that is cheap to clear.
const SHORT_HEAD: usize = 64;

/// How far a call has got. With a message that is partly moved, the call must be posted before the endpoint
/// is unlocked.
#[derive(Clone, Copy, Default)]
pub(crate) struct HeadStart {
    /// The bytes sent, once the header has been.
    sent: Option<usize>,
    pub is_sent: bool,
    /// The sender, once the header has been read.
    pub source: Option<usize>,
    received: usize,
    pub is_received: bool,
}

impl HeadStart {
    /// Whether a send that has gone was all of the call.
    #[inline(always)]
    pub fn ends(&self, transfers: &[Lent<'_>]) -> bool {
        transfers.len() == usize::from(self.is_sent)
    }
}

#[derive(PartialEq)]
enum Step {
    Moved,
    Blocked,
    /// The call must be posted.
    Refused,
}

impl Endpoint {
    /// Sends a message to another rank if it is one frame.
    #[inline(always)]
    pub fn send_short(
        &mut self,
        send: (&Input<'_>, usize),
        header: Header,
        start: &mut HeadStart,
    ) -> Result<()> {
        if send.0.layout.bytes() <= self.state.pair(send.1).limits.least_frame {
            self.send_step(send, header, false, start)?;
        }
        Ok(())
    }

    /// Moves a send to a rank that has been met, and a receive, both of host memory, until `spins` polls in a row find nothing.
    #[inline(always)]
    pub fn run_now(
        &mut self,
        send: Option<(&Input<'_>, usize)>,
        receive: Option<(&mut Output<'_>, Option<usize>)>,
        (header, spins): (Header, u32),
        start: &mut HeadStart,
    ) -> Result<()> {
        // The next message from a peer might be another's.
        if !(self.state.calls.is_empty() && self.state.unexpected.is_empty()) {
            return Ok(());
        }
        let mut receive = receive.and_then(|(out, source)| match out.memory.bytes() {
            Writable::Host(room) => Some((room, &out.layout, source)),
            Writable::Device(_) => None,
        });
        let (mut idle, is_one_way) = (0, receive.is_none());
        while idle <= spins {
            let sent = match send {
                Some(send) if !start.is_sent => self.send_step(send, header, is_one_way, start)?,
                _ => Step::Blocked,
            };
            let received = match &mut receive {
                Some((room, layout, source)) if !start.is_received && sent != Step::Refused => {
                    self.receive_step((room, layout, *source), header, start)?
                }
                _ => Step::Blocked,
            };
            let is_done = (send.is_none() || start.is_sent) && (is_one_way || start.is_received);
            if is_done || sent == Step::Refused || received == Step::Refused {
                break;
            } else if sent == Step::Moved || received == Step::Moved {
                idle = 0;
            } else {
                idle += 1;
                std::hint::spin_loop();
            }
        }
        // A credit may have become due.
        match start.source.filter(|_| start.is_received && (start.is_sent || start.sent.is_none()))
        {
            Some(peer) if !self.state.pair(peer).out.control.is_empty() => {
                self.write(peer).map(drop)
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn send_step(
        &mut self,
        (input, peer): (&Input<'_>, usize),
        header: Header,
        is_one_way: bool,
        start: &mut HeadStart,
    ) -> Result<Step> {
        let (window, Some(bytes)) = (self.state.window, input.memory.bytes().host()) else {
            return Ok(Step::Refused);
        };
        if start.sent.is_none() && self.lends(peer, bytes) {
            return Ok(Step::Refused);
        }
        self.widen(peer, bytes.len());
        let (pair, total, at) = (self.state.pair(peer), bytes.len(), start.sent.unwrap_or(0));
        let mut step = Step::Blocked;
        if start.sent != Some(total) {
            let head = &mut [0; SHORT_HEAD];
            let head = match start.sent {
                Some(_) => &MORE_HEAD,
                None if total <= pair.limits.eager
                    && 8 + envelope::encoded_len(&input.layout) <= SHORT_HEAD
                    && pair.out.queued.is_empty()
                    && pair.out.control.is_empty()
                    && pair.has_room(window, total) == (true, true) =>
                {
                    header.encode(Route::Eager, input, head)
                }
                None => return Ok(Step::Refused),
            };
            let body = &bytes[at..][..pair.frame_len(total, total - at, is_one_way)];
            if !self.link.try_send(peer, head, body, is_one_way && total >= LEAST_STREAMED)? {
                return Ok(Step::Blocked);
            } else if start.sent.replace(at + body.len()).is_none() {
                pair.out.sent.add(total);
            }
            step = Step::Moved;
        }
        start.is_sent = start.sent == Some(total) && self.link.is_flushed(peer)?;
        Ok(step)
    }

    #[inline(always)]
    fn receive_step(
        &mut self,
        (room, layout, source): (&mut [u8], &Layout<'_>, Option<usize>),
        own: Header,
        start: &mut HeadStart,
    ) -> Result<Step> {
        let (state, source, mut step) = (&mut self.state, start.source.or(source), Step::Blocked);
        self.link.try_recv(source, &mut |peer, head, body| {
            step = Step::Refused;
            let Some(Some(pair)) = state.pairs.get_mut(peer) else { return Ok(false) };
            let fits = source.is_none_or(|source| source == peer)
                && body.len() <= room.len() - start.received;
            match (Frame::decode(head), start.source) {
                (Some(Frame::Message(header, Route::Eager, envelope)), None)
                    if fits
                        && header.tag == own.tag
                        && !header.labels_differ(own)
                        && envelope::matches(envelope, layout).is_some() =>
                {
                    pair.into.arrived.add(room.len());
                    pair.into.taken.add(room.len());
                    pair.credit(state.window);
                    if !pair.out.control.is_empty() {
                        state.activate(peer);
                    }
                    start.source = Some(peer);
                }
                (Some(Frame::More), Some(_)) if fits => {}
                (Some(Frame::Control(credit @ Control::Credit { .. })), _) => {
                    step = Step::Moved;
                    return state.read_control(peer, credit).map(|()| true);
                }
                _ => return Ok(false),
            }
            copy(&mut room[start.received..], body);
            start.received += body.len();
            (start.is_received, step) = (start.received == room.len(), Step::Moved);
            Ok(true)
        })?;
        Ok(step)
    }
}

impl State {
    /// Lets a new request go on from where its call has got to, if it has begun.
    pub(super) fn take_over(&mut self, id: usize) -> bool {
        let request = &mut self.requests[id];
        let call = &mut self.calls[request.call];
        let HeadStart { sent, source, received, .. } = call.head_start;
        match (request.is_send, request.peer.zip(sent), source) {
            (true, Some((peer, sent)), _) => {
                (request.moved, request.stage) = (sent, Stage::Moving);
                let (is_whole, out) = (request.left() == 0, &mut self.pair(peer).out);
                if is_whole {
                    out.unflushed.push(id)
                } else {
                    out.queued.push_front(id)
                }
                out.needs_flush = true;
            }
            (false, _, Some(peer)) => {
                (request.moved, request.stage, call.outcome.source) =
                    (received, Stage::Moving, source);
                if request.peer.replace(peer).is_none() {
                    self.attach(peer, false);
                }
                self.pair(peer).into.eager = Some(Target::Request(id));
            }
            _ => return false,
        }
        true
    }
}
