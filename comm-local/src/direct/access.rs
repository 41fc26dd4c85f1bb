//! When a rank may touch its peers' buffers.
//!
//! A call may fail on one rank while a peer is stopped in the middle of using that rank's buffers.
//! The program must still get its buffers back. So there are two words for each rank:
//!
//! - A rank raises its *flag* while it works on other ranks' memory.
//! - A rank whose call fails marks the call as *revoked*.
//!
//! The working rank raises its flag, and the buffer's owner sets the revoked mark. Each of them
//! then runs a fence and reads the other's word. So either the worker sees the mark and touches
//! nothing, or the owner sees the flag. An owner that sees the flag waits until the flag is
//! lowered, or replaces the buffer's pages with private copies. The worker checks for the mark
//! again after its work, since a revoked buffer may have changed while the worker read it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::mapping::{Mapping, Memory};
use crate::protocol::{Round, Word};
use crate::region::{ACCESSING_AT, OFFERED_AT, REVOKED_AT, Region};

/// One rank's right to touch its peers' buffers during one call. The call is identified by the mark
/// of its first round.
pub(crate) struct Access<'a, M: Memory = Mapping> {
    pub region: &'a Region<M>,
    call: u32,
}

impl<M: Memory> Copy for Access<'_, M> {}

impl<M: Memory> Clone for Access<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, M: Memory> Access<'a, M> {
    /// Records that this rank offers its buffers in `round`. Peers see the record once they see
    /// this rank's sequence number for that round.
    pub fn offer(region: &'a Region<M>, round: Round) -> Self {
        region.status_word(region.rank, OFFERED_AT).set(round.mark(), Relaxed);
        Self { region, call: round.mark() }
    }

    /// Returns true if any rank offered its buffers in `round`, a round in which the fingerprints
    /// differed. All ranks get the same answer: after such a round, no rank makes a new offer until
    /// the calling rank has entered its next round, so no record is overwritten too early.
    #[cold]
    pub fn was_offered(region: &'a Region<M>, round: Round) -> bool {
        Self { region, call: round.mark() }.ranks_with(OFFERED_AT).next().is_some()
    }

    /// Runs `work` with this rank's flag raised, unless the call has been revoked. Returns true if
    /// `work` ran and finished before any rank revoked the call.
    #[inline]
    pub fn within(self, work: impl FnOnce()) -> bool {
        let word = self.region.status_word(self.region.rank, ACCESSING_AT);
        let _flag = Flag::raise(word, self.call);
        let is_intact = || {
            // Pairs with the fence in `revoke`.
            M::Word::fence();
            self.revokers().next().is_none()
        };
        if !is_intact() {
            return false;
        }
        work();
        is_intact()
    }

    /// Marks the call as revoked. Afterwards only the current [`accessors`](Self::accessors) can
    /// still touch this rank's buffers.
    pub fn revoke(self) {
        self.region.status_word(self.region.rank, REVOKED_AT).set(self.call, Relaxed);
        M::Word::fence();
    }

    /// The ranks that have revoked this call.
    pub fn revokers(self) -> impl Iterator<Item = usize> {
        self.ranks_with(REVOKED_AT)
    }

    /// The ranks that are working on other ranks' buffers in this call.
    pub fn accessors(self) -> impl Iterator<Item = usize> {
        self.ranks_with(ACCESSING_AT)
    }

    /// The ranks whose status has this call's mark in the word at the offset `field`.
    #[inline]
    fn ranks_with(self, field: usize) -> impl Iterator<Item = usize> {
        // Pairs with the drop of a `Flag`.
        let has =
            move |&rank: &usize| self.region.status_word(rank, field).get(Acquire) == self.call;
        (0..self.region.geometry.size).filter(has)
    }
}

/// A raised flag, which is lowered on drop. Using `Drop` lowers the flag during a panic too.
/// Otherwise a buffer's owner would wait for ever.
pub(super) struct Flag<'a, W: Word>(&'a W);

impl<'a, W: Word> Flag<'a, W> {
    /// Stores `value`, which must not be 0, in `word`. The store is relaxed, so a fence must
    /// follow.
    #[inline]
    pub fn raise(word: &'a W, value: u32) -> Self {
        word.set(value, Relaxed);
        Self(word)
    }
}

impl<W: Word> Drop for Flag<'_, W> {
    #[inline]
    fn drop(&mut self) {
        self.0.set(0, Release);
    }
}
