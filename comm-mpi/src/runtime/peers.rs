//! How to reach each rank of a group that spans machines, and what is known about it.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use comm_core::backend::{Backend, Monitor};
use comm_core::wait::{ExitReason, MissingRank, sleep_until};
use comm_local::Engine;

use super::detector::{Membership, poll_all};
use super::ffi::Address;
use super::status::{Counts, Status};

/// After a stall this long, a rank queries the peers that it waits for.
const QUERY_AFTER: Duration = Duration::from_millis(50);

/// How long an error waits for replies: a few periods of the peers' monitor threads.
const REPLY_WAIT: Duration = Duration::from_millis(500);

/// A group's tags, as offsets from its first.
#[derive(Clone, Copy)]
pub(super) enum Tag {
    Collective,
    Message,
    ClearToSend,
}

/// The operation of this rank's that is waiting for a peer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pending {
    Collective,
    Send,
    Receive,
}

/// Tells the peers on other machines and, through the second field, those on this one.
struct GroupMonitor(Arc<Membership>, Option<Arc<dyn Monitor>>);

impl Monitor for GroupMonitor {
    fn report(&self, activity: Option<&str>) {
        self.0.report(activity.unwrap_or_default());
        self.1.iter().for_each(|local| local.report(activity));
    }

    fn fail(&self, exit_reason: &ExitReason) {
        self.0.leave(exit_reason);
        self.1.iter().for_each(|local| local.fail(exit_reason));
    }
}

pub(super) struct Peers {
    pub rank: usize,
    /// Each rank's MPI rank and first tag.
    pub addresses: Vec<Address>,
    /// For each rank on this machine, its rank in `engine`.
    pub local: Vec<Option<usize>>,
    pub engine: Option<Engine>,
    pub membership: Arc<Membership>,
    queried: Vec<bool>,
}

impl Peers {
    /// The first group on an MPI communicator, in which all ranks have the same tags.
    pub fn everyone(membership: Membership, rank: usize, size: usize) -> Self {
        let (comm, tag) = (membership.detector.comm, membership.tag);
        Self::new(membership, rank, (0..size).map(|rank| Address { comm, rank, tag }).collect())
    }

    pub fn new(membership: Membership, rank: usize, addresses: Vec<Address>) -> Self {
        let (local, queried) = (vec![None; addresses.len()], vec![false; addresses.len()]);
        Self { rank, addresses, local, engine: None, membership: Arc::new(membership), queried }
    }

    pub fn monitor(&self) -> Arc<dyn Monitor> {
        Arc::new(GroupMonitor(self.membership.clone(), self.engine.as_ref().map(Engine::monitor)))
    }

    /// Where to send to `peer`: messages carry the receiver's tag.
    pub fn to(&self, peer: usize, tag: Tag) -> Address {
        Address { tag: self.addresses[peer].tag + tag as c_int, ..self.addresses[peer] }
    }

    pub fn from(&self, peer: usize, tag: Tag) -> Address {
        Address { tag: self.membership.tag + tag as c_int, ..self.addresses[peer] }
    }

    /// The engine and `peer`'s rank in it, if they share memory.
    pub fn nearby(&mut self, peer: usize) -> Option<(&mut Engine, usize)> {
        self.engine.as_mut().zip(self.local[peer])
    }

    /// Counts entering a collective, or completing it.
    pub fn count_collective(&self) {
        self.membership.counters.collectives.fetch_add(1, Relaxed);
    }

    /// Counts a message that has been completed to or from `peer`.
    pub fn count_message(&self, peer: usize, sent: bool) {
        self.membership.counters.messages[peer][usize::from(!sent)].fetch_add(1, Relaxed);
    }

    fn query(&mut self, peer: usize) {
        self.queried[peer] = true;
        self.membership.query(self.rank, peer, self.addresses[peer]);
    }

    fn status(&self, peer: usize) -> Option<Status> {
        self.membership.status(self.addresses[peer].rank)
    }

    /// The peers that have left without doing their part of a `pending` operation.
    pub fn lost(
        &mut self,
        pending: &[(usize, Pending)],
        stalled: Duration,
    ) -> Vec<(usize, ExitReason)> {
        poll_all();
        let mut exit_reason = |peer, operation| {
            if let Some((engine, local)) = self.nearby(peer) {
                return engine.exit_reason(local);
            } else if !self.queried[peer] && stalled >= QUERY_AFTER {
                self.query(peer);
            }
            let ours = self.membership.counters.counts(peer);
            let is_undone = |theirs: Counts| match operation {
                Pending::Collective => theirs.collectives <= ours.collectives,
                Pending::Send => theirs.received <= ours.sent,
                Pending::Receive => theirs.sent <= ours.received,
            };
            self.status(peer).filter(|status| is_undone(status.counts))?.exit_reason
        };
        pending.iter().filter_map(|&(peer, op)| Some((peer, exit_reason(peer, op)?))).collect()
    }

    /// Says what the `awaited` ranks are doing. With `everyone`, it prefers ranks that have not entered
    /// this collective, since the awaited ones may only be waiting for those.
    pub fn missing(&mut self, awaited: Vec<usize>, everyone: bool) -> Vec<MissingRank> {
        let others = (0..self.addresses.len()).filter(|&peer| peer != self.rank);
        let mut ranks = if everyone { others.collect() } else { awaited.clone() };
        ranks.iter().for_each(|&peer| self.query(peer));
        let have_replied = || ranks.iter().all(|&peer| self.status(peer).is_some());
        sleep_until(Some(REPLY_WAIT), || !poll_all() || have_replied());
        let entered = self.membership.counters.collectives.load(Relaxed);
        ranks.retain(|&peer| self.status(peer).is_none_or(|s| s.counts.collectives < entered));
        let describe = |rank| match self.status(rank) {
            None => MissingRank { rank, doing: Some("not answering".to_owned()) },
            Some(Status { exit_reason: Some(ExitReason { reason, .. }), .. }) => {
                MissingRank { rank, doing: Some(format!("gone: {reason}")) }
            }
            Some(Status { activity, .. }) => MissingRank::stalled_in(rank, &activity),
        };
        let blamed = if everyone && !ranks.is_empty() { ranks } else { awaited };
        blamed.into_iter().map(describe).collect()
    }
}
