//! Reduce-scatter and all-gather in ⌈log₂ n⌉ steps, in which each rank sends n - 1 parts, for any
//! n.
//!
//! This is J. L. Träff's circulant pattern. The distance to the peers starts at n / 2 and halves in
//! each step, rounding up. Parts are given by `n + 1` boundaries in one buffer, and may be uneven
//! or empty.

use std::ops::Range;

use super::{Execution, LocalCall, Team};
use crate::base::{Error, Result};
use crate::kernel::{Operand, Reduction};

/// For each step of a reduce-scatter, the distance to the peers and the number of parts that move.
/// An all-gather takes the same steps backwards.
pub(super) fn steps(size: usize) -> impl DoubleEndedIterator<Item = (usize, usize)> {
    // For 5 ranks, the steps are (3, 2), (2, 1) and (1, 1).
    let step_count = size.next_power_of_two().ilog2();
    (0..step_count).map(move |step| {
        let previous_distance = size.div_ceil(1 << step);
        let distance = size.div_ceil(2 << step);
        let count = previous_distance - distance;
        (distance, count)
    })
}

/// The byte ranges of `count` consecutive parts, starting with part `first`. There are two ranges,
/// because the parts may wrap around the end of the buffer. An unused range is `0..0`.
fn span(boundaries: &[usize], first: usize, count: usize) -> [Range<usize>; 2] {
    let size = boundaries.len() - 1;
    let first = first % size;
    let end = first + count;
    let before_wrap = boundaries[first]..boundaries[end.min(size)];
    let after_wrap = boundaries[0]..boundaries[end.saturating_sub(size)];
    [before_wrap, after_wrap].map(|range| if range.is_empty() { 0..0 } else { range })
}

impl Team<'_> {
    /// The rank that is `distance` places after this one in the team, going round.
    pub(super) fn ahead(self, distance: usize) -> usize {
        self.ranks[(self.me + distance) % self.ranks.len()]
    }

    /// The rank that is `distance` places before this one in the team, going round.
    pub(super) fn behind(self, distance: usize) -> usize {
        self.ahead(self.ranks.len() - distance)
    }
}

impl Execution<'_> {
    /// Reduces this rank's part of `partials` over the team, in place. The other parts are
    /// overwritten.
    ///
    /// `meanwhile` lists collectives among this machine's ranks. They run while the first step,
    /// which is the longest, is in flight.
    pub(super) fn reduce_scatter_parts(
        &mut self,
        team: Team<'_>,
        partial: Reduction,
        partials: &mut [u8],
        boundaries: &[usize],
        mut meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        // In each step, this rank sends `count` parts to the member `distance` ahead, starting with
        // that member's own part. It receives the same number of parts from the member `distance`
        // behind, and folds them into its own copies of those parts.
        for (distance, count) in steps(team.ranks.len()) {
            let to = team.ahead(distance);
            let from = team.behind(distance);
            let sends =
                span(boundaries, team.me + distance, count).map(|range| (to, &partials[range]));
            // The received parts may wrap around the end of the buffer, so they come in two pieces.
            let [first, second] = span(boundaries, team.me, count);
            let arriving = self.arriving.take(first.len() + second.len());
            let (head, tail) = arriving.split_at_mut(first.len());
            let receives = &mut [(from, &mut *head), (from, &mut *tail)];
            // Taking the local calls leaves none for the later steps.
            let local_calls = std::mem::take(&mut meanwhile);
            self.wire.transfer_during(&sends, receives, local_calls)?;
            for (range, theirs) in [(first, head), (second, tail)] {
                let operands = [Operand::Output, Operand::Bytes(theirs)];
                self.reducer.fold(partial, &mut partials[range], None, operands);
            }
        }
        // A team of one rank has taken no step, so the local calls have not run yet.
        self.run_on_this_machine(meanwhile)
    }

    /// An all-gather in place: fills in the other members' parts of `data`.
    ///
    /// `complete` is the index of a member that already has all parts, such as a broadcast's root.
    /// That member is sent nothing.
    ///
    /// `meanwhile` lists collectives among this machine's ranks. They run while the last step,
    /// which is the longest, is in flight.
    pub(super) fn all_gather_parts(
        &mut self,
        team: Team<'_>,
        data: &mut [u8],
        boundaries: &[usize],
        complete: Option<usize>,
        mut meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        // In each step, this rank sends `count` parts, starting with its own, to the member
        // `distance` behind. It receives the same number of parts from the member `distance` ahead.
        let complete_rank = complete.map(|member| team.ranks[member]);
        let mut steps = steps(team.ranks.len()).rev().peekable();
        while let Some((distance, count)) = steps.next() {
            let to = team.behind(distance);
            let from = team.ahead(distance);
            let send_count = if complete_rank == Some(to) { 0 } else { count };
            let recv_count = if complete_rank == Some(self.rank) { 0 } else { count };
            let [send, send_wrapped] = span(boundaries, team.me, send_count);
            let [recv, recv_wrapped] = span(boundaries, team.me + distance, recv_count);
            let [send, send_wrapped, recv, recv_wrapped] = data
                .get_disjoint_mut([send, send_wrapped, recv, recv_wrapped])
                .map_err(Error::backend)?;
            let is_last = steps.peek().is_none();
            self.wire.transfer_during(
                &[(to, send), (to, send_wrapped)],
                &mut [(from, recv), (from, recv_wrapped)],
                if is_last { std::mem::take(&mut meanwhile) } else { &mut [] },
            )?;
        }
        // A team of one rank has taken no step, so the local calls have not run yet.
        self.run_on_this_machine(meanwhile)
    }
}
