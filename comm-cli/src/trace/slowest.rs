//! Works out which rank was slowest.

use std::collections::{BTreeMap, BTreeSet};

use super::file::Call;
use super::job::{Job, Matched};

#[derive(Clone, Copy, Default)]
pub struct Lateness {
    /// How much later than the first rank this rank entered each collective, summed over all of
    /// them.
    pub nanos: u64,
    pub times_last: usize,
    pub collectives: usize,
}

/// The rank that kept the others waiting longest, in the collectives that succeeded.
pub fn find(job: &Job, all: &[Matched<'_>]) -> Option<(usize, Lateness)> {
    let mut ranks = BTreeMap::<usize, Lateness>::new();
    let succeeded = |calls: &Matched<'_>| calls.values().all(|call| call.succeeded());
    for calls in all.iter().filter(|calls| calls.len() > 1 && succeeded(calls)) {
        // Two machines' clocks may differ by more than any wait, so their start times cannot be
        // compared. But all ranks leave a collective at about the same moment. So if the ranks are
        // on several machines, each rank's arrival is measured relative to the time at which that
        // rank left the collective.
        let hosts: BTreeSet<_> = calls.keys().map(|rank| &job.ranks[rank].header.host).collect();
        let arrival = |call: &Call| {
            let origin = if hosts.len() == 1 { 0 } else { call.end_ns.unwrap_or(0) };
            i128::from(call.start_ns) - i128::from(origin)
        };
        let arrivals = || calls.values().map(|call| arrival(call));
        let first = arrivals().min()?;
        let last = arrivals().max()?;
        for (&rank, call) in calls {
            let late = ranks.entry(rank).or_default();
            let delay = u64::try_from(arrival(call) - first).unwrap_or(u64::MAX);
            late.nanos = late.nanos.saturating_add(delay);
            if arrival(call) == last {
                late.times_last += 1;
            }
            late.collectives += 1;
        }
    }
    ranks.into_iter().max_by_key(|(_, late)| late.nanos)
}
