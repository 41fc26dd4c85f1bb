//! Puts a job's analysis into words. All ranks are numbered as in the world.

use std::time::Duration;

use comm_core::base::{RankList, group_ranks};

use super::analysis::{self, Blame, Stuck};
use super::file::{Call, RankTrace};
use super::job::{Job, Matched};
use super::slowest::{self, Lateness};

/// The most errors that the report lists. Each rank words its error differently, and a job may have
/// thousands.
const MAX_ERRORS: usize = 10;

/// The report, as paragraphs with an empty line between them.
pub fn lines(job: &Job) -> Vec<String> {
    let all = job.matched_calls();
    let stuck = analysis::stuck_calls(&all);
    let blame = analysis::blame(&stuck);
    let first = analysis::first_divergence(&all, &stuck, &blame.deadlocked);
    let failures = failures(job, first);

    let mut paragraphs = vec![files(job)];
    paragraphs.push(match first {
        Some(calls) => divergence(job, calls),
        None if !failures.is_empty() => vec!["The job failed, but not in a recorded call.".into()],
        None if job.is_complete() => vec!["No divergence: every recorded call succeeded.".into()],
        None => {
            vec!["Inconclusive: no recorded call failed, but the traces are incomplete.".into()]
        }
    });
    if !failures.is_empty() {
        paragraphs.push([vec!["Failures:".into()], failures].concat());
    }
    let seen = job.ranks.iter().map(|(&rank, trace)| (rank, last_seen(job, rank, trace, &stuck)));
    paragraphs.push([vec!["Last seen:".into()], by_rank(seen)].concat());
    let mut conclusion = Vec::from_iter(culprits(job, &stuck, &blame));
    conclusion.push(slowest(job, &all));
    paragraphs.push(conclusion);
    paragraphs.join(&String::new())
}

/// Which ranks have traces, and what is wrong with them.
fn files(job: &Job) -> Vec<String> {
    const MISSING: &str = "A rank that is killed before any warning or error writes no file.";
    const STALE: &str = "The rank was killed or is still running, and may have gone on since.";
    let mut lines = vec![format!("Traces of {} of {} ranks.", job.ranks.len(), job.size)];
    lines.extend(job.problems.iter().map(|problem| format!("  {problem}")));
    let missing = (0..job.size).filter(|rank| !job.ranks.contains_key(rank));
    lines.extend(by_rank(missing.map(|rank| (rank, format!("no trace. {MISSING}")))));
    let stale = job.ranks.iter().filter(|(_, trace)| trace.header.is_stale());
    lines.extend(by_rank(stale.map(|(&rank, RankTrace { header, .. })| {
        (rank, format!("stale trace, written on {} and not at exit. {STALE}", header.reason))
    })));
    lines
}

/// Says which call `rank` was in, or had last made, when it wrote its trace.
fn last_seen(job: &Job, rank: usize, trace: &RankTrace, stuck: &Stuck<'_>) -> String {
    let written = format!("(written on {})", trace.header.reason);
    let (call, how) = match (stuck.get(&rank), trace.calls.last()) {
        (Some((call, _)), _) => (*call, "in"),
        (None, Some(call)) if !call.outdated => (call, "after"),
        (None, Some(call)) if trace.header.is_stale() => (call, "went on from"),
        (None, Some(call)) => (call, "in"),
        (None, None) => return format!("before any call {written}"),
    };
    let place = place(job, call).map(|place| format!(", {place}")).unwrap_or_default();
    format!("{how} {}{place} {written}", name_and_peers(call))
}

/// Names the ranks that held the job up, or that were deadlocked, if there are any.
fn culprits(job: &Job, stuck: &Stuck<'_>, blame: &Blame) -> Option<String> {
    // A rank gets out of a real deadlock only by a timeout, or by being killed. A rank that exited
    // successfully was not deadlocked, and has merely left a nonblocking send or receive unmatched.
    let left_behind = |rank: &usize| {
        let (Some(trace), Some((call, _))) = (job.ranks.get(rank), stuck.get(rank)) else {
            return false;
        };
        let has_exited_well = trace.header.exit.as_deref() == Some("success");
        has_exited_well && call.started && !call.failed_with("Timeout")
    };
    match (&blame.missing[..], &blame.deadlocked[..]) {
        ([], []) => None,
        ([], ranks) if ranks.iter().all(left_behind) => Some(format!(
            "Unmatched: {} exited with started messages that nothing matched.",
            RankList(ranks)
        )),
        ([], ranks) => Some(format!("Deadlock: {} wait for each other.", RankList(ranks))),
        (ranks, _) => Some(format!("Held up by {}: the waits lead there.", RankList(ranks))),
    }
}

fn slowest(job: &Job, all: &[Matched<'_>]) -> String {
    let Some((rank, Lateness { nanos, times_last, collectives })) = slowest::find(job, all) else {
        return "Slowest: unknown, as no two traces share a collective that succeeded.".into();
    };
    let late = Duration::from_nanos(nanos);
    let share = format!("{times_last} of {collectives} collectives");
    format!("Slowest: rank {rank}, last into {share} and {late:.1?} late in all.")
}

/// Describes the first call that went wrong, and what each rank of its group did there.
fn divergence(job: &Job, calls: &Matched<'_>) -> Vec<String> {
    let Some(any) = calls.values().next() else { return Vec::new() };
    let place = place(job, any).unwrap_or_else(|| "a point-to-point call".into());
    let mut lines = vec![format!("First divergence: {place}")];
    let mut states: Vec<_> = calls.iter().map(|(&rank, call)| (rank, describe(call))).collect();
    // Every member should have a record of a collective, but a message concerns only its own rank.
    let expected = if any.seq.is_some() { &any.members[..] } else { &[] };
    for &rank in expected.iter().filter(|rank| !calls.contains_key(rank)) {
        let later = |call: &Call| call.group == any.group && call.seq > any.seq;
        let state = match job.ranks.get(&rank) {
            None => "no trace",
            Some(trace) if trace.calls.iter().any(later) => "its record of this call is gone",
            Some(trace) if !trace.whole => "not in what is left of its trace",
            Some(trace) if trace.header.is_stale() => "not in its stale trace",
            Some(_) => "had not made the call",
        };
        states.push((rank, state.into()));
    }
    lines.extend(by_rank(states));
    // Only the error that came first is shown.
    let errors =
        calls.iter().filter_map(|(rank, call)| Some((call.end_ns, rank, call.error.as_ref()?)));
    if let Some((_, rank, error)) = errors.min() {
        let counting = if is_world(job, any) { "" } else { " (counting ranks within the group)" };
        lines.push(format!("  Rank {rank}'s error{counting}: {error}"));
    }
    lines
}

/// Lists the ranks that exited with a failure, and the errors that ended a communicator. An error
/// is left out if it is a lost peer, or belongs to `first`, the call that diverged first.
fn failures(job: &Job, first: Option<&Matched<'_>>) -> Vec<String> {
    let is_failure = |exit: &String| exit != "success";
    let failed = job.ranks.iter().filter(|(_, it)| it.header.exit.as_ref().is_some_and(is_failure));
    let mut lines = by_rank(failed.map(|(&rank, _)| (rank, "exited with a failure".into())));
    let mut unexplained = Vec::new();
    for (&rank, trace) in &job.ranks {
        let Some(error) = &trace.header.error else { continue };
        let has_this_error = |call: &Call| call.error.as_ref() == Some(error);
        // A lost peer is only a consequence, and "Last seen" shows the call that it ended.
        let is_lost_peer =
            trace.calls.iter().any(|call| call.failed_with("PeerLost") && has_this_error(call));
        let is_in_first =
            first.and_then(|calls| calls.get(&rank)).is_some_and(|call| has_this_error(call));
        if !is_lost_peer && !is_in_first {
            unexplained.push((rank, format!("a communicator ended: {error}")));
        }
    }
    let errors = by_rank(unexplained);
    let more = errors.len().saturating_sub(MAX_ERRORS);
    lines.extend(errors.into_iter().take(MAX_ERRORS));
    if more > 0 {
        lines.push(format!("  and {more} more, in the `error` of each file's header"));
    }
    lines
}

/// Returns true if `call` was made on the world, whose group id is all zeros.
fn is_world(job: &Job, call: &Call) -> bool {
    call.members.len() == job.size && call.group.bytes().all(|digit| digit == b'0')
}

/// Says which collective of which group `call` is. Returns `None` for a message.
fn place(job: &Job, call: &Call) -> Option<String> {
    let seq = call.seq?;
    let mut members = call.members.to_vec();
    members.sort_unstable();
    let group = if is_world(job, call) {
        "the world".into()
    } else {
        format!("group {} ({})", call.group, RankList(&members))
    };
    Some(format!("collective {seq} of {group}"))
}

fn name_and_peers(call: &Call) -> String {
    let mut text = call.name();
    for (word, peer) in [("from", call.src), ("to", call.dst), ("with root at", call.root)] {
        if let Some(rank) = peer.and_then(|peer| call.in_world(peer)) {
            text += &format!(" {word} rank {rank}");
        }
    }
    text
}

fn describe(call: &Call) -> String {
    let mut parts = vec![name_and_peers(call)];
    if let Some(count) = call.count
        && let Some(dtype) = &call.dtype
    {
        parts.push(format!("{count} x {dtype}"));
    }
    if let Some(op) = &call.op {
        parts.push(op.clone());
    }
    let outcome = match &call.error_kind {
        Some(kind) => kind,
        None if call.succeeded() => "done",
        None if call.outdated => "running when its trace was written",
        None => "still waiting",
    };
    format!("{}: {outcome}", parts.join(", "))
}

/// One line for each distinct text, so that a thousand ranks in one state take one line.
fn by_rank(states: impl IntoIterator<Item = (usize, String)>) -> Vec<String> {
    let groups = group_ranks(states);
    groups.iter().map(|(ranks, state)| format!("  {}: {state}", RankList(ranks))).collect()
}
