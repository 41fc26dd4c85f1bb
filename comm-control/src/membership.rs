//! A rank's handle on one group, and what it can say of the other members.

use std::sync::Arc;
use std::time::Duration;

use comm_core::backend::{Monitor, Presence};
use comm_core::wait::{ExitReason, MissingRank, Pace, sleep_until};
use comm_core::{Error, Result};

use super::group::{Exit, Group};
use super::hub::Hub;
use super::mesh::Mesh;
use super::router::Router;

/// After a stall this long, a rank connects to the peers that it waits for, to hear if they leave.
const WATCH_AFTER: Duration = Duration::from_millis(50);

/// How long an error waits for the answers to its queries.
const REPLY_WAIT: Duration = Duration::from_millis(500);

/// A killed rank may have done its part of a collective first. The others' parts are then on their way,
/// and they get this long to arrive.
const KILLED_GRACE: Duration = Duration::from_millis(600);

/// Dropping it forgets the group. Ranks count within the group.
pub struct Membership {
    pub hub: Arc<Hub>,
    id: u64,
    pub rank: usize,
    pub size: usize,
}

impl Membership {
    /// That of the group which the hub starts in.
    pub fn world(hub: Arc<Hub>, rank: usize, size: usize) -> Arc<Self> {
        Arc::new(Self { hub, id: super::WORLD, rank, size })
    }

    /// `members` has each one's rank in the job.
    pub fn enter(hub: Arc<Hub>, id: u64, rank: usize, members: Vec<usize>) -> Result<Arc<Self>> {
        let (size, mut router) = (members.len(), hub.router());
        if router.groups.contains_key(&id) {
            return Err(Error::backend("two groups have the same id"));
        }
        router.groups.insert(id, Group::new(id, rank, members));
        drop(router);
        Ok(Arc::new(Self { hub, id, rank, size }))
    }

    /// Runs `change` under the hub's lock. It fails only in a forked child, where that may be held for ever.
    pub fn with<T>(&self, change: impl FnOnce(&mut Group, &mut Mesh) -> T) -> Result<T> {
        self.hub.owner.check()?;
        let Router { groups, mesh, .. } = &mut *self.hub.router();
        let group = groups.get_mut(&self.id).ok_or_else(|| Error::backend("the group is gone"))?;
        Ok(change(group, mesh))
    }

    /// As [`with`](Self::with), for a question that a forked child answers with nothing.
    fn read<T: Default>(&self, question: impl FnOnce(&Group, &Router) -> T) -> T {
        let router = self.hub.owner.is_current().then(|| self.hub.router());
        let answer =
            router.and_then(|router| Some(question(router.groups.get(&self.id)?, &router)));
        answer.unwrap_or_default()
    }

    /// The ranks nearest to the first fault, if the current collective cannot end. It waits for `awaited`.
    pub fn lost_to_collective(
        &self,
        awaited: &[usize],
        stalled: Duration,
    ) -> Vec<(usize, ExitReason)> {
        _ = self.with(|group, mesh| awaited.iter().for_each(|&peer| group.watch(mesh, peer)));
        let mut lost = self.read(|group, router| {
            let drained = |&peer: &usize| Some((peer, drained(group, router, peer)?));
            let mut lost: Vec<_> = awaited.iter().filter_map(drained).collect();
            let is_undone = |(rank, exit): &(&usize, &Exit)| {
                **rank != self.rank && exit.blamed_from() <= group.status.collectives
            };
            let undone = group.exits.iter().filter(is_undone);
            lost.extend(undone.map(|(&rank, exit)| (rank, exit.reason.clone())));
            if !lost.is_empty() || stalled >= KILLED_GRACE {
                lost.extend(killed(group, router));
            }
            lost
        });
        let hops = lost.iter().map(|(_, reason)| reason.hops).min();
        lost.retain(|(_, reason)| Some(reason.hops) == hops);
        lost
    }

    /// The ranks that have not entered the current collective, or else `awaited`. In a large group it
    /// finds only those that the awaited ranks are waiting for, directly or not.
    pub fn missing_from_collective(&self, awaited: &[usize]) -> Vec<MissingRank> {
        let is_small = self.size <= self.read(|_, router| router.mesh.tuning.small_group);
        let mut asked = vec![self.rank];
        let mut next = if is_small { (0..self.size).collect() } else { awaited.to_vec() };
        loop {
            next.retain(|peer| !asked.contains(peer));
            if next.is_empty() {
                return self.describe(awaited);
            }
            self.query(&next);
            asked.extend(&next);
            let late: Vec<usize> = self.read(|group, _| {
                let is_late = |peer: &usize| {
                    let left = group.exits.get(peer).map(|exit| exit.collectives);
                    let count = left.or(group.status_of(*peer).map(|status| status.collectives));
                    count.is_none_or(|count| count < group.status.collectives)
                };
                next.iter().copied().filter(is_late).collect()
            });
            if !late.is_empty() {
                return self.describe(&late);
            }
            next = self.read(|group, _| {
                next.iter().filter_map(|&peer| Some(group.status_of(peer)?.awaited)).collect()
            });
        }
    }

    /// Asks `peers` for their status, and waits briefly for the answers.
    fn query(&self, peers: &[usize]) {
        let others = || peers.iter().copied().filter(|&peer| peer != self.rank);
        _ = self.with(|group, mesh| others().for_each(|peer| group.query(mesh, peer)));
        sleep_until(Some(REPLY_WAIT), || {
            !self.read(|group, router| {
                others().any(|peer| {
                    group.status_of(peer).is_none() && departure(group, router, peer).is_none()
                })
            })
        });
    }

    fn describe(&self, peers: &[usize]) -> Vec<MissingRank> {
        self.read(|group, router| {
            let describe = |&rank: &usize| {
                let status =
                    if rank == self.rank { Some(&group.status) } else { group.status_of(rank) };
                let doing = match (departure(group, router, rank), status) {
                    (Some(ExitReason { reason, .. }), _) => format!("gone: {reason}"),
                    (None, Some(status)) => return MissingRank::stalled_in(rank, &status.activity),
                    (None, None) => router.mesh.not_answering(group.members[rank]),
                };
                MissingRank { rank, doing: Some(doing) }
            };
            peers.iter().map(describe).collect()
        })
    }
}

/// Why `peer` has left the group, or else why it has ended.
fn departure<'a>(group: &'a Group, router: &'a Router, peer: usize) -> Option<&'a ExitReason> {
    group.exits.get(&peer).map(|exit| &exit.reason).or_else(|| router.ending(group.members[peer]))
}

/// As [`departure`], once all of `peer`'s frames have arrived.
fn drained(group: &Group, router: &Router, peer: usize) -> Option<ExitReason> {
    let is_direct = group.exits.get(&peer).is_some_and(|exit| exit.is_direct);
    let member = group.members[peer];
    let has_closed = router.ending(member).is_some() && !router.mesh.hears(member);
    departure(group, router, peer).filter(|_| is_direct || has_closed).cloned()
}

/// The members that have ended with no reason of their own.
fn killed(group: &Group, router: &Router) -> Vec<(usize, ExitReason)> {
    let member = |&killed: &usize| {
        let rank = group.members.iter().position(|&member| member == killed)?;
        Some((rank, router.ending(killed).filter(|_| !group.exits.contains_key(&rank))?.clone()))
    };
    router.killed.iter().filter_map(member).collect()
}

impl Monitor for Membership {
    fn report(&self, activity: Option<&str>) {
        _ = self
            .with(|group, _| activity.unwrap_or_default().clone_into(&mut group.status.activity));
    }

    fn killed(&self) -> Option<usize> {
        self.read(|group, router| killed(group, router).first().map(|(rank, _)| *rank))
    }

    fn aborted(&self) -> Vec<(usize, ExitReason)> {
        // The answer decides whether a result is valid, so news that is already here must count.
        if self.hub.owner.is_current() {
            self.hub.catch_up();
        }
        self.read(|group, _| {
            let aborted = group.exits.iter().filter(|(_, exit)| exit.reason.aborts_work);
            aborted.map(|(&rank, exit)| (rank, exit.reason.clone())).collect()
        })
    }

    fn fail(&self, exit_reason: &ExitReason) {
        _ = self.with(|group, mesh| group.leave(mesh, exit_reason));
    }
}

impl Presence for Membership {
    fn departure(&self, peer: usize) -> Option<ExitReason> {
        self.read(|group, router| departure(group, router, peer).cloned())
    }

    fn lost(&self, peer: usize, stalled: Duration) -> Option<ExitReason> {
        if stalled >= WATCH_AFTER {
            _ = self.with(|group, mesh| group.watch(mesh, peer));
        }
        self.read(|group, router| drained(group, router, peer))
    }

    fn missing(&self, peers: &[usize]) -> Vec<MissingRank> {
        self.query(peers);
        self.describe(peers)
    }

    /// Another thread has to read the socket, so polling would only take its core.
    fn pace(&self) -> Pace {
        Pace::default()
    }

    fn wakes(&self) -> bool {
        true
    }

    fn sleep_unless(&self, limit: Duration, look: &mut dyn FnMut() -> bool) {
        self.hub.sleep_unless(limit, look);
    }

    fn ring(&self) {
        self.hub.ring();
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.hub.owner.is_current() {
            self.hub.router().drop_group(self.id);
        }
    }
}
