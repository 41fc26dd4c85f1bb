//! One rank's end of a group on one machine.

use std::sync::Arc;

use comm_core::backend::{
    Allocator, Backend, Buffers, Call, Monitor, Subgroup, Transport, Verdict,
};
use comm_core::kernel::{Reducer, copy};
use comm_core::wait::{ExitReason, Wait};
use comm_core::{BackendKind, Error, Result};

use crate::channel::{Channel, FrameLen, Traffic, WIDE_BODY};
use crate::collectives::SlotCall;
use crate::direct::{Access, Offer, PeerBuffers};
use crate::header::header_len;
use crate::link::ChannelLink;
use crate::outer::Outer;
use crate::region::Region;
use crate::slots::SlotArray;
use crate::{Node, NodeBell};

/// The shared-memory backend. The other backends use it too: alone for a group within one machine,
/// and for the steps within each machine of a group that spans several.
pub struct Engine {
    pub(crate) region: Arc<Region>,
    kind: BackendKind,
    slots: SlotArray,
    reducer: Reducer,
    peers: PeerBuffers,
    /// The collectives' channel to each peer, which is opened on first use.
    channels: Vec<Option<Channel>>,
    has_given_link: bool,
}

impl Engine {
    /// The group of all the node's ranks.
    pub fn whole(node: Node) -> Result<Self> {
        let size = node.arena().size;
        let rank = node.local_rank;
        let offset = header_len(size) as u64;
        Ok(Self::new(Region::attach(Arc::new(node), offset, (0..size).collect(), rank)?))
    }

    /// Makes the engine for a new group of `members`, or returns `None` if this rank is not a
    /// member. The group's memory is at `offset`, which the group's first member has
    /// [reserved](Node::reserve).
    pub fn subgroup(&self, members: &[usize], offset: u64) -> Result<Option<Self>> {
        let Some(rank) = members.iter().position(|&member| member == self.region.rank) else {
            return Ok(None);
        };
        let local_ranks = members.iter().map(|&member| self.region.local_ranks[member]).collect();
        let region = Region::attach(self.region.node.clone(), offset, local_ranks, rank)?;
        Ok(Some(Self::new(region).serving(self.kind)))
    }

    fn new(region: Region) -> Self {
        let size = region.geometry.size;
        let region = Arc::new(region);
        Self {
            kind: BackendKind::Local,
            slots: SlotArray::new(region.clone()),
            reducer: Reducer::default(),
            peers: PeerBuffers::default(),
            channels: (0..size).map(|_| None).collect(),
            has_given_link: false,
            region,
        }
    }

    /// Makes this engine, and those split from it, report `kind` as their backend.
    pub fn serving(self, kind: BackendKind) -> Self {
        Self { kind, ..self }
    }

    /// Makes this engine serve one machine of `outer`, a group that spans several.
    pub fn within(mut self, outer: impl Outer + 'static) -> Self {
        self.slots.outer = Some(Box::new(outer));
        self
    }

    /// Runs one step of a collective of the [outer](Self::within) group, whose ranks have already
    /// agreed on the call.
    pub fn step(&mut self, call: &Call, data: Buffers, wait: &Wait) -> Result<()> {
        self.collective(call, data, wait)?.expect_done()
    }

    /// The machine's shared memory.
    pub fn node(&self) -> &Node {
        &self.region.node
    }

    /// The futex ("bell") on which this rank sleeps until a message comes.
    pub fn bell(&self) -> NodeBell {
        NodeBell(self.region.node.clone())
    }

    /// Returns why `peer` has left, or `None` if it has not.
    pub fn exit_reason(&self, peer: usize) -> Option<ExitReason> {
        self.region.exit_reason(peer)
    }

    /// The collectives' channel to `peer`.
    fn channel(&mut self, peer: usize) -> Result<&mut Channel> {
        match &mut self.channels[peer] {
            Some(channel) => Ok(channel),
            none => Ok(none.insert(self.region.open_channel(peer, Traffic::Collectives)?)),
        }
    }

    /// Sends as much of `bytes` as fits in one frame to `peer`, on the collectives' channel.
    /// Returns the number of bytes sent, which is 0 if the channel is full.
    pub fn push_bytes(&mut self, peer: usize, bytes: &[u8]) -> Result<usize> {
        let len = bytes.len().min(WIDE_BODY);
        let sent = self
            .channel(peer)?
            .try_send(FrameLen { head: 0, body: len }, |_, body| copy(body, &bytes[..len]));
        if !sent {
            return Ok(0);
        }
        self.ring(peer);
        Ok(len)
    }

    /// Copies the bytes of one [`push_bytes`](Self::push_bytes) call into the start of `room`.
    /// Returns the number of bytes, which is 0 if nothing has arrived.
    pub fn pull_bytes(&mut self, peer: usize, room: &mut [u8]) -> Result<usize> {
        let mut len = 0;
        self.channel(peer)?.try_recv(|_, body| {
            let too_long = || Error::backend("a peer sent more than the ranks had agreed");
            copy(room.get_mut(..body.len()).ok_or_else(too_long)?, body);
            len = body.len();
            Ok(true)
        })?;
        if len > 0 {
            // The peer may be waiting for room.
            self.ring(peer);
        }
        Ok(len)
    }

    /// Wakes `peer`'s threads that sleep on its [bell](Self::bell).
    fn ring(&self, peer: usize) {
        self.region.node.bell(self.region.local_ranks[peer]).ring();
    }
}

impl Backend for Engine {
    fn kind(&self) -> BackendKind {
        self.kind
    }

    fn rank(&self) -> usize {
        self.region.rank
    }

    fn size(&self) -> usize {
        self.region.geometry.size
    }

    fn machine(&self) -> usize {
        0
    }

    fn collective(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<Verdict> {
        let Self { slots, reducer, region, peers, .. } = self;
        let mut data = buffers;
        let mut collective =
            SlotCall { slots, reducer, size: region.geometry.size, rank: region.rank, call, wait };

        // A rank that offers its buffers uses a different fingerprint from a rank that does not. So
        // if only some ranks offer, the first attempt returns `Differ` on every rank, and all ranks
        // make a second attempt through the slots. A rank that made no offer uses `was_offered` to
        // tell this case from a real mismatch.
        let mut is_second_attempt = false;
        if let Some(offer) = Offer::new(region, call, &mut data) {
            if collective.reborrow().run_direct(region, peers, &offer, &mut data)? == Verdict::Done
            {
                return Ok(Verdict::Done);
            }
            is_second_attempt = true;
        }
        loop {
            let verdict = collective.reborrow().run(Buffers { output: data.output, ..data })?;
            let must_try_again = verdict == Verdict::Differ
                && !is_second_attempt
                && Access::was_offered(region, collective.slots.round());
            if !must_try_again {
                return Ok(verdict);
            }
            is_second_attempt = true;
        }
    }

    fn allocator(&self) -> Option<Allocator> {
        self.region.node.process.as_ref()?.allocator()
    }

    fn transport(&mut self) -> Result<Transport> {
        // Two owners of one end of a channel would race.
        if std::mem::replace(&mut self.has_given_link, true) {
            return Err(Error::backend("a group has only one link"));
        }
        let link = Box::new(ChannelLink::new(self.region.clone()));
        Ok(Transport { link, presence: self.region.clone(), device: None })
    }

    /// The new group's first member reserves the group's memory, and the other members learn its
    /// offset from the gather.
    fn split(&mut self, group: &Subgroup<'_>, wait: &Wait<'_>) -> Result<Option<Box<dyn Backend>>> {
        let leads = group.members.first() == Some(&self.rank());
        let offset = if leads { self.node().reserve(group.members.len())? } else { 0 };
        let offsets = group.gather(self, &offset.to_ne_bytes(), wait)?;
        let Some(&offset) = offsets.first_chunk() else { return Ok(None) };
        match self.subgroup(group.members, u64::from_ne_bytes(offset))? {
            Some(engine) => Ok(Some(Box::new(engine))),
            None => Ok(None),
        }
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        self.region.clone()
    }
}
