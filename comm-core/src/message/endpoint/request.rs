//! One send or receive in flight.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use super::borrowed::Borrowed;
use super::cursor::Cursor;
use super::table::{Id, Small};
use super::unexpected::MessageId;
use crate::backend::Place;
use crate::base::Result;

pub(super) type RequestId = Id<Request>;

/// Stands for `OpenCall` in a [`CallIndex`], so that this file need not know that type.
pub(crate) enum OfCall {}

/// The index of a call in the endpoint's table of open calls.
pub(crate) type CallIndex = Id<OfCall>;

pub(super) struct Request {
    pub call: CallIndex,
    /// The request's position among the call's transfers.
    pub position: Small,
    /// The request that the same call added before this one.
    pub earlier: Option<RequestId>,
    /// `None` for a receive from any rank, until it has matched.
    pub peer: Option<Small>,
    pub stage: Stage,
    pub cursor: Cursor,
}

impl Request {
    #[inline(always)]
    pub fn peer(&self) -> Option<usize> {
        self.peer.map(Small::get)
    }

    #[inline(always)]
    pub fn is_send(&self) -> bool {
        self.cursor.is_send()
    }

    #[inline(always)]
    pub fn is_posted(&self) -> bool {
        matches!(self.stage, Stage::Posted(_))
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done)
    }
}

/// The [module `message`](crate::message) shows how one stage leads to another.
pub(super) enum Stage {
    /// A send whose header has yet to go, or a receive that has only just been added.
    Queued,
    /// A send whose header has gone, and that waits for a clear-to-send. It holds the number of its
    /// message.
    Offered(u64),
    /// A receive that waits for a message, in the queue of receives with its tag and source.
    Posted(Neighbours),
    /// A receive that has matched this message. It waits for the rest of the data, or for a GPU
    /// stream to finish with the receive's buffer.
    Matched(MessageId),
    /// A receive whose message did not fit. It ends once this rank has finished fetching the
    /// message.
    Refused,
    /// The data is on its way.
    Moving,
    /// As `Moving`, for a send whose receiver reads the sender's own buffer.
    Lending,
    /// A receive of an empty rendezvous. It waits until its clear-to-send has left this rank.
    Confirming,
    /// A receive between GPUs that waits for the sender to agree on where the transfer goes in the
    /// order of GPU launches.
    Proposed(Box<Proposal>),
    /// A GPU-to-GPU message. Its call is voting with its peers on whether to launch their messages
    /// as one NCCL group (see `grouping`). `is_closed` is true once the peer has sent `LastVote`
    /// for this message.
    Voting {
        is_closed: bool,
    },
    /// The backend's thread is to queue the transfer on a GPU.
    Launching(Arc<SharedLaunch>),
    Done,
}

/// The receives before and after a posted receive, in the queue for its tag and source.
#[derive(Clone, Copy)]
pub(super) struct Neighbours {
    pub ahead: Option<RequestId>,
    pub behind: Option<RequestId>,
}

pub(super) struct Proposal {
    pub place: Box<dyn Place>,
    /// Whether both ends can use their buffers as they are, with no scratch memory.
    pub is_whole: bool,
}

/// What the requests of one launch share with the backend's thread, which makes the launch.
#[derive(Default)]
pub(super) struct SharedLaunch {
    /// The backend's thread holds this lock while it uses the buffers.
    pub state: Mutex<LaunchState>,
    /// Counts the transfers that have been queued, so that a long message which is making progress
    /// does not time out. The counter publishes no other data, so `Relaxed` is enough.
    pub queued: AtomicU64,
}

#[derive(Default)]
pub(super) struct LaunchState {
    /// Each buffer with its peer. The list is empty once the launch has begun, or once
    /// `Endpoint::shut` has taken the buffers back.
    pub buffers: Vec<(usize, Borrowed)>,
    pub result: Option<Result<()>>,
}
