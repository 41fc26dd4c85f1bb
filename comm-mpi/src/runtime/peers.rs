//! How to reach each rank of a group that spans machines, and what is known about it.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use comm_core::Error;
use comm_core::backend::{Backend, Monitor};
use comm_core::wait::{ExitReason, MissingRank, sleep_until};
use comm_local::Engine;

use super::detector::{Membership, poll_all};
use super::ffi::{self, Address, BorrowedRequest};
use super::pmi::{consequence, supervisor};
use super::status::Status;
use super::tags::Tag;

/// After a stall this long, a rank queries the peers that it waits for.
const QUERY_AFTER: Duration = Duration::from_millis(50);

/// How long an error waits for replies: a few periods of the peers' monitor threads.
const REPLY_WAIT: Duration = Duration::from_millis(500);

/// The part of a collective that is waiting for a peer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pending {
    Agreement,
    /// The rest of a collective, which every rank has entered.
    Collective,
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

    fn aborted(&self) -> Vec<(usize, ExitReason)> {
        self.membership.first_abort().into_iter().collect()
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

/// The part that does not change, which the group's collectives and its messages each have.
#[derive(Clone)]
pub(super) struct Directory {
    pub rank: usize,
    /// Each rank's MPI rank and first tag.
    pub addresses: Arc<[Address]>,
    /// For each rank on this machine, its rank in their shared memory.
    pub local: Arc<[Option<usize>]>,
    queried: Arc<[AtomicBool]>,
    pub membership: Arc<Membership>,
}

impl Directory {
    /// Where to send to `peer`: messages carry the receiver's tag.
    pub fn to(&self, peer: usize, tag: Tag) -> Address {
        Address { tag: self.addresses[peer].tag + tag as c_int, ..self.addresses[peer] }
    }

    pub fn from(&self, peer: usize, tag: Tag) -> Address {
        Address { tag: self.membership.tags.first + tag as c_int, ..self.addresses[peer] }
    }

    /// The number of collectives completed, doubled, and one more while in one.
    pub fn collectives(&self) -> u64 {
        self.membership.counters.collectives.load(Relaxed)
    }

    /// Queries `peer` once, if a wait has lasted long enough to be worth it.
    pub fn subscribe(&self, peer: usize, stalled: Duration) {
        // The flag guards no data.
        if stalled >= QUERY_AFTER && !self.queried[peer].swap(true, Relaxed) {
            self.membership.query(&[peer]);
        }
    }

    /// Gets back the memory of the `requests` with these peers after `error`, or else ends the job.
    pub fn release<'a>(
        &self,
        requests: impl Iterator<Item = (usize, &'a mut BorrowedRequest)>,
        error: &Error,
    ) {
        let requests = requests.map(|(peer, request)| (self.addresses[peer].rank, request));
        let supervisor = self.membership.detector.supervisor;
        ffi::release(requests, error, |peers| {
            supervisor.is_some_and(|it| it.halt_with(peers, error))
        });
    }

    /// Why nothing more comes from `peer` over MPI, if that has ended in a job with no launcher.
    pub fn cut_off(&self, peer: usize) -> Option<ExitReason> {
        let culprits = supervisor()?.culprits();
        let (first, reason) = culprits.first()?;
        let rank = self.membership.detector.supervisor.map(|_| self.addresses[peer].rank);
        let own = culprits.iter().find(|(culprit, _)| Some(*culprit) == rank);
        Some(own.map_or_else(|| consequence(*first, reason), |(_, reason)| reason.clone()))
    }

    /// The ranks to blame if MPI has ended: the culprits among the peers, or else `awaited`.
    fn blamed_for_halt(&self, awaited: usize) -> Vec<(usize, ExitReason)> {
        let Some(reason) = self.cut_off(awaited) else { return Vec::new() };
        let others = (0..self.addresses.len()).filter(|&peer| peer != self.rank);
        let mut all: Vec<_> = others.filter_map(|it| Some((it, self.cut_off(it)?))).collect();
        let hops = supervisor().and_then(|it| it.culprits().first()).map(|(_, first)| first.hops);
        all.retain(|(_, reason)| Some(reason.hops) == hops);
        if all.is_empty() { vec![(awaited, reason)] } else { all }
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

pub(super) struct Peers {
    pub engine: Option<Engine>,
    pub directory: Directory,
}

impl std::ops::Deref for Peers {
    type Target = Directory;

    fn deref(&self) -> &Directory {
        &self.directory
    }
}

impl Peers {
    /// The first group on an MPI communicator, in which all ranks have the same tags.
    pub fn everyone(membership: Membership, size: usize) -> Self {
        let addresses =
            (0..size).map(|rank| membership.address(rank, membership.tags.first)).collect();
        Self::new(membership, addresses)
    }

    pub fn new(membership: Membership, addresses: Vec<Address>) -> Self {
        let (local, queried) = addresses
            .iter()
            .map(|_| (None, AtomicBool::new(false)))
            .unzip::<_, _, Vec<_>, Vec<_>>();
        let (rank, membership) = (membership.rank, Arc::new(membership));
        let (addresses, local, queried) = (addresses.into(), local.into(), queried.into());
        Self { engine: None, directory: Directory { rank, addresses, local, queried, membership } }
    }

    pub fn monitor(&self) -> Arc<dyn Monitor> {
        let (membership, local) =
            (self.membership.clone(), self.engine.as_ref().map(Engine::monitor));
        Arc::new(GroupMonitor { membership, local, has_finished: AtomicBool::new(false) })
    }

    /// The engine and `peer`'s rank in it, if they share memory.
    pub fn nearby(&mut self, peer: usize) -> Option<(&mut Engine, usize)> {
        self.engine.as_mut().zip(self.directory.local[peer])
    }

    /// Counts entering a collective, or completing it.
    pub fn count_collective(&self) {
        self.membership.counters.collectives.fetch_add(1, Relaxed);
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
        let mut exit_reason = |peer| {
            if let Some((engine, local)) = self.nearby(peer) {
                return engine.exit_reason(local);
            }
            self.subscribe(peer, stalled);
            let is_undone = |theirs: &Status| theirs.counts.collectives <= self.collectives();
            self.membership.status(peer).filter(is_undone)?.exit_reason
        };
        let mut lost: Vec<_> =
            pending.iter().filter_map(|&(peer, _)| Some((peer, exit_reason(peer)?))).collect();
        if let ([(_, Pending::Agreement), ..], Some(first)) = (pending, self.first_lost()) {
            // Peers that have only lost that rank too are not named.
            lost.retain(|(_, exit_reason)| exit_reason.hops == 0);
            lost.push(first);
        }
        let halted = pending.first().map_or_else(Vec::new, |&(peer, _)| self.blamed_for_halt(peer));
        let is_nearer = |(_, new): &(_, ExitReason)| lost.iter().all(|(_, it)| new.hops < it.hops);
        if halted.first().is_some_and(is_nearer) { halted } else { lost }
    }
}
