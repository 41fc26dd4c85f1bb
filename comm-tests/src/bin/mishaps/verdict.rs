//! What must be seen of a job after its mishap.

use std::time::{Duration, UNIX_EPOCH};

use crate::job::Record;
use crate::{Arguments, Mishap, Trial};

const KILL_IS_KNOWN_WITHIN: Duration = Duration::from_secs(1);

/// One rank's line about its error.
struct Failure<'a> {
    at: Duration,
    kind: &'a str,
    /// As in `[1, 2]`, without the brackets.
    ranks: &'a str,
    text: &'a str,
}

fn failure_of(rank: usize, output: &str) -> Option<Failure<'_>> {
    let (_, line) = output.split_once(&format!("rank {rank} failed at "))?;
    let (at, rest) = line.lines().next()?.split_once(" with ")?;
    let (kind, rest) = rest.split_once(" [")?;
    let (ranks, text) = rest.split_once("]: ")?;
    Some(Failure { at: Duration::from_millis(at.parse().ok()?), kind, ranks, text })
}

/// For a kill, it returns how long the last survivor took to know. An MPI launcher may end the job as it
/// likes, so under one only the values count.
pub fn judge(
    trial: &Trial,
    record: &Record,
    arguments: &Arguments,
) -> Result<Option<Duration>, String> {
    let struck_at = record.struck_at.ok_or("the job did not start")?;
    if record.output.contains("WRONG") {
        return Err("a value was wrong".into());
    }
    if arguments.launcher.is_some() {
        return Ok(None);
    }
    let struck_at = struck_at.duration_since(UNIX_EPOCH).unwrap_or_default();
    let is_kill = matches!(trial.mishap, Mishap::Kill | Mishap::KillUnseen);
    let victim = trial.victim.to_string();
    let mut longest = Duration::ZERO;
    for rank in (0..trial.ranks).filter(|&rank| !is_kill || rank != trial.victim) {
        if record.statuses[rank].and_then(|status| status.code()) != Some(1) {
            return Err(format!("rank {rank} has ended with {:?}", record.statuses[rank]));
        }
        let failure =
            failure_of(rank, &record.output).ok_or(format!("rank {rank} gave no error"))?;
        let is_named = matches!(failure.kind, "PeerLost" | "Timeout") && !failure.ranks.is_empty();
        let is_right = match trial.mishap {
            Mishap::Kill | Mishap::KillUnseen => {
                failure.kind == "PeerLost" && failure.ranks == victim
            }
            // A message names only the peer that it waits for, and a loss quotes the first timeout.
            Mishap::Stop if rank != trial.victim && !trial.arguments.contains("--ring") => {
                is_named && failure.text.contains(&format!("rank {victim} has not arrived"))
            }
            _ => is_named,
        };
        if !is_right {
            return Err(format!("rank {rank} does not name the right rank"));
        }
        longest = longest.max(failure.at.saturating_sub(struck_at));
    }
    if is_kill && !arguments.untimed && longest > KILL_IS_KNOWN_WITHIN {
        return Err(format!("a survivor knew only after {longest:?}"));
    }
    Ok(is_kill.then_some(longest))
}
