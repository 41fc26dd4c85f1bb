//! The interface between an engine and a group that spans machines. The engine runs the steps of
//! that group's collectives that stay within one machine.

use std::time::Duration;

use comm_core::wait::{ExitReason, MissingRank, Pace};

/// A group that spans machines, of which an engine serves one machine.
pub trait Outer: Send {
    /// Translates a rank of the engine into a rank of this group.
    fn rank(&self, rank: usize) -> usize;

    /// How eagerly to wait. A peer is often held up by the network, for longer than is worth
    /// spinning.
    fn pace(&self) -> Pace;

    /// Returns the ranks to blame if the step can no longer finish. `stalled` is how long the step
    /// has made no progress, and `left` lists the awaited ranks that have left. This also polls the
    /// group's network.
    fn lost(&self, left: Vec<(usize, ExitReason)>, stalled: Duration) -> Vec<(usize, ExitReason)>;

    /// Returns the ranks to name in a timeout. They need not be the `awaited` ones, which may only
    /// be waiting for another machine.
    fn missing(&self, awaited: &[usize]) -> Vec<MissingRank>;
}

/// The number by which errors name the engine's `rank`: its rank in the outer group, if there is
/// one.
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
