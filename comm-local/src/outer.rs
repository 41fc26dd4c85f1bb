//! What an engine needs of a group that spans machines, when it runs that group's steps on one of them.

use std::time::Duration;

use comm_core::wait::{ExitReason, MissingRank, Pace};

/// The larger group.
pub trait Outer: Send {
    /// What the engine's `rank` is called there.
    fn rank(&self, rank: usize) -> usize;

    /// How eagerly to wait. A peer is often held up by the network, for longer than is worth spinning.
    fn pace(&self) -> Pace;

    /// Who is to blame, if the step cannot end. It has waited for `stalled`, and `left` are the awaited
    /// ranks that have left. This also lets the group's network move.
    fn lost(&self, left: Vec<(usize, ExitReason)>, stalled: Duration) -> Vec<(usize, ExitReason)>;

    /// Who is late, since the `awaited` ranks may only be waiting for another machine.
    fn missing(&self, awaited: &[usize]) -> Vec<MissingRank>;
}

/// `rank`, as errors name it.
pub(crate) fn name(outer: Option<&dyn Outer>, rank: usize) -> usize {
    outer.map_or(rank, |outer| outer.rank(rank))
}

/// The ranks that a wait has lost, given the awaited ones that have `left`.
pub(crate) fn blame(
    outer: Option<&dyn Outer>,
    left: Vec<(usize, ExitReason)>,
    stalled: Duration,
) -> Vec<(usize, ExitReason)> {
    match outer {
        Some(outer) => outer.lost(left, stalled),
        None => left,
    }
}
