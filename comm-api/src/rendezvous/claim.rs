//! A process's place in its job.

/// The job, rank and world size that a process reports when it meets the other ranks. The process
/// may be wrong: for example, two processes may report the same rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub job: u64,
    pub rank: usize,
    pub size: usize,
    pub host: Host,
}

impl Claim {
    pub(super) fn seat(self) -> Seat {
        Seat { rank: self.rank, size: self.size }
    }
}

/// A rank, and the size of its world.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub rank: usize,
    pub size: usize,
}

/// Which rank runs the server, in a job that needs one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    Rank(usize),
    /// Some other rank than this one. The launcher does not say which.
    Other,
}
