//! Drives a step of a collective to their end, under the call's deadline and the failure detector.

use std::time::Duration;

use comm_core::wait::{Awaited, ExitReason, MissingRank, Pace, Progress, Wait};
use comm_core::{Error, Result};
use comm_local::Outer;

use super::detector::poll_all;
use super::peers::{Directory, Peers, Pending};

/// In a group up to this size, a stall warning queries every rank. In a larger one that would open a
/// connection between all pairs, so only a timeout does.
const SMALL_GROUP: usize = 64;

/// MPI makes progress only while it is polled, and nothing wakes a sleeper. Over TCP a poll is a system call,
/// so a few take as long as a message does.
pub(super) const PACE: Pace = Pace { spins: 8, patience: Duration::from_millis(10) };

/// Sends and receives that are in flight together.
pub(super) trait Transfers {
    fn poll(&mut self, peers: &mut Peers) -> Result<Progress>;

    /// The unfinished ones, each with its peer.
    fn pending(&self) -> Vec<(usize, Pending)>;

    /// Has MPI let go of all borrowed memory after `error`.
    fn release(&mut self, _peers: &Peers, _error: &Error) {}
}

/// Returns only once MPI has let go of all borrowed memory. If it will not, the job is aborted.
pub(super) fn complete(peers: &mut Peers, mut all: impl Transfers, wait: &Wait) -> Result<()> {
    let (timeout, stalled) = (wait.timeout(), Duration::ZERO);
    let outcome = wait.until(&mut Waiting { peers, transfers: &mut all, timeout, stalled });
    outcome.inspect_err(|error| all.release(peers, &wait.explain(error.clone())))
}

struct Waiting<'a, T> {
    peers: &'a mut Peers,
    transfers: &'a mut T,
    timeout: Option<Duration>,
    stalled: Duration,
}

impl<T: Transfers> Awaited for Waiting<'_, T> {
    fn poll(&mut self) -> Result<Progress> {
        self.transfers.poll(self.peers)
    }

    fn pace(&self) -> Pace {
        PACE
    }

    fn lost(&mut self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        self.stalled = stalled;
        self.peers.lost(&self.transfers.pending(), stalled)
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        let ranks = self.transfers.pending().into_iter().map(|(rank, _)| rank).collect();
        let overdue = self.timeout.is_some_and(|timeout| self.stalled >= timeout);
        missing(self.peers, ranks, overdue)
    }
}

fn missing(directory: &Directory, awaited: Vec<usize>, is_overdue: bool) -> Vec<MissingRank> {
    directory.missing(awaited, is_overdue || directory.addresses.len() <= SMALL_GROUP)
}

/// The group, as the engine of its `ranks` on this machine sees it.
pub(super) struct Machine {
    pub ranks: Vec<usize>,
    pub directory: Directory,
}

impl Outer for Machine {
    fn rank(&self, rank: usize) -> usize {
        self.ranks[rank]
    }

    fn pace(&self) -> Pace {
        PACE
    }

    fn make_progress(&self) {
        poll_all();
    }

    fn missing(&self, awaited: Vec<usize>, is_overdue: bool) -> Vec<MissingRank> {
        missing(&self.directory, awaited, is_overdue)
    }
}
