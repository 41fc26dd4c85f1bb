//! The user's sends and receives, in a group that spans machines.
//!
//! Over MPI, a short message travels with its envelope in a buffer of the library's. A long one sends
//! its envelope alone and waits for the receiver's consent, an empty message. Only then, with the peer
//! known to have arrived, does MPI see the user's memory.

use std::time::Duration;

use comm_core::Result;
use comm_core::backend::{Incoming, Outgoing};
use comm_core::base::limits::{MAX_ENVELOPE_BYTES, MAX_SEGMENT_BYTES};
use comm_core::wait::{Awaited, ExitReason, MissingRank, Pace, Progress, Wait};
use comm_local::drive;

use super::ffi::{Loan, Parcel};
use super::peers::{Debt, PACE, Peers, Purpose};

const SHORT: usize = 64 << 10;

/// How many buffers for envelopes are kept between calls.
const SPARE_PARCELS: usize = 8;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    New,
    /// The envelope is in flight.
    Opening,
    /// A segment of this length is in flight.
    Moving(usize),
    Done,
}

struct Message<'a, T> {
    cursor: &'a mut T,
    peer: usize,
    stage: Stage,
    envelope: Option<Parcel>,
    consent: Parcel,
    segment: Loan,
}

impl<'a, T> Message<'a, T> {
    fn new(peer: usize, cursor: &'a mut T) -> Self {
        let (stage, envelope, consent, segment) = Default::default();
        Self { cursor, peer, stage, envelope, consent, segment }
    }

    fn state(&self) -> (usize, bool) {
        (self.peer, self.stage == Stage::Done)
    }
}

/// What all the messages of one exchange use.
pub(super) struct Post<'a> {
    pub peers: &'a mut Peers,
    pub spares: &'a mut Vec<Parcel>,
    pub chunk_limit: usize,
}

impl Post<'_> {
    pub fn exchange(
        self,
        sends: &mut [Outgoing],
        receives: &mut [Incoming],
        wait: &Wait,
    ) -> Result<()> {
        let sends = sends.iter_mut().map(|send| Message::new(send.peer(), send)).collect();
        let receives = receives.iter_mut().map(|recv| Message::new(recv.peer(), recv)).collect();
        let mut exchange = Exchange { post: self, sends, receives, busy: Vec::new() };
        wait.until(&mut exchange).inspect_err(|error| {
            let error = wait.explain(error.clone());
            exchange.receives.iter_mut().for_each(|recv| recv.segment.recall_after(&error));
            exchange.sends.iter_mut().for_each(|send| send.segment.recall_after(&error));
        })
    }

    fn parcel(&mut self) -> Parcel {
        self.spares.pop().unwrap_or_else(|| Parcel::new(vec![0; MAX_ENVELOPE_BYTES + SHORT]))
    }

    fn is_short(&self, len: usize) -> bool {
        len <= SHORT.min(self.chunk_limit)
    }

    fn segment_len(&self, remaining: usize) -> usize {
        remaining.min(self.chunk_limit).min(MAX_SEGMENT_BYTES)
    }

    fn close<T>(&mut self, message: &mut Message<'_, T>, sent: bool) -> Stage {
        self.spares.extend(message.envelope.take().filter(|_| self.spares.len() < SPARE_PARCELS));
        self.peers.count_message(message.peer, sent);
        Stage::Done
    }

    /// Takes a send one stage on, if it can.
    fn send(&mut self, message: &mut Message<'_, Outgoing<'_>>, one_way: bool) -> Result<bool> {
        let (peer, comm) = (message.peer, self.peers.comm());
        if let Some((engine, to)) = self.peers.nearby(peer) {
            let moved = engine.push(to, message.cursor, one_way)?;
            message.stage = if message.cursor.is_done() { Stage::Done } else { Stage::New };
            return Ok(moved);
        }
        let (to, cursor) = (self.peers.to(peer, Purpose::Message), &mut *message.cursor);
        let short = self.is_short(cursor.total());
        let sent = match (message.stage, &mut message.envelope) {
            (Stage::Opening, Some(envelope)) => match envelope.test()? && message.consent.test()? {
                true if short => cursor.total(),
                true => 0,
                false => return Ok(false),
            },
            (Stage::Moving(len), _) if message.segment.0.test()? => len,
            (Stage::Moving(_), _) => return Ok(false),
            _ => {
                let envelope = message.envelope.insert(self.parcel());
                let (head, body) = (cursor.envelope_len(), if short { cursor.total() } else { 0 });
                cursor.open(envelope.bytes());
                envelope.bytes()[head..head + body].copy_from_slice(cursor.segment(body)?);
                envelope.send(comm, 0..head + body, to)?;
                if !short {
                    message.consent.recv(comm, 0, self.peers.from(peer, Purpose::Consent))?;
                }
                message.stage = Stage::Opening;
                return Ok(true);
            }
        };
        cursor.advance(sent);
        message.stage = match self.segment_len(cursor.remaining()) {
            0 => self.close(message, true),
            len => {
                // SAFETY: the segment stays in place until `advance`, which follows the request's end,
                // and the loan does not let the message's borrow end before that.
                message.segment.0 = unsafe { comm.send(cursor.segment(len)?, to) }?;
                Stage::Moving(len)
            }
        };
        Ok(true)
    }

    /// Takes a receive one stage on, if it can.
    fn recv(&mut self, message: &mut Message<'_, Incoming<'_>>) -> Result<bool> {
        let (peer, comm) = (message.peer, self.peers.comm());
        if let Some((engine, from)) = self.peers.nearby(peer) {
            let moved = engine.pull(from, message.cursor)?;
            message.stage = if message.cursor.is_done() { Stage::Done } else { Stage::New };
            return Ok(moved);
        }
        let (from, cursor) = (self.peers.from(peer, Purpose::Message), &mut *message.cursor);
        match (message.stage, &mut message.envelope) {
            (Stage::Opening, Some(envelope)) => {
                if !envelope.test()? {
                    return Ok(false);
                }
                let head = cursor.open(envelope.bytes())?;
                match cursor.remaining() {
                    len if self.is_short(len) => {
                        cursor.write(&envelope.bytes()[head..head + len])?
                    }
                    _ => message.consent.send(comm, 0..0, self.peers.to(peer, Purpose::Consent))?,
                }
            }
            (Stage::Moving(len), _) if message.segment.0.test()? && message.consent.test()? => {
                cursor.advance(len)?;
            }
            (Stage::Moving(_), _) => return Ok(false),
            _ => {
                message.envelope.insert(self.parcel()).recv(comm, 0, from)?;
                message.stage = Stage::Opening;
                return Ok(true);
            }
        }
        message.stage = match self.segment_len(cursor.remaining()) {
            0 => self.close(message, false),
            len => {
                // SAFETY: as for a send's segment.
                message.segment.0 = unsafe { comm.recv(cursor.segment(len)?, from) }?;
                Stage::Moving(len)
            }
        };
        Ok(true)
    }
}

struct Exchange<'a, 's, 'r> {
    post: Post<'a>,
    sends: Vec<Message<'a, Outgoing<'s>>>,
    receives: Vec<Message<'a, Incoming<'r>>>,
    busy: Vec<usize>,
}

impl Exchange<'_, '_, '_> {
    fn debts(&self) -> Vec<(usize, Debt)> {
        let sends = self.sends.iter().map(|send| (send.state(), Debt::Receive));
        let all = sends.chain(self.receives.iter().map(|recv| (recv.state(), Debt::Send)));
        all.filter(|((_, done), _)| !done).map(|((peer, _), debt)| (peer, debt)).collect()
    }
}

impl Awaited for Exchange<'_, '_, '_> {
    fn poll(&mut self) -> Result<Progress> {
        let Self { post, sends, receives, busy } = self;
        let one_way = |peer| receives.iter().all(|receive| receive.peer != peer);
        let sent = drive(sends, busy, Message::state, |send| post.send(send, one_way(send.peer)))?;
        let got = drive(receives, busy, Message::state, |recv| post.recv(recv))?;
        Ok(sent.and(got).progress())
    }

    fn pace(&self) -> Pace {
        PACE
    }

    fn lost(&mut self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        let debts = self.debts();
        self.post.peers.lost(&debts, stalled)
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        let debts = self.debts();
        self.post.peers.missing(&debts, false)
    }
}
