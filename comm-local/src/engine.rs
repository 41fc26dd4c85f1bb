//! One rank's end of a group on one machine.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use comm_core::backend::{
    Backend, Buffers, Call, Incoming, Monitor, Outgoing, Verdict, gather_records,
};
use comm_core::kernel::Reducer;
use comm_core::wait::{ExitReason, Wait};
use comm_core::{BackendKind, Error, Result};

use crate::Node;
use crate::arena::header_len;
use crate::channel::{Channel, MAX_BODY, Traffic};
use crate::collectives::Collective;
use crate::copy::{LEAST_STREAMED, copy, stream};
use crate::exchange::Exchange;
use crate::protocol::Doorbell;
use crate::region::Region;
use crate::slots::SlotArray;

/// A message is cut into about this many frames or more, unless it is short, so that the receiver
/// starts before the sender is done.
const STAGES: usize = 8;
const LEAST_FRAME: usize = 4 << 10;

/// The shared-memory backend. MPI uses it whole for a group on one machine, and its channels alone
/// for one that spans several.
pub struct Engine {
    pub(crate) region: Arc<Region>,
    kind: BackendKind,
    slots: SlotArray,
    reducer: Reducer,
    /// By peer, then kind of traffic.
    channels: Vec<[Option<Channel>; 2]>,
    /// Kept between exchanges, so that they do not allocate.
    busy: Vec<usize>,
}

impl Engine {
    /// The group of all the node's ranks.
    pub fn whole(node: Node) -> Result<Self> {
        let (size, rank) = (node.arena().size, node.local_rank);
        let offset = header_len(size) as u64;
        Ok(Self::new(Region::attach(Arc::new(node), offset, (0..size).collect(), rank)?))
    }

    /// A new group of some of this one's `members`, at an `offset` that the first of them has
    /// [reserved](Node::reserve). It is `None` if this rank is not among them.
    pub fn subgroup(&self, members: &[usize], offset: u64) -> Result<Option<Self>> {
        let Some(rank) = members.iter().position(|&member| member == self.region.rank) else {
            return Ok(None);
        };
        let local_ranks = members.iter().map(|&member| self.region.local_ranks[member]).collect();
        let region = Region::attach(self.region.node.clone(), offset, local_ranks, rank)?;
        Ok(Some(Self::new(region).serving(self.kind)))
    }

    fn new(region: Region) -> Self {
        let (size, region) = (region.geometry.size, Arc::new(region));
        Self {
            kind: BackendKind::Local,
            slots: SlotArray::new(region.clone()),
            reducer: Reducer::default(),
            channels: (0..size).map(|_| [None, None]).collect(),
            busy: Vec::with_capacity(size),
            region,
        }
    }

    /// Makes this engine, and those split from it, report `kind` as their backend.
    pub fn serving(self, kind: BackendKind) -> Self {
        Self { kind, ..self }
    }

    /// The machine's shared memory.
    pub fn node(&self) -> &Node {
        &self.region.node
    }

    /// Why `peer` will send and receive nothing more, if that is so.
    pub fn exit_reason(&self, peer: usize) -> Option<ExitReason> {
        self.region.exit_reason(peer)
    }

    /// The channel to `peer`, and its doorbell.
    #[inline]
    fn channel(
        &mut self,
        peer: usize,
        traffic: Traffic,
    ) -> Result<(&mut Channel, Doorbell<'_, AtomicU32>)> {
        let channel = match &mut self.channels[peer][traffic as usize] {
            Some(channel) => channel,
            none => none.insert(self.region.open_channel(peer, traffic)?),
        };
        Ok((channel, self.region.doorbell(peer)))
    }

    /// Sends the next frame of an unfinished `message` to `peer`, if there is room. It is `one_way`
    /// unless this rank is receiving from `peer` too.
    #[inline]
    pub fn push(&mut self, peer: usize, message: &mut Outgoing<'_>, one_way: bool) -> Result<bool> {
        let frame = (message.total() / STAGES).next_multiple_of(LEAST_FRAME);
        let body = message.remaining().min(frame.clamp(LEAST_FRAME, MAX_BODY));
        let streamed = one_way && message.total() >= LEAST_STREAMED;
        let (channel, doorbell) = self.channel(peer, Traffic::Messages)?;
        channel.try_send(&doorbell, (message.envelope_len(), body), |head, body| {
            if !head.is_empty() {
                message.open(head);
            }
            stream(body, message.segment(body.len())?, streamed);
            message.advance(body.len());
            Ok(())
        })
    }

    /// Receives the next frame of an unfinished `message` from `peer`, if it has come.
    #[inline]
    pub fn pull(&mut self, peer: usize, message: &mut Incoming<'_>) -> Result<bool> {
        let (channel, doorbell) = self.channel(peer, Traffic::Messages)?;
        channel.try_recv(&doorbell, |head, body| {
            if !message.is_open() {
                message.open(head)?;
            }
            copy(message.segment(body.len())?, body);
            message.advance(body.len())
        })
    }

    /// Sends the start of `bytes` to `peer` on the collectives' channel, and returns how many went.
    pub fn push_bytes(&mut self, peer: usize, bytes: &[u8]) -> Result<usize> {
        let len = bytes.len().min(MAX_BODY);
        let (channel, doorbell) = self.channel(peer, Traffic::Collectives)?;
        let sent = channel.try_send(&doorbell, (0, len), |_, body| {
            copy(body, &bytes[..len]);
            Ok(())
        })?;
        Ok(if sent { len } else { 0 })
    }

    /// Receives what one [`push_bytes`](Self::push_bytes) sent, if it has come, into the start of
    /// `room`. Returns its length.
    pub fn pull_bytes(&mut self, peer: usize, room: &mut [u8]) -> Result<usize> {
        let mut len = 0;
        let (channel, doorbell) = self.channel(peer, Traffic::Collectives)?;
        channel.try_recv(&doorbell, |_, body| {
            let too_long = || Error::backend("a peer sent more than the ranks had agreed");
            copy(room.get_mut(..body.len()).ok_or_else(too_long)?, body);
            len = body.len();
            Ok(())
        })?;
        Ok(len)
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

    fn collective(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<Verdict> {
        let Self { slots, reducer, region, .. } = self;
        Collective { slots, reducer, size: region.geometry.size, rank: region.rank, call, wait }
            .run(buffers)
    }

    fn exchange(
        &mut self,
        sends: &mut [Outgoing<'_>],
        receives: &mut [Incoming<'_>],
        wait: &Wait<'_>,
    ) -> Result<()> {
        let mut busy = std::mem::take(&mut self.busy);
        let outcome =
            wait.until(&mut Exchange { engine: self, sends, receives, busy: &mut busy, lost: 0 });
        self.busy = busy;
        outcome
    }

    fn split(&mut self, members: &[usize], wait: &Wait<'_>) -> Result<Option<Box<dyn Backend>>> {
        let leads = members.first() == Some(&self.rank());
        let offset = if leads { self.node().reserve(members.len())? } else { 0 };
        let offsets = gather_records(self, &offset.to_ne_bytes(), wait)?;
        let Some(&leader) = members.first() else { return Ok(None) };
        let offset = u64::from_ne_bytes(offsets.as_chunks().0[leader]);
        Ok(self.subgroup(members, offset)?.map(|engine| Box::new(engine) as _))
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        self.region.clone()
    }
}
