//! How to reach each rank of a group that spans machines, and what is known about it.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use comm_core::backend::{Backend, Monitor};
use comm_core::wait::{ExitReason, MissingRank, sleep_until};
use comm_local::Engine;

use super::detector::{Membership, poll_all};
use super::ffi::Address;
use super::status::{Counts, Status};
use super::tags::Tag;

/// After a stall this long, a rank queries the peers that it waits for.
const QUERY_AFTER: Duration = Duration::from_millis(50);

/// How long an error waits for replies: a few periods of the peers' monitor threads.
const REPLY_WAIT: Duration = Duration::from_millis(500);

/// The operation of this rank's that is waiting for a peer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pending {
    Agreement,
    /// The rest of a collective, which every rank has entered.
    Collective,
    Send,
    Receive,
}

/// Tells the peers on other machines and, through `local`, those on this one.
struct GroupMonitor {
    membership: Arc<Membership>,
    local: Option<Arc<dyn Monitor>>,
    /// Whether this rank is leaving with success. One thread sets it and then calls `fail`.
    has_finished: AtomicBool,
}

impl Monitor for GroupMonitor {
    fn report(&self, activity: Option<&str>) {
        self.membership.report(activity.unwrap_or_default());
        self.local.iter().for_each(|local| local.report(activity));
    }

    fn finish(&self) {
        self.has_finished.store(true, Relaxed);
    }

    fn fail(&self, exit_reason: &ExitReason) {
        // Every rank may exit, time out or lose a peer at once, so those causes use the tree: if each
        // told all the others, that would be n² messages.
        let is_culprit =
            !self.has_finished.load(Relaxed) && !exit_reason.timed_out && exit_reason.hops == 0;
        self.membership.leave(exit_reason, is_culprit);
        self.local.iter().for_each(|local| local.fail(exit_reason));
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
    pub fn everyone(membership: Membership, size: usize) -> Self {
        let addresses =
            (0..size).map(|rank| membership.address(rank, membership.tags.first)).collect();
        Self::new(membership, addresses)
    }

    pub fn new(membership: Membership, addresses: Vec<Address>) -> Self {
        let (local, queried) = (vec![None; addresses.len()], vec![false; addresses.len()]);
        let (rank, membership) = (membership.rank, Arc::new(membership));
        Self { rank, addresses, local, engine: None, membership, queried }
    }

    pub fn monitor(&self) -> Arc<dyn Monitor> {
        let (membership, local) =
            (self.membership.clone(), self.engine.as_ref().map(Engine::monitor));
        Arc::new(GroupMonitor { membership, local, has_finished: AtomicBool::new(false) })
    }

    /// Where to send to `peer`: messages carry the receiver's tag.
    pub fn to(&self, peer: usize, tag: Tag) -> Address {
        Address { tag: self.addresses[peer].tag + tag as c_int, ..self.addresses[peer] }
    }

    pub fn from(&self, peer: usize, tag: Tag) -> Address {
        Address { tag: self.membership.tags.first + tag as c_int, ..self.addresses[peer] }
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

    /// The number of collectives completed, doubled, and one more while in one.
    pub fn collectives(&self) -> u64 {
        self.membership.counters.collectives.load(Relaxed)
    }

    /// The first rank to have left, if the current collective cannot do without it.
    fn first_lost(&self) -> Option<(usize, ExitReason)> {
        let (rank, Status { counts, exit_reason, .. }) = self.membership.first_exit()?;
        // One that has timed out in this collective was waiting for a rank that is more to blame.
        let exit_reason = exit_reason?;
        (counts.collectives.saturating_add(exit_reason.timed_out.into()) <= self.collectives())
            .then_some((rank, exit_reason))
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
                self.queried[peer] = true;
                self.membership.query(&[peer]);
            }
            let ours = self.membership.counters.counts(peer);
            let is_undone = |theirs: Counts| match operation {
                Pending::Agreement | Pending::Collective => theirs.collectives <= ours.collectives,
                Pending::Send => theirs.received <= ours.sent,
                Pending::Receive => theirs.sent <= ours.received,
            };
            self.membership.status(peer).filter(|status| is_undone(status.counts))?.exit_reason
        };
        let mut lost: Vec<_> =
            pending.iter().filter_map(|&(peer, op)| Some((peer, exit_reason(peer, op)?))).collect();
        if let ([(_, Pending::Agreement), ..], Some(first)) = (pending, self.first_lost()) {
            // Peers that have only lost that rank too are not named.
            lost.retain(|(_, exit_reason)| exit_reason.hops == 0);
            lost.push(first);
        }
        lost
    }

    /// Says what the `awaited` ranks are doing. With `everyone`, it prefers ranks that have not entered
    /// this collective, since the awaited ones may only be waiting for those.
    pub fn missing(&self, awaited: Vec<usize>, everyone: bool) -> Vec<MissingRank> {
        let others = (0..self.addresses.len()).filter(|&peer| peer != self.rank);
        let mut ranks = if everyone { others.collect() } else { awaited.clone() };
        self.membership.query(&ranks);
        let have_replied = || ranks.iter().all(|&peer| self.membership.status(peer).is_some());
        sleep_until(Some(REPLY_WAIT), || !poll_all() || have_replied());
        let entered = self.collectives();
        ranks.retain(|&peer| {
            self.membership.status(peer).is_none_or(|s| s.counts.collectives < entered)
        });
        let describe = |rank| match self.membership.status(rank) {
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
