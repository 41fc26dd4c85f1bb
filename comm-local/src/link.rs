//! The frames of messages, each through its pair's channel.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use comm_core::Result;
use comm_core::backend::{Limits, Link, Presence, Take};
use comm_core::kernel::stream;
use comm_core::wait::{ExitReason, MissingRank, Pace};

use crate::channel::{Channel, MAX_BODY, Traffic};
use crate::region::Region;

/// Up to this length, waiting for a clear-to-send would cost more than a hundredth of the copy.
const EAGER_BYTES: usize = 1 << 20;
const LEAST_FRAME: usize = 4 << 10;

pub(crate) struct ChannelLink {
    region: Arc<Region>,
    /// By peer, with whether this rank is on that peer's list of senders.
    channels: Vec<Option<(Channel, bool)>>,
    /// The ranks that have sent to this one. Only these are polled for a message from any rank.
    senders: Vec<usize>,
    /// The position of the one that is polled first.
    turn: usize,
}

impl ChannelLink {
    pub fn new(region: Arc<Region>) -> Self {
        let channels = (0..region.geometry.size).map(|_| None).collect();
        Self { region, channels, senders: Vec::new(), turn: 0 }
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
        let taken = self.channel(peer)?.0.try_recv(|head, body| take(peer, head, body))?;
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
    fn limits(&self, _peer: usize) -> Limits {
        Limits { eager: EAGER_BYTES, frame: MAX_BODY, least_frame: LEAST_FRAME, segment: 0 }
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
            // In an exchange the peer's frame may be there already, and can travel while the ring's fence waits.
            self.channel(peer)?.0.prefetch_incoming();
            self.ring(peer);
            self.channel(peer)?.0.prefetch_outgoing((head.len(), body.len()));
        }
        Ok(is_sent)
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
