//! What has become of the peers that a message waits for, in a group that spans machines.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use comm_core::backend::Presence;
use comm_core::wait::{ExitReason, MissingRank, Pace};
use comm_local::MessageBell;

use super::peers::Directory;
use super::progress::PACE;
use super::status::Status;

/// For a rank that shares no memory. Only its own threads ring it.
static BELL: MessageBell<'static> = MessageBell { armed: &ARMED, rung: &RUNG };
static ARMED: AtomicU32 = AtomicU32::new(0);
static RUNG: AtomicU32 = AtomicU32::new(0);

pub(super) struct MpiPresence {
    pub directory: Directory,
    pub local: Option<Arc<dyn Presence>>,
}

impl MpiPresence {
    fn nearby(&self, peer: usize) -> Option<(&Arc<dyn Presence>, usize)> {
        self.local.as_ref().zip(self.directory.local[peer])
    }

    /// The latest from `peer`, which once queried says when it leaves.
    fn status(&self, peer: usize, stalled: Duration) -> Option<Status> {
        self.directory.subscribe(peer, stalled);
        self.directory.membership.status(peer)
    }
}

impl Presence for MpiPresence {
    fn departure(&self, peer: usize) -> Option<ExitReason> {
        if let Some((local, peer)) = self.nearby(peer) {
            return local.departure(peer);
        }
        let first = || {
            self.directory.membership.first_exit().filter(|(rank, _)| *rank == peer)?.1.exit_reason
        };
        let own = self.status(peer, Duration::MAX).and_then(|status| status.exit_reason);
        own.or_else(first).or_else(|| self.directory.cut_off(peer))
    }

    fn lost(&self, peer: usize, stalled: Duration) -> Option<ExitReason> {
        if let Some((local, peer)) = self.nearby(peer) {
            return local.departure(peer);
        }
        let drained = |Status { counts: theirs, exit_reason, .. }| {
            let ours = self.directory.membership.counters.counts(peer);
            exit_reason.filter(|_| theirs.sent <= ours.received && theirs.received <= ours.sent)
        };
        self.status(peer, stalled).and_then(drained).or_else(|| self.directory.cut_off(peer))
    }

    fn missing(&self, peers: &[usize]) -> Vec<MissingRank> {
        self.directory.missing(peers.to_vec(), false)
    }

    fn pace(&self) -> Pace {
        PACE
    }

    fn wakes(&self) -> bool {
        false
    }

    fn sleep_unless(&self, limit: Duration, look: &mut dyn FnMut() -> bool) {
        super::detector::poll_all();
        match &self.local {
            Some(local) => local.sleep_unless(limit, look),
            None => BELL.sleep_unless(limit, look),
        }
    }

    fn ring(&self) {
        self.local.as_ref().map_or_else(|| BELL.ring(), |local| local.ring());
    }
}
