//! The traits through which the core and the shared-memory engine ask about a group's members, and
//! report this rank's state to those members.

use std::sync::Arc;
use std::time::Duration;

use comm_core::backend::{Monitor, Presence};
use comm_core::wait::{ExitReason, MissingRank, Pace};
use comm_local::Outer;

use super::directory::Directory;
use super::membership::{Membership, WATCH_AFTER};
use crate::protocol::{GroupView, Loss};

/// Reports this rank's activity and failure to the group: over the network, and through `local` to
/// the members on this machine.
pub struct GroupMonitor {
    pub membership: Arc<Membership>,
    pub local: Option<Arc<dyn Monitor>>,
    /// For each rank of `local`, its rank in the group.
    pub nearby_members: Vec<usize>,
}

impl Monitor for GroupMonitor {
    fn report(&self, activity: Option<&str>) {
        // An empty text says that no call has stalled.
        let text = activity.unwrap_or_default();
        // `with` fails only in a forked child or a re-entrant call, and neither answers queries.
        _ = self.membership.hub.with(|router| text.clone_into(&mut router.activity));
        if let Some(local) = &self.local {
            local.report(activity);
        }
    }

    /// Returns a killed member that the network knows of, or else one that shared memory shows.
    fn killed(&self) -> Option<usize> {
        // `with` fails only in a forked child or a re-entrant call. The network is skipped then.
        let killed = self.membership.with(|view| view.killed()).unwrap_or_default();
        if let Some((rank, _)) = killed.first() {
            return Some(*rank);
        }
        let local_rank = self.local.as_ref()?.killed()?;
        Some(self.nearby_members[local_rank])
    }

    /// Returns the members that have aborted work on their GPUs. The caller decides from this list
    /// whether a result is valid, so the network is polled first for the latest news.
    fn aborted(&self) -> Vec<Loss> {
        self.membership.hub.poll();
        let mut aborted = self.membership.with(|view| view.aborted()).unwrap_or_default();
        if let Some(local) = &self.local {
            for (local_rank, reason) in local.aborted() {
                aborted.push((self.nearby_members[local_rank], reason));
            }
        }
        aborted
    }

    /// Publishes `facts`, which are numbers that every member is to learn. They go over the network
    /// even to the members on this machine, because a single route keeps them in order.
    fn share(&self, facts: &[u64]) {
        _ = self.membership.with(|view| view.share(facts));
    }

    fn facts(&self) -> Vec<u64> {
        self.membership.with(|view| view.facts()).unwrap_or_default()
    }

    /// Returns true if `peer` is known to have dropped the group or left the world.
    fn has_let_go(&self, peer: usize) -> bool {
        let watch_and_ask = |view: &mut GroupView<'_>| {
            // A peer that drops the group tells only the ranks that have asked to be told.
            view.watch(peer);
            view.has_dropped_group(peer)
        };
        // `with` fails only in a forked child or a re-entrant call. The peer may still hold the
        // group then, so answer false.
        self.membership.with(watch_and_ask).unwrap_or(false)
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
    /// Returns why `peer` has left, or `None` if it has not. Shared memory answers for a peer on
    /// this machine, and `ask_network` answers for any other peer. If `peer` left because members
    /// were killed, the reason names those members as the culprits.
    fn why_gone(
        &self,
        peer: usize,
        ask_network: impl FnOnce(&mut GroupView<'_>) -> Option<ExitReason>,
    ) -> Option<ExitReason> {
        let mut nearby_reason = None;
        if let Some(local) = &self.local
            && let Some(local_rank) = self.directory.nearby[peer]
        {
            let reason = local.departure(local_rank)?;
            nearby_reason = Some(reason);
        }
        let ask = |view: &mut GroupView<'_>| {
            let reason = match nearby_reason {
                Some(reason) => view.nearby_exit_to_report(peer, reason)?,
                None => ask_network(view)?,
            };
            Some(view.with_culprits(peer, reason))
        };
        // `with` fails only in a forked child or a re-entrant call. No exit is reported then.
        self.directory.membership.with(ask).unwrap_or(None)
    }
}

impl Presence for GroupPresence {
    /// Returns why `peer` has left, even if its last messages may still arrive. A peer on another
    /// machine is also asked to tell this rank when it leaves.
    fn departure(&self, peer: usize) -> Option<ExitReason> {
        self.why_gone(peer, |view| {
            view.watch(peer);
            view.departure(peer)
        })
    }

    /// Returns why `peer` has left, but only once no more messages can come from it. After a stall
    /// of `WATCH_AFTER`, a peer on another machine is asked to tell this rank when it leaves.
    fn lost(&self, peer: usize, stalled: Duration) -> Option<ExitReason> {
        self.why_gone(peer, |view| {
            if stalled >= WATCH_AFTER {
                view.watch(peer);
            }
            view.departure_once_drained(peer)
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

    fn sleep_unless(&self, limit: Duration, is_ready: &mut dyn FnMut() -> bool) {
        self.directory.membership.hub.sleep_unless(limit, is_ready);
    }

    fn ring(&self) {
        self.directory.membership.hub.bell().ring();
    }
}

/// Lets this machine's shared-memory engine ask about the whole group, so that its errors can blame
/// ranks on other machines.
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
