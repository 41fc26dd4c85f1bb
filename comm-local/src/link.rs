//! Carries the frames of messages, each through its pair's channel.
//!
//! A frame whose body is lent has an empty head in the channel. Its body there is the reference to
//! the lent bytes, followed by the real head.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use comm_core::backend::{Limits, Link, Medium, Presence, Take};
use comm_core::kernel::stream;
use comm_core::wait::{ExitReason, MissingRank, Pace};
use comm_core::{Error, Result};

use crate::channel::{Channel, FrameLen, MAX_BODY, NARROW_BODY, Traffic, WIDE_BODY};
use crate::direct::{Lending, Reference};
use crate::region::Region;

/// A message is never cut into shorter frames than this.
const LEAST_FRAME: usize = 4 << 10;

/// Longer frames are faster, but make a channel take more memory. In a group of up to this many
/// ranks, every channel may carry frames of `MAX_BODY` bytes.
const ALL_LONGEST: usize = 16;
/// In a group of up to this many ranks, every channel may carry "wide" frames, of `WIDE_BODY`
/// bytes.
const ALL_WIDE: usize = 32;
/// In a group larger than `ALL_WIDE`, a rank sends wide frames to at most this many peers: the
/// first peers that need them. That is enough for a stencil's neighbours, a ring and a pipeline.
const MOST_WIDE: usize = 8;

pub(crate) struct ChannelLink {
    region: Arc<Region>,
    /// By peer. A channel is opened when it is first used.
    peers: Vec<Option<Peer>>,
    /// The ranks that have sent to this one. Only these are polled for a message from any rank.
    senders: Vec<usize>,
    /// The position in `senders` at which the next receive from any rank starts polling.
    turn: usize,
    lending: Lending,
    /// The peers that get wide frames, in a large group.
    wide: Vec<usize>,
}

struct Peer {
    channel: Channel,
    /// Whether this rank has put itself on the peer's list of senders.
    is_announced: bool,
    /// Whether this rank's last use of the channel was to take a short frame.
    has_just_received: bool,
}

/// The entry of `peer`, which is made on first use.
#[inline(always)]
fn open<'a>(peers: &'a mut [Option<Peer>], region: &Region, peer: usize) -> Result<&'a mut Peer> {
    match &mut peers[peer] {
        Some(open) => Ok(open),
        vacant => Ok(vacant.insert(Peer::new(region, peer)?)),
    }
}

impl Peer {
    #[cold]
    fn new(region: &Region, peer: usize) -> Result<Self> {
        let channel = region.open_channel(peer, Traffic::Messages)?;
        Ok(Self { channel, is_announced: false, has_just_received: false })
    }
}

/// Wakes `peer` if it is asleep for a message.
#[inline(always)]
fn ring(region: &Region, peer: usize) {
    region.node.bell(region.local_ranks[peer]).ring();
}

/// Copies a frame's head 8 bytes at a time. The head has just been written with 8-byte stores, and
/// a wider load would stall until those stores reached the cache. `black_box` keeps the compiler
/// from merging the loads.
#[inline(always)]
fn copy_head(to: &mut [u8], from: &[u8]) {
    let (to_words, to_rest) = to.as_chunks_mut::<8>();
    let (from_words, from_rest) = from.as_chunks::<8>();
    for (to, from) in to_words.iter_mut().zip(from_words) {
        *to = black_box(u64::from_ne_bytes(*from)).to_ne_bytes();
    }
    for (to, from) in to_rest.iter_mut().zip(from_rest) {
        *to = *from;
    }
}

impl ChannelLink {
    pub fn new(region: Arc<Region>) -> Self {
        Self {
            peers: (0..region.geometry.size).map(|_| None).collect(),
            region,
            senders: Vec::new(),
            turn: 0,
            lending: Lending::default(),
            wide: Vec::with_capacity(MOST_WIDE),
        }
    }

    /// Passes the next frame from `peer` to `take`. Returns `Some(true)` if `take` consumed the
    /// frame, `Some(false)` if `take` left the frame in the channel, and `None` if there is no
    /// frame that can be read.
    #[inline(always)]
    fn recv_from(&mut self, peer: usize, take: Take<'_>) -> Result<Option<bool>> {
        let Self { region, peers, lending, .. } = self;
        let mut is_loan_withdrawn = false;
        let mut is_short = false;
        let Peer { channel, has_just_received, .. } = open(peers, region, peer)?;
        let taken = channel.try_recv(|head, body| {
            is_short = FrameLen { head: head.len(), body: body.len() }.fits_cell();
            if !head.is_empty() {
                return take(peer, head, body);
            }
            // An empty head marks a lent frame: the body holds a reference, and then the real head.
            let (reference, head) = body.split_at(body.len().min(size_of::<Reference>()));
            let taken = lending.read(region, peer, reference, |body| take(peer, head, body))?;
            is_loan_withdrawn = taken.is_none();
            Ok(taken == Some(true))
        })?;
        if is_loan_withdrawn {
            // The sender is leaving, and has nothing more that can be read.
            return Ok(None);
        }
        let had_just_received = *has_just_received;
        *has_just_received = taken == Some(true) && is_short;
        if taken == Some(true) {
            if had_just_received && is_short {
                // Two short frames in a row suggest that this rank is behind the sender, so the
                // next frames have probably arrived. Prefetching them now overlaps with the fence
                // in `ring`. An earlier prefetch could take the cache lines away from a sender that
                // is still writing them.
                channel.prefetch_incoming();
                channel.prefetch_following();
            }
            // The sender may be asleep until there is room.
            ring(region, peer);
        }
        Ok(taken)
    }
}

impl Link for ChannelLink {
    fn limits(&self, peer: usize) -> Limits {
        let frame = if self.peers.len() <= ALL_LONGEST {
            MAX_BODY
        } else if self.peers.len() <= ALL_WIDE || self.wide.contains(&peer) {
            WIDE_BODY
        } else {
            NARROW_BODY
        };
        let medium =
            if self.region.node.is_thread() { Medium::Threads } else { Medium::SharedMemory };
        Limits { medium, frame, least_frame: LEAST_FRAME.min(frame), segment: 0 }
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
        let Peer { channel, is_announced, has_just_received } =
            open(&mut self.peers, &self.region, peer)?;
        let len = FrameLen { head: head.len(), body: body.len() };
        let is_sent = channel.try_send(len, |head_room, body_room| {
            stream(body_room, body, is_streamed);
            // The head goes last, since the receiver is polling its cache line.
            copy_head(head_room, head);
        });
        if !*is_announced {
            *is_announced = true;
            self.region.announce_to(peer);
        }
        if is_sent {
            *has_just_received = false;
            // If the two ranks are exchanging messages, the peer's frame may have arrived already.
            // Prefetching that frame now overlaps with the fence in `ring`.
            channel.prefetch_incoming();
            ring(&self.region, peer);
            channel.prefetch_outgoing(len);
        }
        Ok(is_sent)
    }

    fn can_lend(&self, _peer: usize, bytes: &[u8]) -> bool {
        Lending::refer(&self.region, bytes).is_some()
    }

    #[allow(unsafe_code)]
    unsafe fn try_lend(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<bool> {
        let Some(reference) = Lending::refer(&self.region, body) else {
            return Err(Error::backend("a message has left shared memory"));
        };
        self.lending.note_loan();
        let reference = reference.as_flattened();
        let channel = &mut open(&mut self.peers, &self.region, peer)?.channel;
        let len = FrameLen { head: 0, body: reference.len() + head.len() };
        let is_sent = channel.try_send(len, |_, room| {
            room[..reference.len()].copy_from_slice(reference);
            room[reference.len()..].copy_from_slice(head);
        });
        if is_sent {
            // `has_sent` will be true once the peer has taken this frame, and so read the loan.
            channel.mark();
            ring(&self.region, peer);
        }
        Ok(is_sent)
    }

    fn has_sent(&mut self, peer: usize) -> Result<bool> {
        Ok(open(&mut self.peers, &self.region, peer)?.channel.is_caught_up())
    }

    fn release(&mut self, _error: &Error) {
        self.lending.withdraw(&self.region);
    }

    fn try_recv(&mut self, peer: Option<usize>, take: Take<'_>) -> Result<bool> {
        if let Some(peer) = peer {
            return Ok(self.recv_from(peer, take)?.is_some());
        }
        // This is a receive from any rank. Pick up new senders, and then poll all the senders in
        // turn.
        while let Some(sender) = self.region.sender(self.senders.len()) {
            self.senders.push(sender);
        }
        for position in (self.turn..self.senders.len()).chain(0..self.turn) {
            if let Some(is_taken) = self.recv_from(self.senders[position], take)? {
                // If `take` left the frame in its channel, the next call must start at the same
                // sender, so that it shows the same frame again.
                self.turn = position + usize::from(is_taken);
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
