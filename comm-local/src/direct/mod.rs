//! Collectives with no staging copy: ranks read and write each other's buffers.
//!
//! Threads can reach any buffer. Processes can reach only tensors from `alloc`, which lie in the
//! shared file.
//!
//! 1. A rank whose buffers can be reached opens the call with an `offer` instead of its first
//!    chunk, and with a different fingerprint.
//! 2. If all ranks have offered, they run the `collectives` on each other's memory, in rounds.
//!    `access` says when that is safe.
//!    A peer must not write a page that also holds other data. If a buffer begins or ends in such a
//!    page, the rounds skip both ends of the buffer, and those go through the slots afterwards.
//! 3. If only some have offered, the fingerprints differ, and all ranks start again on the slots.
//!
//! `lending` lets a receiver read a message in place in a similar way. `span` maps a peer's bytes,
//! for both collectives and messages.

mod access;
#[allow(unsafe_code)]
mod collectives;
#[allow(unsafe_code)]
mod lending;
mod offer;
#[allow(unsafe_code)]
mod span;

use std::time::Duration;

use comm_core::Result;
use comm_core::backend::{Buffers, Mark, Verdict};
use comm_core::wait::{Awaited, ExitReason, MissingRank, Progress, sleep_until};

pub(crate) use access::Access;
pub(crate) use lending::{Lending, Reference};
pub(crate) use offer::{Offer, PeerBuffers};

use crate::collectives::SlotCall;
use crate::outer::{Outer, blame, name};
use crate::region::Region;
use crate::slots::Plan;

/// After a failed call, how long a rank waits for peer processes to stop touching its buffers,
/// before it replaces the pages with private copies.
const ROUND_WAIT: Duration = Duration::from_millis(200);

impl SlotCall<'_> {
    /// Runs the call directly on the ranks' own buffers. A first round exchanges the offers, and
    /// each later round does a piece of the work and ends in a barrier. Returns `Verdict::Differ`,
    /// with no data moved, if some rank made no offer or is in a different call.
    #[inline(never)]
    pub fn run_direct(
        mut self,
        region: &Region,
        peers: &mut PeerBuffers,
        offer: &Offer,
        data: &mut Buffers<'_>,
    ) -> Result<Verdict> {
        let Self { call, wait, .. } = self;
        let access = Access::offer(region, self.slots.round().next());
        let mut guard = Revoke { access, written: Some(offer.written_pages.clone()) };
        let fingerprint = call.fingerprint.marked(Mark::Direct);
        let mut mapped = Ok(());
        let plan = Plan::one_round(offer.record_len());
        // The closure runs before the round, to write this rank's offer. If all ranks agree, it runs
        // once more after the round, to read their offers.
        let verdict = self.slots.run(fingerprint, plan, wait, |step| {
            if step.index == 0 {
                offer.encode(step.outbox);
            } else {
                mapped = peers.map(region, offer, step.inbox);
            }
        })?;
        if verdict == Verdict::Differ {
            guard.disarm();
            return Ok(verdict);
        }
        mapped?;

        let work = collectives::DirectCall::new(call, region.rank, peers)?;
        for index in 0..work.rounds() {
            // SAFETY: each rank lends its buffers until it has passed the last barrier below, or
            // has revoked them, which `within` checks. No rank is in another round, because a rank
            // enters each barrier only after its own work for that round has ended.
            #[allow(unsafe_code)]
            let is_intact = access.within(|| unsafe { work.run(index, self.reducer) });
            if !is_intact {
                // A peer has revoked its buffers. This wait always ends in an error.
                wait.until(&mut Revoked { access, outer: self.slots.outer.as_deref() })?;
            }
            // An empty round is a barrier. After the barrier, no rank is still working on round
            // `index`.
            // The verdict is ignored, since the first round showed that the ranks' calls agree.
            _ = self.slots.run(fingerprint, Plan::one_round(0), wait, |_| {})?;
        }
        guard.disarm();
        // The rounds have skipped the buffer's edges, which share a page with data that peers must
        // not write. The edges go through the slots instead.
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
    /// The pages that other processes may write, or `None` once the buffers are no longer lent.
    written: Option<std::ops::Range<usize>>,
}

impl Revoke<'_> {
    /// Records that no peer uses the buffers any more, so that the drop has nothing to do.
    fn disarm(&mut self) {
        self.written = None;
    }
}

impl Drop for Revoke<'_> {
    /// Revokes the call, and then makes sure that no peer can harm this rank's buffers any more.
    fn drop(&mut self) {
        let Some(written) = self.written.take() else { return };
        self.access.revoke();
        let Access { region, .. } = self.access;
        let is_alive = |rank: usize| !region.node.is_dead(region.local_ranks[rank]);
        let no_peer_is_accessing = || !self.access.accessors().any(is_alive);
        let Some(process) = &region.node.process else {
            // The ranks are threads. The wait needs no time limit, because a thread cannot be
            // stopped separately from its process, and never blocks while its flag is raised.
            sleep_until(None, no_peer_is_accessing);
            return;
        };
        // A peer process that only reads the buffers cannot harm this process.
        if written.is_empty() {
            return;
        }
        let have_peers_finished = sleep_until(Some(ROUND_WAIT), no_peer_is_accessing);
        if !have_peers_finished {
            // A peer may be stopped, and could write whenever it resumes. So replace the shared
            // pages with private copies, which the peer cannot reach.
            process.detach(written);
        }
    }
}

/// Waits for the peers that have revoked their buffers to publish why. The wait always ends in an
/// error.
struct Revoked<'a> {
    access: Access<'a>,
    outer: Option<&'a dyn Outer>,
}

impl Awaited for Revoked<'_> {
    fn poll(&mut self) -> Result<Progress> {
        Ok(Progress::Blocked)
    }

    fn lost(&mut self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        let mut left = Vec::new();
        for rank in self.access.revokers() {
            if let Some(reason) = self.access.region.exit_reason(rank) {
                left.push((name(self.outer, rank), reason));
            }
        }
        blame(self.outer, left, stalled)
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        let missing =
            |rank| MissingRank { rank: name(self.outer, rank), ..self.access.region.missing(rank) };
        self.access.revokers().map(missing).collect()
    }
}
