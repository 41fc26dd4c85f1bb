//! The frames of messages, each through its pair's channel. One whose body is lent has no head
//! there: its body is the reference, and then the head.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use comm_core::backend::{Limits, Link, Presence, Take};
use comm_core::kernel::stream;
use comm_core::wait::{ExitReason, MissingRank, Pace};
use comm_core::{Error, Result};

use crate::channel::{Channel, MAX_BODY, NARROW_BODY, Traffic};
use crate::direct::{Lending, Reference};
use crate::region::Region;

/// Up to this length, waiting for a clear-to-send would cost more than a hundredth of the copy.
const EAGER_BYTES: usize = 1 << 20;
const LEAST_FRAME: usize = 4 << 10;

/// Long frames make a channel take 16 times the memory. So in a group of over `ALL_WIDE` ranks, a
/// rank sends them only to the first peers that need them: enough for a stencil's neighbours, a
/// ring and a pipeline.
const ALL_WIDE: usize = 32;
const MOST_WIDE: usize = 8;

pub(crate) struct ChannelLink {
    region: Arc<Region>,
    /// By peer, with whether this rank is on that peer's list of senders.
    channels: Vec<Option<(Channel, bool)>>,
    /// The ranks that have sent to this one. Only these are polled for a message from any rank.
    senders: Vec<usize>,
    /// The position of the one that is polled first.
    turn: usize,
    lending: Lending,
    wide: Vec<usize>,
}

impl ChannelLink {
    pub fn new(region: Arc<Region>) -> Self {
        let channels = (0..region.geometry.size).map(|_| None).collect();
        let (senders, turn, lending) = Default::default();
        Self { region, channels, senders, turn, lending, wide: Vec::with_capacity(MOST_WIDE) }
    }

    #[inline(always)]
    fn channel(&mut self, peer: usize) -> Result<&mut (Channel, bool)> {
        match &mut self.channels[peer] {
            Some(channel) => Ok(channel),
            none => open(&self.region, peer, none),
        }
    }

    #[inline(always)]
    fn ring(&self, peer: usize) {
        self.region.node.bell(self.region.local_ranks[peer]).ring();
    }

    #[inline(always)]
    fn recv_from(&mut self, peer: usize, take: Take<'_>) -> Result<Option<bool>> {
        let Self { region, channels, lending, .. } = self;
        let (channel, _) = match &mut channels[peer] {
            Some(channel) => channel,
            none => open(region, peer, none)?,
        };
        let mut is_withdrawn = false;
        let taken = channel.try_recv(|head, body| {
            if !head.is_empty() {
                return take(peer, head, body);
            }
            let (reference, head) = body.split_at(body.len().min(size_of::<Reference>()));
            let taken = lending.read(region, peer, reference, |body| take(peer, head, body))?;
            is_withdrawn = taken.is_none();
            Ok(taken == Some(true))
        })?;
        // Its sender is leaving, and has nothing more that can be read.
        let taken = taken.filter(|_| !is_withdrawn);
        if taken == Some(true) {
            self.ring(peer);
        }
        Ok(taken)
    }
}

#[cold]
fn open<'a>(
    region: &Region,
    peer: usize,
    slot: &'a mut Option<(Channel, bool)>,
) -> Result<&'a mut (Channel, bool)> {
    Ok(slot.insert((region.open_channel(peer, Traffic::Messages)?, false)))
}

impl Link for ChannelLink {
    fn limits(&self, peer: usize) -> Limits {
        let is_wide = self.channels.len() <= ALL_WIDE || self.wide.contains(&peer);
        let frame = if is_wide { MAX_BODY } else { NARROW_BODY };
        Limits { eager: EAGER_BYTES, frame, least_frame: LEAST_FRAME.min(frame), segment: 0 }
    }

    fn widen(&mut self, peer: usize) {
        if self.wide.len() < MOST_WIDE {
            self.wide.push(peer);
        }
    }

    fn try_send(
        &mut self,
        peer: usize,
        head: &[u8],
        body: &[u8],
        is_streamed: bool,
    ) -> Result<bool> {
        let (channel, is_announced) = self.channel(peer)?;
        let is_sent = channel.try_send((head.len(), body.len()), |head_room, body_room| {
            // The head goes last, since the receiver is polling its line.
            stream(body_room, body, is_streamed);
            // By words, as it was just written: a wider load would wait for those stores to land.
            let ((to, rest), (from, last)) =
                (head_room.as_chunks_mut::<8>(), head.as_chunks::<8>());
            to.iter_mut()
                .zip(from)
                .for_each(|(to, from)| *to = black_box(u64::from_ne_bytes(*from)).to_ne_bytes());
            rest.iter_mut().zip(last).for_each(|(to, from)| *to = *from);
        });
        if !std::mem::replace(is_announced, true) {
            self.region.announce_to(peer);
        }
        if is_sent {
            // In an exchange the peer's frame may be there already, and can travel while the ring's
            // fence waits.
            self.channel(peer)?.0.prefetch_incoming();
            self.ring(peer);
            self.channel(peer)?.0.prefetch_outgoing((head.len(), body.len()));
        }
        Ok(is_sent)
    }

    /// A thread's messages stay eager where they can be, since any of its buffers would do.
    fn can_lend(&self, _peer: usize, bytes: &[u8]) -> bool {
        (!self.region.node.is_thread() || bytes.len() > EAGER_BYTES)
            && Lending::refer(&self.region, bytes).is_some()
    }

    #[allow(unsafe_code)]
    unsafe fn try_lend(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<bool> {
        let reference = Lending::refer(&self.region, body);
        let reference =
            reference.ok_or_else(|| Error::backend("a message has left shared memory"))?;
        self.lending.note_loan();
        let (reference, channel) = (reference.as_flattened(), &mut self.channel(peer)?.0);
        let is_sent = channel.try_send((0, reference.len() + head.len()), |_, room| {
            room[..reference.len()].copy_from_slice(reference);
            room[reference.len()..].copy_from_slice(head);
        });
        if is_sent {
            channel.mark();
            self.ring(peer);
        }
        Ok(is_sent)
    }

    fn test(&mut self, peer: usize, _is_send: bool) -> Result<bool> {
        Ok(self.channel(peer)?.0.is_caught_up())
    }

    fn release(&mut self, _error: &Error) {
        self.lending.withdraw(&self.region);
    }

    fn try_recv(&mut self, peer: Option<usize>, take: Take<'_>) -> Result<bool> {
        if let Some(peer) = peer {
            return Ok(self.recv_from(peer, take)?.is_some());
        }
        while let Some(sender) = self.region.sender(self.senders.len()) {
            self.senders.push(sender);
        }
        for at in (self.turn..self.senders.len()).chain(0..self.turn) {
            if let Some(is_taken) = self.recv_from(self.senders[at], take)? {
                self.turn = at + usize::from(is_taken);
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Presence for Region {
    fn departure(&self, peer: usize) -> Option<ExitReason> {
        self.exit_reason(peer)
    }

    fn missing(&self, peers: &[usize]) -> Vec<MissingRank> {
        peers.iter().map(|&peer| Region::missing(self, peer)).collect()
    }

    fn pace(&self) -> Pace {
        self.pace
    }

    fn wakes(&self) -> bool {
        true
    }

    fn sleep_unless(&self, limit: Duration, look: &mut dyn FnMut() -> bool) {
        self.node.bell(self.node.local_rank).sleep_unless(limit, look);
    }

    fn ring(&self) {
        self.node.bell(self.node.local_rank).ring();
    }
}
