//! Collectives with no staging copy: ranks read and write each other's buffers.
//!
//! Threads can reach any buffer, and processes those from the `heap`, which they find by address in
//! `exports`. A rank whose buffers can be reached opens a call with an `offer` in place of its first chunk,
//! under a fingerprint of its own. If all ranks have offered, they run `collectives` on each other's memory,
//! in rounds, as `access` allows. If only some have, the fingerprints differ, and all start again on the slots.
//! `lending` does the like for a message, and `span` finds a peer's bytes for both. The heap keeps its
//! free ranges in `vacancies`.

mod access;
#[allow(unsafe_code)]
mod collectives;
#[allow(unsafe_code)]
mod exports;
mod heap;
#[allow(unsafe_code)]
mod lending;
mod offer;
#[allow(unsafe_code)]
mod span;
mod vacancies;

use std::time::Duration;

use comm_core::Result;
use comm_core::backend::{Buffers, Fingerprint, Verdict};
use comm_core::base::mix;
use comm_core::wait::{Awaited, ExitReason, MissingRank, Progress, sleep_until};

pub(crate) use access::Access;
pub(crate) use heap::Heap;
pub(crate) use lending::{Lending, Reference};
pub(crate) use offer::{Offer, Peers};

use crate::collectives::Collective;
use crate::outer::{Outer, blame, name};
use crate::region::Region;

/// After a failure, a process that is still running gets this long to finish its round.
const ROUND_WAIT: Duration = Duration::from_millis(200);

impl Collective<'_> {
    /// Runs the call on the ranks' own buffers, if all have offered theirs and agree.
    #[inline(never)]
    pub fn run_direct(
        mut self,
        (region, peers): (&Region, &mut Peers),
        offer: &Offer,
        data: &mut Buffers<'_>,
    ) -> Result<Verdict> {
        let Self { call, wait, .. } = self;
        let access = Access::offer(region, self.slots.round().next());
        let mut guard = Revoke { access, written: Some(offer.written_pages.clone()) };
        let fingerprint = Fingerprint { call: mix(call.fingerprint.call, 1), ..call.fingerprint };
        let mut mapped = Ok(());
        let verdict =
            self.slots.run(fingerprint, (1, offer.record_len()), wait, |step| {
                match step.index {
                    0 => offer.encode(step.outbox),
                    _ => mapped = peers.map(region, offer, step.inbox),
                }
            })?;
        if verdict == Verdict::Differ {
            guard.written = None;
            return Ok(verdict);
        }
        mapped?;

        let work = collectives::Work::new(call, region.rank, peers)?;
        for index in 0..work.rounds() {
            // SAFETY: every rank has lent its buffers until it has seen the round below or has revoked them,
            // and no rank publishes that round before its own work has ended.
            #[allow(unsafe_code)]
            let is_intact = access.within(|| unsafe { work.run(index, self.reducer) });
            if !is_intact {
                wait.until(&mut Revoked(access, self.slots.outer.as_deref()))?;
            }
            _ = self.slots.run(fingerprint, (1, 0), wait, |_| {})?;
        }
        guard.written = None;
        for edge in work.edges() {
            let input = data.input.map(|input| &input[edge.clone()]);
            let edge = Buffers { input, output: &mut data.output[edge] };
            _ = self.reborrow().run(edge)?;
        }
        Ok(Verdict::Done)
    }
}

/// Takes this rank's buffers back from its peers, if its call fails or panics.
struct Revoke<'a> {
    access: Access<'a>,
    /// The pages that other processes may write. `None` once nothing is lent.
    written: Option<std::ops::Range<usize>>,
}

impl Drop for Revoke<'_> {
    fn drop(&mut self) {
        let Some(written) = self.written.take() else { return };
        self.access.revoke();
        let Access { region, .. } = self.access;
        let is_alive = |rank: usize| !region.node.is_dead(region.local_ranks[rank]);
        let is_free = || !self.access.accessors().any(is_alive);
        // A thread cannot be stopped alone, and waits for nothing in the middle of a round.
        let limit = region.node.heap.is_some().then_some(ROUND_WAIT);
        if (limit.is_none() || !written.is_empty()) && !sleep_until(limit, is_free) {
            exports::detach(written);
        }
    }
}

/// The wait to hear why peers have revoked their buffers, which they say next. It always fails.
struct Revoked<'a>(Access<'a>, Option<&'a dyn Outer>);

impl Awaited for Revoked<'_> {
    fn poll(&mut self) -> Result<Progress> {
        Ok(Progress::Blocked)
    }

    fn lost(&mut self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        let reason = |rank| Some((name(self.1, rank), self.0.region.exit_reason(rank)?));
        blame(self.1, self.0.revokers().filter_map(reason).collect(), stalled)
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        let missing =
            |rank| MissingRank { rank: name(self.1, rank), ..self.0.region.missing(rank) };
        self.0.revokers().map(missing).collect()
    }
}
