//! The user's sends and receives, in a group that spans machines.
//!
//! Over MPI, a small message is eager: it is copied behind its envelope. A larger one is a rendezvous:
//! the envelope goes alone, and the receiver answers with an empty clear-to-send. Only then, with both
//! ranks known to be in the call, is MPI given the user's memory.

use comm_core::Result;
use comm_core::backend::{Incoming, Outgoing};
use comm_core::base::limits::{MAX_ENVELOPE_BYTES, MAX_SEGMENT_BYTES};
use comm_core::wait::{Progress, Wait};
use comm_local::drive;

use super::ffi::{BorrowedRequest, OwnedRequest};
use super::peers::{Peers, Pending};
use super::progress::{Transfers, complete};
use super::tags::Tag;

const EAGER_BYTES: usize = 64 << 10;

/// How many buffers for envelopes are kept between calls.
const SPARE_BUFFERS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    New,
    /// The envelope is in flight.
    Envelope,
    /// A segment of this length is in flight.
    Segment(usize),
    Done,
}

struct Message<'a, T> {
    cursor: &'a mut T,
    peer: usize,
    stage: Stage,
    envelope: Option<OwnedRequest>,
    /// The clear-to-send.
    cts: OwnedRequest,
    segment: BorrowedRequest,
}

impl<'a, T> Message<'a, T> {
    fn new(peer: usize, cursor: &'a mut T) -> Self {
        let (cts, segment) = Default::default();
        Self { cursor, peer, stage: Stage::New, envelope: None, cts, segment }
    }

    fn state(&self) -> (usize, bool) {
        (self.peer, self.stage == Stage::Done)
    }
}

/// What a group's messages share from call to call.
pub(super) struct Protocol {
    pub spares: Vec<OwnedRequest>,
    pub chunk_limit: usize,
}

impl Protocol {
    pub fn exchange(
        &mut self,
        peers: &mut Peers,
        sends: &mut [Outgoing],
        receives: &mut [Incoming],
        wait: &Wait,
    ) -> Result<()> {
        let sends = sends.iter_mut().map(|send| Message::new(send.peer(), send)).collect();
        let receives = receives.iter_mut().map(|recv| Message::new(recv.peer(), recv)).collect();
        complete(peers, Exchange { protocol: self, sends, receives, busy: Vec::new() }, wait)
    }

    fn buffer(&mut self) -> OwnedRequest {
        let new = || OwnedRequest::new(vec![0; MAX_ENVELOPE_BYTES + EAGER_BYTES]);
        self.spares.pop().unwrap_or_else(new)
    }

    fn is_eager(&self, len: usize) -> bool {
        len <= EAGER_BYTES.min(self.chunk_limit)
    }

    fn segment_len(&self, remaining: usize) -> usize {
        remaining.min(self.chunk_limit).min(MAX_SEGMENT_BYTES)
    }

    fn finish<T>(&mut self, peers: &Peers, message: &mut Message<'_, T>, sent: bool) -> Stage {
        self.spares.extend(message.envelope.take().filter(|_| self.spares.len() < SPARE_BUFFERS));
        peers.count_message(message.peer, sent);
        Stage::Done
    }

    /// Advances a send by one stage, if it can.
    fn send(&mut self, peers: &Peers, message: &mut Message<'_, Outgoing<'_>>) -> Result<bool> {
        let (peer, cursor) = (message.peer, &mut *message.cursor);
        let to = peers.to(peer, Tag::Message);
        let eager = self.is_eager(cursor.total());
        let sent = match (message.stage, &mut message.envelope) {
            (Stage::Envelope, Some(envelope)) => match envelope.test()? && message.cts.test()? {
                true if eager => cursor.total(),
                true => 0,
                false => return Ok(false),
            },
            (Stage::Segment(len), _) if message.segment.0.test()? => len,
            (Stage::Segment(_), _) => return Ok(false),
            _ => {
                let envelope = message.envelope.insert(self.buffer());
                let (head, body) = (cursor.envelope_len(), if eager { cursor.total() } else { 0 });
                cursor.open(envelope.bytes());
                envelope.bytes()[head..head + body].copy_from_slice(cursor.segment(body)?);
                envelope.send(0..head + body, to)?;
                if !eager {
                    message.cts.recv(0, peers.from(peer, Tag::ClearToSend))?;
                }
                message.stage = Stage::Envelope;
                return Ok(true);
            }
        };
        cursor.advance(sent);
        message.stage = match self.segment_len(cursor.remaining()) {
            0 => self.finish(peers, message, true),
            len => {
                // SAFETY: the segment stays in place until `advance`, which follows the request's end,
                // and a `BorrowedRequest` does not outlive the message's borrow.
                unsafe { message.segment.0.send(cursor.segment(len)?, to) }?;
                Stage::Segment(len)
            }
        };
        Ok(true)
    }

    /// Advances a receive by one stage, if it can.
    fn recv(&mut self, peers: &Peers, message: &mut Message<'_, Incoming<'_>>) -> Result<bool> {
        let (peer, cursor) = (message.peer, &mut *message.cursor);
        let from = peers.from(peer, Tag::Message);
        match (message.stage, &mut message.envelope) {
            (Stage::Envelope, Some(envelope)) => {
                if !envelope.test()? {
                    return Ok(false);
                }
                let head = cursor.open(envelope.bytes())?;
                match cursor.remaining() {
                    len if self.is_eager(len) => {
                        cursor.write(&envelope.bytes()[head..head + len])?
                    }
                    _ => message.cts.send(0..0, peers.to(peer, Tag::ClearToSend))?,
                }
            }
            (Stage::Segment(len), _) if message.segment.0.test()? && message.cts.test()? => {
                cursor.advance(len)?;
            }
            (Stage::Segment(_), _) => return Ok(false),
            _ => {
                message.envelope.insert(self.buffer()).recv(0, from)?;
                message.stage = Stage::Envelope;
                return Ok(true);
            }
        }
        message.stage = match self.segment_len(cursor.remaining()) {
            0 => self.finish(peers, message, false),
            len => {
                // SAFETY: as for a send's segment.
                unsafe { message.segment.0.recv(cursor.segment(len)?, from) }?;
                Stage::Segment(len)
            }
        };
        Ok(true)
    }
}

/// The messages of one call.
struct Exchange<'a, 's, 'r> {
    protocol: &'a mut Protocol,
    sends: Vec<Message<'a, Outgoing<'s>>>,
    receives: Vec<Message<'a, Incoming<'r>>>,
    busy: Vec<usize>,
}

impl Transfers for Exchange<'_, '_, '_> {
    fn poll(&mut self, peers: &mut Peers) -> Result<Progress> {
        let Self { protocol, sends, receives, busy } = self;
        let one_way = |peer| receives.iter().all(|receive| receive.peer != peer);
        let sent = drive(sends, busy, Message::state, |send| match peers.nearby(send.peer) {
            Some((engine, to)) => {
                let moved = engine.push(to, send.cursor, one_way(send.peer))?;
                send.stage = if send.cursor.is_done() { Stage::Done } else { Stage::New };
                Ok(moved)
            }
            None => protocol.send(peers, send),
        })?;
        let got = drive(receives, busy, Message::state, |recv| match peers.nearby(recv.peer) {
            Some((engine, from)) => {
                let moved = engine.pull(from, recv.cursor)?;
                recv.stage = if recv.cursor.is_done() { Stage::Done } else { Stage::New };
                Ok(moved)
            }
            None => protocol.recv(peers, recv),
        })?;
        Ok(sent.and(got).progress())
    }

    fn pending(&self) -> Vec<(usize, Pending)> {
        let sends = self.sends.iter().map(|send| (send.state(), Pending::Send));
        let all = sends.chain(self.receives.iter().map(|recv| (recv.state(), Pending::Receive)));
        all.filter(|((_, done), _)| !done).map(|((peer, _), pending)| (peer, pending)).collect()
    }

    fn cancel(&mut self) -> bool {
        self.receives.iter_mut().all(|recv| recv.segment.0.cancel())
            && self.sends.iter_mut().all(|send| send.segment.0.cancel())
    }
}
