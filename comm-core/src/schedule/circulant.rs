//! Reduce-scatter and all-gather in ⌈log₂ n⌉ steps, in which each rank sends n - 1 parts, for any n.
//!
//! The distances are n halved again and again, rounding up: J. L. Träff's circulant pattern. Parts are
//! given by `n + 1` boundaries in one buffer, and may be uneven or empty.

use std::ops::Range;

use super::{Execution, LocalCall, Team};
use crate::base::{Error, Result};
use crate::kernel::{Operand, Reduction};

/// For each step of a reduce-scatter, the distance to the peers and the number of parts that move.
/// An all-gather takes the same steps backwards.
pub(super) fn steps(size: usize) -> impl DoubleEndedIterator<Item = (usize, usize)> {
    (0..size.next_power_of_two().ilog2()).map(move |step| {
        let (before, after) = (size.div_ceil(1 << step), size.div_ceil(2 << step));
        (after, before - after)
    })
}

/// The bytes of `count` parts from `first`: two ranges, since the parts may wrap around.
fn span(boundaries: &[usize], first: usize, count: usize) -> [Range<usize>; 2] {
    let size = boundaries.len() - 1;
    let (first, end) = (first % size, first % size + count);
    [(first, end.min(size)), (0, end.saturating_sub(size))]
        .map(|(from, to)| boundaries[from]..boundaries[to])
        .map(|range| if range.is_empty() { 0..0 } else { range })
}

impl Team<'_> {
    pub(super) fn ahead(self, distance: usize) -> usize {
        self.ranks[(self.me + distance) % self.ranks.len()]
    }

    pub(super) fn behind(self, distance: usize) -> usize {
        self.ahead(self.ranks.len() - distance)
    }
}

impl Execution<'_> {
    /// Leaves this rank's part of `partials` reduced over the team. The other parts are overwritten.
    /// The calls run during the first step, which is the longest.
    pub(super) fn reduce_scatter_parts(
        &mut self,
        team: Team<'_>,
        partial: Reduction,
        (partials, boundaries): (&mut [u8], &[usize]),
        mut meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        for (distance, count) in steps(team.ranks.len()) {
            let (to, from) = (team.ahead(distance), team.behind(distance));
            let sends =
                span(boundaries, team.me + distance, count).map(|range| (to, &partials[range]));
            let [first, second] = span(boundaries, team.me, count);
            let arriving = self.arriving.take(first.len() + second.len());
            let (head, tail) = arriving.split_at_mut(first.len());
            let receives = &mut [(from, &mut *head), (from, &mut *tail)];
            self.wire.transfer_during(&sends, receives, std::mem::take(&mut meanwhile))?;
            for (range, theirs) in [(first, head), (second, tail)] {
                let operands = [Operand::Output, Operand::Bytes(theirs)];
                self.reducer.fold(partial, &mut partials[range], None, operands);
            }
        }
        // A team of one takes no step.
        if meanwhile.is_empty() {
            Ok(())
        } else {
            self.wire.transfer_during(&[], &mut [], meanwhile)
        }
    }

    /// Fills in the other ranks' parts of `data`. Member `complete`, if any, already has them all.
    pub(super) fn all_gather_parts(
        &mut self,
        team: Team<'_>,
        data: &mut [u8],
        boundaries: &[usize],
        complete: Option<usize>,
    ) -> Result<()> {
        let needs = |rank| complete.is_none_or(|member| team.ranks[member] != rank);
        for (distance, count) in steps(team.ranks.len()).rev() {
            let (to, from) = (team.behind(distance), team.ahead(distance));
            let [a, b] = span(boundaries, team.me, if needs(to) { count } else { 0 });
            let [c, d] =
                span(boundaries, team.me + distance, if needs(self.rank) { count } else { 0 });
            let [a, b, c, d] = data.get_disjoint_mut([a, b, c, d]).map_err(Error::backend)?;
            self.wire.transfer(&[(to, a), (to, b)], &mut [(from, c), (from, d)])?;
        }
        Ok(())
    }
}
