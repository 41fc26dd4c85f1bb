//! Puts a job's analysis into words. All ranks are numbered as in the world.

use std::time::Duration;

use comm_core::base::{RankList, group_ranks};

use super::analysis::{self, Blame};
use super::file::Call;
use super::job::{Job, Step};

/// Each rank words its error differently, and a job may have thousands.
const MAX_ERRORS: usize = 10;

pub fn lines(job: &Job) -> Vec<String> {
    let steps = job.steps();
    let stuck = analysis::stuck_calls(&steps);
    let mut lines = vec![format!("Traces of {} of {} ranks.", job.ranks.len(), job.size)];
    lines.extend(job.problems.iter().map(|problem| format!("  {problem}")));
    let missing = job.missing();
    if !missing.is_empty() {
        let ranks = RankList(&missing);
        lines.push(format!(
            "  {ranks}: no trace. A rank that is killed before any warning or error writes no file."
        ));
    }

    let stale = job.ranks.iter().filter(|(_, trace)| trace.header.is_stale());
    lines.extend(by_rank(stale.map(|(&rank, trace)| {
        let reason = &trace.header.reason;
        let meaning = "The rank was killed or is still running, and may have gone on since.";
        (rank, format!("stale trace, written on {reason} and not at exit. {meaning}"))
    })));

    lines.push(String::new());
    let first = analysis::first_divergence(&steps, &stuck);
    let failures = failures(job, first);
    match first {
        Some(step) => lines.extend(divergence(job, step)),
        None if !failures.is_empty() => {
            lines.push("The job failed, but not in a recorded call.".into())
        }
        None if job.is_complete() => {
            lines.push("No divergence: every recorded call succeeded.".into())
        }
        None => lines
            .push("Inconclusive: no recorded call failed, but the traces are incomplete.".into()),
    }
    if !failures.is_empty() {
        lines.extend([String::new(), "Failures:".into()]);
        lines.extend(failures);
    }

    lines.extend([String::new(), "Last seen:".into()]);
    lines.extend(by_rank(job.ranks.iter().map(|(&rank, trace)| {
        let (call, how) = match (stuck.get(&rank), trace.calls.last()) {
            (Some((call, _)), _) => (*call, "in"),
            (None, Some(call)) if call.outdated => {
                (call, if trace.header.is_stale() { "went on from" } else { "in" })
            }
            (None, Some(call)) => (call, "after"),
            (None, None) => {
                return (rank, format!("before any call (written on {})", trace.header.reason));
            }
        };
        let place = place(job, call).map(|place| format!(", {place}")).unwrap_or_default();
        (
            rank,
            format!(
                "{how} {}{}{place} (written on {})",
                call.name(),
                peers(call),
                trace.header.reason
            ),
        )
    })));

    lines.push(String::new());
    match analysis::blame(&stuck) {
        Blame::Nobody => {}
        Blame::Ranks(ranks) => {
            lines.push(format!("Held up by {}: the waits lead there.", RankList(&ranks)))
        }
        Blame::Deadlock(ranks) => {
            lines.push(format!("Deadlock: {} wait for each other.", RankList(&ranks)))
        }
    }
    lines.push(match super::slowest::slowest(job, &steps) {
        Some((rank, late)) => format!(
            "Slowest: rank {rank}, last into {} of {} collectives and {:.1?} late in all.",
            late.times_last,
            late.collectives,
            Duration::from_nanos(late.nanos),
        ),
        None => "Slowest: unknown, as no two traces share a collective that succeeded.".into(),
    });
    lines
}

fn divergence(job: &Job, step: &Step<'_>) -> Vec<String> {
    let Some(any) = step.values().next() else { return Vec::new() };
    let place = place(job, any).unwrap_or_else(|| "a point-to-point call".into());
    let mut lines = vec![format!("First divergence: {place}")];
    let mut states: Vec<_> = step.iter().map(|(&rank, call)| (rank, describe(call))).collect();
    for &rank in any.members.iter().filter(|rank| any.seq.is_some() && !step.contains_key(rank)) {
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
    let errors =
        step.iter().filter_map(|(rank, call)| Some((call.end_ns, rank, call.error.as_ref()?)));
    if let Some((_, rank, error)) = errors.min() {
        let counting = if is_world(job, any) { "" } else { " (counting ranks within the group)" };
        lines.push(format!("  Rank {rank}'s error{counting}: {error}"));
    }
    lines
}

/// The ranks that exited with a failure, and the fatal errors that `first` does not explain.
fn failures(job: &Job, first: Option<&Step<'_>>) -> Vec<String> {
    let failed = job.ranks.iter().filter(|(_, trace)| trace.header.exited_with_failure());
    let mut lines = by_rank(failed.map(|(&rank, _)| (rank, "exited with a failure".into())));
    let errors = by_rank(job.ranks.iter().filter_map(|(rank, trace)| {
        let error = trace.header.error.as_ref()?;
        // A lost peer is a consequence, of which "Last seen" tells.
        let lost_peer = trace.calls.iter().filter(|call| call.failed_with("PeerLost"));
        let mut explained = lost_peer.chain(first.and_then(|step| step.get(rank).copied()));
        let is_new = !explained.any(|call| call.error.as_ref() == Some(error));
        is_new.then(|| (*rank, format!("a communicator ended: {error}")))
    }));
    let more = errors.len().saturating_sub(MAX_ERRORS);
    lines.extend(errors.into_iter().take(MAX_ERRORS));
    lines.extend(
        (more > 0).then(|| format!("  and {more} more, in the `error` of each file's header")),
    );
    lines
}

fn is_world(job: &Job, call: &Call) -> bool {
    call.members.len() == job.size && call.group.bytes().all(|digit| digit == b'0')
}

/// Which collective of which group this is.
fn place(job: &Job, call: &Call) -> Option<String> {
    let mut members = call.members.to_vec();
    members.sort_unstable();
    let group = if is_world(job, call) {
        "the world".into()
    } else {
        format!("group {} ({})", call.group, RankList(&members))
    };
    Some(format!("collective {} of {group}", call.seq?))
}

fn peers(call: &Call) -> String {
    let peer =
        |(word, rank): (_, Option<usize>)| Some(format!(" {word} rank {}", call.in_world(rank?)?));
    [("from", call.src), ("to", call.dst), ("with root at", call.root)]
        .into_iter()
        .filter_map(peer)
        .collect()
}

fn describe(call: &Call) -> String {
    let elements =
        call.count.zip(call.dtype.as_ref()).map(|(count, dtype)| format!(", {count} x {dtype}"));
    let op = call.op.as_ref().map(|op| format!(", {op}"));
    let outcome = call.error_kind.as_deref().unwrap_or(if call.succeeded() {
        "done"
    } else if call.outdated {
        "running when its trace was written"
    } else {
        "still waiting"
    });
    format!(
        "{}{}{}{}: {outcome}",
        call.name(),
        peers(call),
        elements.unwrap_or_default(),
        op.unwrap_or_default()
    )
}

/// One line for each distinct text, so that a thousand ranks in one state take one line.
fn by_rank(states: impl IntoIterator<Item = (usize, String)>) -> Vec<String> {
    let groups = group_ranks(states);
    groups.iter().map(|(ranks, state)| format!("  {}: {state}", RankList(ranks))).collect()
}
