//! Works out where a job's ranks first diverged, and who held the others up.

use std::collections::{BTreeMap, BTreeSet};

use super::file::Call;
use super::job::Matched;

/// For each rank, the first call in which it was stuck and the ranks that it waited for.
pub type Stuck<'job> = BTreeMap<usize, (&'job Call, Vec<usize>)>;

/// Returns the call at which the job first went wrong: the earliest that failed on some rank, or
/// that no rank finished.
///
/// Two kinds of call are chosen only if there is no better candidate. One is a wait, outside a
/// deadlock, for a rank that was itself stuck in another call, since that wait is only a symptom.
/// The last resort is a nonblocking send or receive whose rank went on to get stuck in a blocking
/// call.
pub fn first_divergence<'a, 'job>(
    all: &'a [Matched<'job>],
    stuck: &Stuck<'job>,
    deadlocked: &[usize],
) -> Option<&'a Matched<'job>> {
    let is_in_deadlock =
        |calls: &Matched<'_>| calls.keys().any(|rank| deadlocked.binary_search(rank).is_ok());
    // `false` is less than `true`, so the key prefers calls that are of neither kind. Among equal
    // keys the earliest call wins, because `all` is in order of time and `min_by_key` takes the
    // first minimum.
    all.iter().filter(|calls| has_diverged(calls)).min_by_key(|calls| {
        let is_only_a_symptom = waits_for_stuck_rank(calls, stuck) && !is_in_deadlock(calls);
        (was_left_behind(calls, stuck), is_only_a_symptom)
    })
}

/// Returns true if the call failed on some rank, or no rank finished it.
fn has_diverged(calls: &Matched<'_>) -> bool {
    let has_failed = calls.values().any(|call| call.error_kind.is_some());
    let has_finished = calls.values().any(|call| call.succeeded() || call.outdated);
    has_failed || !has_finished
}

/// Returns true if the call waits for a rank that is stuck in a different call.
fn waits_for_stuck_rank(calls: &Matched<'_>, stuck: &Stuck<'_>) -> bool {
    let is_stuck_elsewhere = |peer: &usize| stuck.contains_key(peer) && !calls.contains_key(peer);
    // `calls` has one record for each rank. For all records whose errors name no rank, `awaited`
    // gives the same answer, so only the first such record is checked.
    let mut has_checked_unnamed = false;
    for call in calls.values().filter(|call| call.is_stuck()) {
        if call.error_ranks.is_empty() {
            if has_checked_unnamed {
                continue;
            }
            has_checked_unnamed = true;
        }
        if awaited(call, calls).iter().any(is_stuck_elsewhere) {
            return true;
        }
    }
    false
}

/// Returns true if the call is a nonblocking send or receive, and its rank got stuck in a blocking
/// call.
fn was_left_behind(calls: &Matched<'_>, stuck: &Stuck<'_>) -> bool {
    calls.iter().any(|(rank, call)| {
        let is_stuck_in_blocking_call = stuck.get(rank).is_some_and(|(first, _)| !first.started);
        call.started && call.is_stuck() && is_stuck_in_blocking_call
    })
}

/// Who is to blame for the waits that never ended.
pub struct Blame {
    /// The ranks that others waited for, and that did not wait for anyone themselves.
    pub missing: Vec<usize>,
    /// If no rank was missing, the ranks that waited for each other, in ascending order.
    pub deadlocked: Vec<usize>,
}

/// Finds the call in which each rank is stuck, if it is in one.
pub fn stuck_calls<'job>(all: &[Matched<'job>]) -> Stuck<'job> {
    let mut stuck = BTreeMap::new();
    // Look at nonblocking sends and receives last, so that a rank counts as stuck in one of those
    // only if it is stuck in no other call.
    let (started, others): (Vec<_>, Vec<_>) =
        all.iter().partition(|calls| calls.values().any(|call| call.started));
    for calls in others.into_iter().chain(started) {
        for (&rank, &call) in calls.iter().filter(|(_, call)| call.is_stuck()) {
            stuck.entry(rank).or_insert_with(|| (call, awaited(call, calls)));
        }
    }
    stuck
}

/// The world ranks that `call` was waiting for. If the call's error names ranks, those are
/// returned. Otherwise, for a collective they are the members that never entered it, and for a
/// message they are its peers. `calls` has all ranks' records of the same call.
fn awaited(call: &Call, calls: &Matched<'_>) -> Vec<usize> {
    if !call.error_ranks.is_empty() {
        call.error_ranks.iter().filter_map(|&rank| call.in_world(rank)).collect()
    } else if call.seq.is_some() {
        call.members.iter().copied().filter(|rank| !calls.contains_key(rank)).collect()
    } else {
        [call.src, call.dst].into_iter().filter_map(|peer| call.in_world(peer?)).collect()
    }
}

/// Works out who is to blame, from which rank waited for which. The ranks that were waited for, but
/// were not waiting themselves, are missing. If there is no such rank, the ranks in a cycle of
/// waits are deadlocked.
pub fn blame(stuck: &Stuck<'_>) -> Blame {
    // A rank that turned up after its peer had given up was not kept waiting by that peer.
    let gave_up_before = |peer, call: &Call| {
        let Some((peers_call, _)) = stuck.get(peer) else { return false };
        peers_call.end_ns.is_some_and(|end| end < call.start_ns)
    };
    // For each rank that was kept waiting, the ranks that it waited for.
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
    // No rank is missing, so any waits must lead into a cycle. Repeatedly remove the ranks for
    // which nobody waits, until only the deadlocked ranks are left.
    loop {
        let previous_len = waits.len();
        let needed = waited_for(&waits);
        waits.retain(|rank, _| needed.contains(rank));
        if waits.len() == previous_len {
            return Blame { missing, deadlocked: waits.into_keys().collect() };
        }
    }
}
