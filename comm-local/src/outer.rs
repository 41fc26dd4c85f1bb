//! What an engine needs of a group that spans machines, when it runs that group's steps on one of them.

use comm_core::wait::{MissingRank, Pace};

/// The larger group.
pub trait Outer: Send {
    /// What the engine's `rank` is called there.
    fn rank(&self, rank: usize) -> usize;

    /// How eagerly to wait. A peer is often held up by the network, for longer than is worth spinning.
    fn pace(&self) -> Pace;

    /// Lets its network move, which otherwise it would not while a step is stalled.
    fn make_progress(&self);

    /// Who is to blame, since the `awaited` ranks may only be waiting for another machine.
    fn missing(&self, awaited: Vec<usize>, is_overdue: bool) -> Vec<MissingRank>;
}

/// `rank`, as errors name it.
pub(crate) fn name(outer: Option<&dyn Outer>, rank: usize) -> usize {
    outer.map_or(rank, |outer| outer.rank(rank))
}
