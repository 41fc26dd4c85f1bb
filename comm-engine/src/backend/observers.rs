//! What the core and the shared-memory engine may ask about a group's members, and tell them.

use std::sync::Arc;
use std::time::Duration;

use comm_core::backend::{Monitor, Presence};
use comm_core::wait::{ExitReason, MissingRank, Pace};
use comm_local::Outer;

use super::directory::Directory;
use super::membership::{Membership, WATCH_AFTER};
use crate::protocol::{GroupView, Loss};

/// Tells the members on other machines and, through `local`, those on this one.
pub struct GroupMonitor {
    pub membership: Arc<Membership>,
    pub local: Option<Arc<dyn Monitor>>,
    /// For each rank of `local`, its rank in the group.
    pub nearby_members: Vec<usize>,
}

impl Monitor for GroupMonitor {
    fn report(&self, activity: Option<&str>) {
        let text = activity.unwrap_or_default();
        _ = self.membership.hub.with(|router| text.clone_into(&mut router.activity));
        if let Some(local) = &self.local {
            local.report(activity);
        }
    }

    fn killed(&self) -> Option<usize> {
        let killed = self.membership.with(|view| view.killed()).unwrap_or_default();
        let nearby = || Some(self.nearby_members[self.local.as_ref()?.killed()?]);
        killed.first().map(|(rank, _)| *rank).or_else(nearby)
    }

    /// The answer decides whether a result is valid, so news that has already come must count.
    fn aborted(&self) -> Vec<Loss> {
        self.membership.hub.poll();
        let mut aborted = self.membership.with(|view| view.aborted()).unwrap_or_default();
        for (rank, reason) in self.local.iter().flat_map(|local| local.aborted()) {
            aborted.push((self.nearby_members[rank], reason));
        }
        aborted
    }

    /// Facts take the network even to the members on this machine, so that they have one order.
    fn share(&self, facts: &[u64]) {
        _ = self.membership.with(|view| view.share(facts));
    }

    fn facts(&self) -> Vec<u64> {
        self.membership.with(|view| view.facts()).unwrap_or_default()
    }

    fn has_let_go(&self, peer: usize) -> bool {
        self.membership.with(|view| view.has_let_go(peer)).unwrap_or(false)
    }

    fn fail(&self, reason: &ExitReason) {
        self.membership.leave(reason);
        if let Some(local) = &self.local {
            local.fail(reason);
        }
    }
}

/// Says what has become of the peers that a message waits for.
pub struct GroupPresence {
    pub directory: Directory,
    pub local: Option<Arc<dyn Presence>>,
}

impl GroupPresence {
    /// Why `peer` has left: by shared memory if it is nearby, and otherwise by `ask_network`.
    fn why_gone(
        &self,
        peer: usize,
        ask_network: impl FnOnce(&mut GroupView<'_>) -> Option<ExitReason>,
    ) -> Option<ExitReason> {
        let membership = &self.directory.membership;
        let nearby = match self.local.as_ref().zip(self.directory.nearby[peer]) {
            Some((local, local_rank)) => Some(local.departure(local_rank)?),
            None => None,
        };
        let ask = |view: &mut GroupView<'_>| {
            let reason = match nearby {
                Some(reason) => view.weigh_nearby(peer, reason),
                None => ask_network(view),
            };
            Some(view.with_culprits(peer, reason?))
        };
        membership.with(ask).ok()?
    }
}

impl Presence for GroupPresence {
    fn departure(&self, peer: usize) -> Option<ExitReason> {
        self.why_gone(peer, |view| {
            view.watch(peer);
            view.departure(peer)
        })
    }

    fn lost(&self, peer: usize, stalled: Duration) -> Option<ExitReason> {
        self.why_gone(peer, |view| {
            if stalled >= WATCH_AFTER {
                view.watch(peer);
            }
            view.drained(peer)
        })
    }

    fn missing(&self, peers: &[usize]) -> Vec<MissingRank> {
        self.directory.membership.missing(peers)
    }

    fn pace(&self) -> Pace {
        self.directory.waiting.pace
    }

    fn wakes(&self) -> bool {
        self.directory.waiting.is_woken
    }

    fn sleep_unless(&self, limit: Duration, look: &mut dyn FnMut() -> bool) {
        self.directory.membership.hub.sleep_unless(limit, look);
    }

    fn ring(&self) {
        self.directory.membership.hub.bell().ring();
    }
}

/// The group, as the shared-memory engine of its members on this machine sees it.
pub struct WholeGroup {
    pub directory: Directory,
    /// For each rank of that engine, its rank in the group.
    pub nearby_members: Vec<usize>,
}

impl Outer for WholeGroup {
    fn rank(&self, rank: usize) -> usize {
        self.nearby_members[rank]
    }

    fn pace(&self) -> Pace {
        self.directory.waiting.pace
    }

    fn lost(&self, nearby: Vec<Loss>, stalled: Duration) -> Vec<Loss> {
        self.directory.membership.lost_to_collective(&[], nearby, stalled)
    }

    fn missing(&self, awaited: &[usize]) -> Vec<MissingRank> {
        self.directory.membership.missing_from_collective(awaited)
    }
}
