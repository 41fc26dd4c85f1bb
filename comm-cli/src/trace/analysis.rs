//! Works out where a job's ranks first diverged, and who held the others up.

use std::collections::{BTreeMap, BTreeSet};

use super::file::Call;
use super::job::Step;

/// For each rank, the first call in which it was stuck and the ranks that it waited for.
pub type Stuck<'job> = BTreeMap<usize, (&'job Call, Vec<usize>)>;

/// The first step that failed on some rank, or that no rank finished. A wait for a rank that was
/// itself stuck elsewhere is only a symptom, and is passed over even if it began earlier.
pub fn first_divergence<'a, 'job>(
    steps: &'a [Step<'job>],
    stuck: &Stuck<'job>,
) -> Option<&'a Step<'job>> {
    let diverged =
        |step: &&Step<'_>| step.values().any(|call| call.error_kind.is_some()) || !is_done(step);
    let is_symptom = |step: &Step<'_>| {
        let mut waits =
            step.values().filter(|call| call.is_stuck()).flat_map(|call| awaited(call, step));
        waits.any(|peer| stuck.contains_key(&peer) && !step.contains_key(&peer))
    };
    let cycle = match blame(stuck) {
        Blame::Deadlock(ranks) => ranks,
        _ => Vec::new(),
    };
    let in_cycle = |step: &Step<'_>| step.keys().any(|rank| cycle.contains(rank));
    steps.iter().filter(diverged).min_by_key(|step| is_symptom(step) && !in_cycle(step))
}

/// Whether some rank is known to have got past it.
fn is_done(step: &Step<'_>) -> bool {
    step.values().any(|call| call.succeeded() || call.outdated)
}

/// Who is to blame for the waits that never ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Blame {
    Nobody,
    /// Others waited for these ranks, which waited for nobody.
    Ranks(Vec<usize>),
    /// These ranks waited for each other.
    Deadlock(Vec<usize>),
}

pub fn stuck_calls<'job>(steps: &[Step<'job>]) -> Stuck<'job> {
    let mut stuck = BTreeMap::new();
    for step in steps {
        for (&rank, &call) in step {
            if call.is_stuck() {
                stuck.entry(rank).or_insert_with(|| (call, awaited(call, step)));
            }
        }
    }
    stuck
}

fn awaited(call: &Call, step: &Step<'_>) -> Vec<usize> {
    if !call.error_ranks.is_empty() {
        call.error_ranks.iter().filter_map(|&rank| call.in_world(rank)).collect()
    } else if call.seq.is_some() {
        call.members.iter().copied().filter(|rank| !step.contains_key(rank)).collect()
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
    let awaited = |waits: &BTreeMap<_, Vec<usize>>| {
        waits.values().flatten().copied().collect::<BTreeSet<_>>()
    };
    let idle: Vec<_> =
        awaited(&waits).into_iter().filter(|rank| !waits.contains_key(rank)).collect();
    if !idle.is_empty() {
        return Blame::Ranks(idle);
    }
    // Leave out the bystanders, for whom nobody waits.
    loop {
        let (before, needed) = (waits.len(), awaited(&waits));
        waits.retain(|rank, _| needed.contains(rank));
        if waits.len() == before {
            return if before == 0 {
                Blame::Nobody
            } else {
                Blame::Deadlock(waits.into_keys().collect())
            };
        }
    }
}
