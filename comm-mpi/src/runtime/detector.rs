//! The failure detector: how a rank learns that a peer on another machine has left, or what it is doing.
//!
//! Nothing is sent until a wait stalls. Then the rank queries the peers that it needs. They reply from
//! their own waits or their monitor thread, and once more when they leave. A reply counts the operations
//! that its sender has completed, so a peer that left after doing its part is not taken for lost.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use comm_core::base::lock;
use comm_core::wait::{ExitReason, sleep_until};
use comm_core::{Error, Result};

use super::ffi::{Address, Comm, OwnedRequest, Request};
use super::status::{Counts, STATUS_BYTES, Status, StatusMessage};

/// A group has [`TAGS`] tags above this one, which each rank picks for itself and gives its peers.
const STATUS_TAG: c_int = 0;
const TAGS: c_int = 3;

/// How many groups that this rank has left are remembered, for peers that are still finishing.
const REMEMBERED: usize = 256;

static DETECTORS: Mutex<Vec<Arc<FailureDetector>>> = Mutex::new(Vec::new());

/// Starts a detector on a private communicator, and enters the group of all its `size` ranks.
pub(super) fn start(comm: Comm<'static>, size: usize) -> Result<Membership> {
    let (max_tag, state) = (Comm::max_tag()?, Mutex::default());
    let detector = Arc::new(FailureDetector { comm, max_tag, state });
    // In this order, or a reply could say that this rank has left a group that it has yet to enter.
    Membership::new(&detector, size).inspect(|_| lock(&DETECTORS).push(detector))
}

/// Replies to the queries that have come. Returns false once MPI can no longer be used.
pub(super) fn poll_all() -> bool {
    let detectors = lock(&DETECTORS).clone();
    detectors.iter().all(|detector| detector.poll().is_ok())
}

/// Goes on replying until every rank has called this, and then drops the messages never received.
pub(super) fn stop_all() {
    let mut barriers: Vec<Request> =
        lock(&DETECTORS).iter().flat_map(|d| d.comm.barrier()).collect();
    sleep_until(None, || {
        barriers.retain_mut(|barrier| matches!(barrier.test(), Ok(false)));
        !poll_all() || barriers.is_empty()
    });
    for detector in std::mem::take(&mut *lock(&DETECTORS)) {
        let _no_other_receiver = lock(&detector.state);
        detector.comm.discard(None);
    }
}

/// This rank's counts in one group. They decide whether it is lost only once the detector's lock has
/// ordered them, and otherwise only word an error, so they need no ordering of their own.
pub(super) struct Counters {
    pub collectives: AtomicU64,
    /// By peer: sent, then received.
    pub messages: Vec<[AtomicU64; 2]>,
}

impl Counters {
    pub fn counts(&self, peer: usize) -> Counts {
        let load = |pair: &[AtomicU64; 2]| pair.each_ref().map(|count| count.load(Relaxed));
        let [sent, received] = self.messages.get(peer).map_or([0; 2], load);
        Counts { collectives: self.collectives.load(Relaxed), sent, received }
    }
}

struct Group {
    counters: Arc<Counters>,
    exit_reason: Option<ExitReason>,
    /// The ranks that have sent a query, and so are told when this one leaves.
    subscribers: HashMap<usize, Address>,
    /// The peers' latest, by MPI rank.
    statuses: HashMap<usize, Status>,
}

#[derive(Default)]
struct State {
    groups: HashMap<c_int, Group>,
    left: VecDeque<c_int>,
    last_tag: c_int,
    activity: String,
    sending: Vec<OwnedRequest>,
    receiving: Vec<(Address, OwnedRequest)>,
}

/// Serves all the groups that share a private MPI communicator.
pub(super) struct FailureDetector {
    pub comm: Comm<'static>,
    max_tag: c_int,
    state: Mutex<State>,
}

/// This rank's place in a group. Dropping it leaves the group.
pub(super) struct Membership {
    pub detector: Arc<FailureDetector>,
    /// The first of the tags on which this rank receives.
    pub tag: c_int,
    pub counters: Arc<Counters>,
}

impl Membership {
    pub fn new(detector: &Arc<FailureDetector>, size: usize) -> Result<Self> {
        let mut state = lock(&detector.state);
        if state.last_tag > detector.max_tag - TAGS {
            let most = detector.max_tag / TAGS;
            return Err(Error::backend(format!("this MPI has tags for only {most} communicators")));
        }
        let tag = state.last_tag + 1;
        state.last_tag += TAGS;
        let messages = (0..size).map(|_| Default::default()).collect();
        let counters = Arc::new(Counters { collectives: AtomicU64::new(0), messages });
        let (exit_reason, subscribers, statuses) = Default::default();
        let group = Group { counters: counters.clone(), exit_reason, subscribers, statuses };
        state.groups.insert(tag, group);
        Ok(Self { detector: detector.clone(), tag, counters })
    }

    /// Leaves the group, and tells the subscribers.
    pub fn leave(&self, exit_reason: &ExitReason) {
        let mut state = lock(&self.detector.state);
        let group = state.groups.get_mut(&self.tag).filter(|group| group.exit_reason.is_none());
        let Some(group) = group else { return };
        group.exit_reason = Some(exit_reason.clone());
        for (peer, to) in std::mem::take(&mut group.subscribers) {
            _ = state.send(self.tag, peer, to, None);
        }
        state.left.push_back(self.tag);
        if state.left.len() > REMEMBERED
            && let Some(oldest) = state.left.pop_front()
        {
            state.groups.remove(&oldest);
            (oldest..oldest + TAGS).for_each(|tag| self.detector.comm.discard(Some(tag)));
        }
    }

    pub fn report(&self, activity: &str) {
        activity.clone_into(&mut lock(&self.detector.state).activity);
    }

    /// Asks `peer`, at address `to`, for its status. The one before is forgotten, unless it is final.
    pub fn query(&self, own_rank: usize, peer: usize, to: Address) {
        let mut state = lock(&self.detector.state);
        if let Some(group) = state.groups.get_mut(&self.tag) {
            group.statuses.retain(|&rank, status| rank != to.rank || status.exit_reason.is_some());
        }
        // If MPI has failed, the next poll says so.
        _ = state.send(self.tag, peer, to, Some(own_rank));
    }

    /// The latest from the peer with this MPI rank.
    pub fn status(&self, rank: usize) -> Option<Status> {
        lock(&self.detector.state).groups.get(&self.tag)?.statuses.get(&rank).cloned()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave(&ExitReason::new(ExitReason::DROPPED));
    }
}

impl FailureDetector {
    fn poll(&self) -> Result<()> {
        let mut state = lock(&self.state);
        // A probe looks before it makes progress, so it takes two to find what has just come.
        let probe = || self.comm.probe(STATUS_TAG).transpose();
        while let Some(from) = probe().or_else(probe).transpose()? {
            let mut request = OwnedRequest::new(vec![0; STATUS_BYTES]);
            request.recv(0, from)?;
            state.receiving.push((from, request));
        }
        for (from, mut request) in std::mem::take(&mut state.receiving) {
            if !request.test()? {
                state.receiving.push((from, request));
            } else if let Some(message) = StatusMessage::decode(request.bytes()) {
                state.receive(from, message)?;
            }
        }
        state.sending.retain_mut(|request| matches!(request.test(), Ok(false)));
        Ok(())
    }
}

impl State {
    /// Sends `peer` this rank's status in a group: as a query from rank `querier`, or else as a reply.
    fn send(
        &mut self,
        group: c_int,
        peer: usize,
        to: Address,
        querier: Option<usize>,
    ) -> Result<()> {
        let (counts, exit_reason) = match self.groups.get(&group) {
            Some(group) => (group.counters.counts(peer), group.exit_reason.clone()),
            None => {
                (Counts::default(), Some(ExitReason::new("it dropped this communicator long ago")))
            }
        };
        let status = Status { counts, exit_reason, activity: self.activity.clone() };
        let (is_query, querier) = (querier.is_some(), querier.unwrap_or(peer));
        let message = StatusMessage { is_query, to_tag: to.tag, from_tag: group, querier, status };
        let mut request = OwnedRequest::new(message.encode());
        request.send(0..STATUS_BYTES, Address { tag: STATUS_TAG, ..to })?;
        self.sending.extend((!request.test()?).then_some(request));
        Ok(())
    }

    fn receive(&mut self, from: Address, message: StatusMessage) -> Result<()> {
        let StatusMessage { is_query, to_tag, from_tag, querier, status } = message;
        let from = Address { tag: from_tag, ..from };
        if let Some(group) = self.groups.get_mut(&to_tag) {
            if group.statuses.get(&from.rank).is_none_or(|known| known.exit_reason.is_none()) {
                group.statuses.insert(from.rank, status);
            }
            group.subscribers.extend(is_query.then_some((querier, from)));
        }
        if is_query { self.send(to_tag, querier, from, None) } else { Ok(()) }
    }
}
