//! A limit on the CPU time of a group of processes, as a container's `--cpus` sets.

use std::time::Duration;

use comm_core::wait::Pace;

/// The pace for ranks that could use more CPU time than their quota allows. It goes to sleep almost
/// at once, since spinning and yielding would both use the quota up.
pub(crate) const FRUGAL: Pace = Pace { spins: 0, patience: Duration::from_micros(20) };

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Quota {
    /// Identifies the control group. It is never 0.
    pub group: u64,
    /// The CPU time that the group may use, as a number of CPUs.
    pub cpus: f64,
}
