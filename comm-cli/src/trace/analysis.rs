//! Works out where a job's ranks first diverged, and who held the others up.

use std::collections::{BTreeMap, BTreeSet};

use super::file::Call;
use super::job::Matched;

/// For each rank, the first call in which it was stuck and the ranks that it waited for.
pub type Stuck<'job> = BTreeMap<usize, (&'job Call, Vec<usize>)>;

/// The first call that failed on some rank, or that no rank finished. A wait for a rank that was
/// itself stuck elsewhere is only a symptom, and is passed over even if it began earlier.
pub fn first_divergence<'a, 'job>(
    all: &'a [Matched<'job>],
    stuck: &Stuck<'job>,
    deadlocked: &[usize],
) -> Option<&'a Matched<'job>> {
    let diverged = |calls: &&Matched<'_>| {
        calls.values().any(|call| call.error_kind.is_some())
            || !calls.values().any(|call| call.succeeded() || call.outdated)
    };
    let is_symptom = |calls: &Matched<'_>| {
        // The calls that name no rank all wait for the same ones, so the first stands for them.
        let (unnamed, named): (Vec<&Call>, Vec<&Call>) = calls
            .values()
            .filter(|call| call.is_stuck())
            .partition(|call| call.error_ranks.is_empty());
        let mut waits = unnamed.iter().take(1).chain(&named).flat_map(|call| awaited(call, calls));
        waits.any(|peer| stuck.contains_key(&peer) && !calls.contains_key(&peer))
    };
    let in_cycle =
        |calls: &Matched<'_>| calls.keys().any(|rank| deadlocked.binary_search(rank).is_ok());
    let is_passed = |calls: &Matched<'_>| {
        calls.iter().any(|(rank, call)| {
            call.started
                && call.is_stuck()
                && stuck.get(rank).is_some_and(|(first, _)| !first.started)
        })
    };
    all.iter()
        .filter(diverged)
        .min_by_key(|calls| (is_passed(calls), is_symptom(calls) && !in_cycle(calls)))
}

/// Who is to blame for the waits that never ended.
pub struct Blame {
    /// Others waited for these ranks, which waited for nobody.
    pub missing: Vec<usize>,
    /// If none was missing, the ranks that waited for each other, in order.
    pub deadlocked: Vec<usize>,
}

pub fn stuck_calls<'job>(all: &[Matched<'job>]) -> Stuck<'job> {
    let mut stuck = BTreeMap::new();
    // A rank is stuck in a started message only if it is in no other call.
    let (started, others): (Vec<_>, Vec<_>) =
        all.iter().partition(|calls| calls.values().any(|call| call.started));
    for calls in others.into_iter().chain(started) {
        for (&rank, &call) in calls.iter().filter(|(_, call)| call.is_stuck()) {
            stuck.entry(rank).or_insert_with(|| (call, awaited(call, calls)));
        }
    }
    stuck
}

fn awaited(call: &Call, calls: &Matched<'_>) -> Vec<usize> {
    if !call.error_ranks.is_empty() {
        call.error_ranks.iter().filter_map(|&rank| call.in_world(rank)).collect()
    } else if call.seq.is_some() {
        call.members.iter().copied().filter(|rank| !calls.contains_key(rank)).collect()
    } else {
        [call.src, call.dst].into_iter().filter_map(|peer| call.in_world(peer?)).collect()
    }
}

/// Follows each wait to the rank that it was for, and on from there.
pub fn blame(stuck: &Stuck<'_>) -> Blame {
    // A rank that turned up after its peer had given up was not kept waiting by that peer.
    let gave_up_before = |peer, call: &Call| {
        stuck.get(peer).and_then(|(theirs, _)| theirs.end_ns).is_some_and(|end| end < call.start_ns)
    };
    let mut waits: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (&rank, (call, peers)) in stuck {
        for peer in peers.iter().filter(|&peer| !gave_up_before(peer, call)) {
            waits.entry(rank).or_default().push(*peer);
        }
    }
    let waited_for = |waits: &BTreeMap<_, Vec<usize>>| {
        waits.values().flatten().copied().collect::<BTreeSet<_>>()
    };
    let missing: Vec<_> =
        waited_for(&waits).into_iter().filter(|rank| !waits.contains_key(rank)).collect();
    if !missing.is_empty() {
        return Blame { missing, deadlocked: Vec::new() };
    }
    // Leave out the ranks that only wait on the cycle, and for which nobody waits.
    loop {
        let (before, needed) = (waits.len(), waited_for(&waits));
        waits.retain(|rank, _| needed.contains(rank));
        if waits.len() == before {
            return Blame { missing, deadlocked: waits.into_keys().collect() };
        }
    }
}
