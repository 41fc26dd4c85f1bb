//! The engine's worlds on MPI. Each world runs until MPI is finalized, even after its communicators
//! have been dropped. MPI never reports that a rank has gone, so a rank that has left its groups
//! must keep answering its peers' queries to tell them so.

use std::sync::Mutex;

use comm_core::base::lock;
use comm_core::wait::sleep_until;
use comm_engine::World;

use crate::ffi::{self, Private, Sum};

/// At exit, the most times that the ranks look for messages that are still on their way.
const DRAIN_ROUNDS: usize = 32;

/// A world, and the private communicator that it runs on.
struct Running {
    world: World,
    comm: Private,
}

static RUNNING: Mutex<Vec<Running>> = Mutex::new(Vec::new());

/// Keeps `world` running on `comm` until [`stop_all`].
pub fn keep(world: World, comm: Private) {
    lock(&RUNNING).push(Running { world, comm });
}

/// Keeps polling the worlds until every rank has called this function, and then closes them.
/// Finally it discards the messages that were never received, since `MPI_Finalize` may complain of
/// such messages or wait for them.
pub fn stop_all() {
    let running = std::mem::take(&mut *lock(&RUNNING));
    poll_until_all_ranks_arrive(&running);
    for Running { world, .. } in &running {
        world.close();
    }

    // Once every communicator is drained, the list is empty and the remaining rounds do nothing.
    let mut undrained: Vec<Private> = running.iter().map(|entry| entry.comm).collect();
    for _ in 0..DRAIN_ROUNDS {
        undrained = drain_once(&undrained);
    }
}

/// Waits at a barrier on each world's communicator. The worlds are polled meanwhile, so that this
/// rank answers the queries of ranks that are still at work.
fn poll_until_all_ranks_arrive(running: &[Running]) {
    // A sum of zeros serves as the barrier.
    let mut barriers = Vec::new();
    for &Running { comm, .. } in running {
        // If MPI fails on a communicator, there is no way to wait for its ranks.
        if let Ok(sum) = Sum::start(comm, InFlight::NOTHING.encode()) {
            barriers.push(PendingSum { comm, sum });
        }
    }
    finish_sums(barriers, || {
        for Running { world, .. } in running {
            world.poll();
        }
    });
}

/// Discards the messages that have arrived on each of `comms`. Returns the communicators on which
/// some rank still has a message or a request in flight. The ranks find that out by summing their
/// counts, so all of them must call this.
fn drain_once(comms: &[Private]) -> Vec<Private> {
    let mut sums = Vec::new();
    for &comm in comms {
        comm.discard_unexpected();
        let messages = comm.unmatched();
        ffi::advance_abandoned();
        let own = InFlight { messages, requests: ffi::abandoned_count() as i64 };
        // If MPI fails on a communicator, this rank gives up draining it.
        if let Ok(sum) = Sum::start(comm, own.encode()) {
            sums.push(PendingSum { comm, sum });
        }
    }
    let mut undrained = Vec::new();
    for (comm, total) in finish_sums(sums, || {}) {
        if total != InFlight::NOTHING {
            undrained.push(comm);
        }
    }
    undrained
}

/// What one rank has in flight, or the sum of that over all ranks.
#[derive(Clone, Copy, PartialEq)]
struct InFlight {
    /// Sends minus receives.
    messages: i64,
    /// Abandoned requests that have not ended.
    requests: i64,
}

impl InFlight {
    const NOTHING: Self = Self { messages: 0, requests: 0 };

    fn encode(self) -> [i64; 2] {
        [self.messages, self.requests]
    }

    fn decode([messages, requests]: [i64; 2]) -> Self {
        Self { messages, requests }
    }
}

/// A sum over the ranks of `comm` that has not ended yet.
struct PendingSum {
    comm: Private,
    sum: Sum,
}

/// Waits for the `pending` sums with no deadline, and calls `meanwhile` between sleeps. Returns
/// each total with its communicator, in the order of `pending`. A sum on which MPI fails is left
/// out.
fn finish_sums(mut pending: Vec<PendingSum>, meanwhile: impl Fn()) -> Vec<(Private, InFlight)> {
    sleep_until(None, || {
        meanwhile();
        let is_unfinished = |entry: &mut PendingSum| matches!(entry.sum.test(), Ok(None));
        !pending.iter_mut().any(is_unfinished)
    });
    let mut totals = Vec::new();
    for PendingSum { comm, mut sum } in pending {
        if let Ok(Some(total)) = sum.test() {
            totals.push((comm, InFlight::decode(total)));
        }
    }
    totals
}
