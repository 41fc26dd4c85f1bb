//! When a rank may touch its peers' buffers.
//!
//! A call may fail on one rank while a peer is stopped in the middle of it, and the program then has its
//! buffers back. So a rank raises a flag while it works on others' memory, and one that fails marks the call
//! as revoked. Each does that, fences, and looks at the other's word: either the worker sees the mark and
//! touches nothing, or the owner sees the flag. The owner then waits for it to fall, or takes the pages away.
//! The worker looks again afterwards, and does not go on if what it has read may have been changed.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::mapping::{Mapping, Memory};
use crate::protocol::{Round, Word};
use crate::region::{ACCESSING_AT, OFFERED_AT, REVOKED_AT, Region};

/// One rank's part in one call, which is known by its first round.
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
    /// Notes that this rank offers its buffers in `round`, whose sequence number publishes the note.
    pub fn offer(region: &'a Region<M>, round: Round) -> Self {
        region.status_word(region.rank, OFFERED_AT).set(round.mark(), Relaxed);
        Self { region, call: round.mark() }
    }

    /// Whether any rank has offered in `round`, which has ended in a disagreement. If so, none offers again
    /// before this rank's next round, so all get the same answer.
    #[cold]
    pub fn was_offered(region: &'a Region<M>, round: Round) -> bool {
        Self { region, call: round.mark() }.ranks_with(OFFERED_AT).next().is_some()
    }

    /// Runs `work` unless the call has been revoked. Returns whether it ran, and wholly before any revocation.
    #[inline]
    pub fn within(self, work: impl FnOnce()) -> bool {
        let flag = Flag(self.region.status_word(self.region.rank, ACCESSING_AT));
        flag.0.set(self.call, Relaxed);
        let is_intact = || {
            // Pairs with the fence in `revoke`.
            M::Word::fence();
            self.revokers().next().is_none()
        };
        is_intact() && {
            work();
            is_intact()
        }
    }

    /// After this, only the [`accessors`](Self::accessors) can touch this rank's buffers.
    pub fn revoke(self) {
        self.region.status_word(self.region.rank, REVOKED_AT).set(self.call, Relaxed);
        M::Word::fence();
    }

    pub fn revokers(self) -> impl Iterator<Item = usize> {
        self.ranks_with(REVOKED_AT)
    }

    pub fn accessors(self) -> impl Iterator<Item = usize> {
        self.ranks_with(ACCESSING_AT)
    }

    #[inline]
    fn ranks_with(self, field: usize) -> impl Iterator<Item = usize> {
        // Pairs with the drop of a `Flag`.
        let has =
            move |&rank: &usize| self.region.status_word(rank, field).get(Acquire) == self.call;
        (0..self.region.geometry.size).filter(has)
    }
}

/// Falls even in a panic, or an owner would wait for ever.
pub(super) struct Flag<'a, W: Word>(pub &'a W);

impl<W: Word> Drop for Flag<'_, W> {
    #[inline]
    fn drop(&mut self) {
        self.0.set(0, Release);
    }
}
