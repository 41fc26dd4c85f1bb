//! Builds the errors that name the ranks at fault when a wait fails.

use super::awaited::Awaited;
use super::peer::ExitReason;
use crate::base::{Error, ErrorKind, RankList, group_ranks};

/// Keeps only the losses that are nearest to the first fault. A rank that has left only because it
/// lost another rank is not to blame.
pub fn retain_fewest_hops(lost: &mut Vec<(usize, ExitReason)>) {
    let fewest_hops = lost.iter().map(|(_, reason)| reason.hops).min();
    lost.retain(|(_, reason)| Some(reason.hops) == fewest_hops);
}

/// A `PeerLost` error that names the `gone` ranks, and gives the reason that is nearest to the
/// first fault. A rank that left because other ranks were killed is replaced by those ranks.
pub fn peer_lost(gone: Vec<(usize, ExitReason)>) -> Error {
    let mut lost = Vec::new();
    for (rank, reason) in gone {
        if reason.culprits.is_empty() {
            lost.push((rank, reason));
        } else {
            lost.extend(reason.culprits);
        }
    }
    lost.sort_by_key(|(rank, _)| *rank);
    lost.dedup_by_key(|(rank, _)| *rank);
    let ranks: Vec<usize> = lost.iter().map(|(rank, _)| *rank).collect();
    let mut hops = 1;
    let mut why = String::new();
    if let Some((rank, nearest)) = lost.iter().min_by_key(|(_, reason)| reason.hops) {
        hops = nearest.hops.saturating_add(1);
        why = nearest.reason.clone();
        if ranks.len() > 1 {
            why = format!("rank {rank}: {why}");
        }
    }
    let cause = format!("lost {} ({why})", RankList(&ranks));
    Error::new(ErrorKind::PeerLost, cause).with_ranks(ranks).with_hops(hops)
}

/// A `Timeout` that names the missing ranks, grouped by what they are doing.
pub(crate) fn blame(awaited: &mut dyn Awaited) -> Error {
    let mut missing = awaited.missing();
    missing.sort_by_key(|missing| missing.rank);
    missing.dedup_by_key(|missing| missing.rank);
    let ranks: Vec<usize> = missing.iter().map(|missing| missing.rank).collect();
    let mut groups = group_ranks(missing.into_iter().map(|missing| (missing.rank, missing.doing)));
    groups.sort_by(|(_, a), (_, b)| a.cmp(b));
    let mut phrases = Vec::new();
    for (ranks, doing) in groups {
        let ranks = RankList(&ranks);
        let mut phrase = format!("{ranks} {} not arrived", ranks.agree("has", "have"));
        if let Some(doing) = doing {
            phrase += &format!(" ({} {doing})", ranks.agree("it is", "they are"));
        }
        phrases.push(phrase);
    }
    let cause = if phrases.is_empty() { awaited.stall() } else { phrases.join("; ") };
    let error = Error::new(ErrorKind::Timeout, cause).with_ranks(ranks);
    match awaited.note() {
        Some(note) => error.with_note(note),
        None => error,
    }
}

/// If the ranks that `error` names have other numbers in the world, as after a split, adds a note
/// that gives their world ranks.
pub(crate) fn locate(error: Error, world_ranks: &[usize]) -> Error {
    let world: Vec<usize> =
        error.ranks().iter().filter_map(|&rank| world_ranks.get(rank)).copied().collect();
    if world == error.ranks() {
        return error;
    }
    let here = RankList(error.ranks());
    let world = RankList(&world);
    let note = format!("{here} of this group {} {world} of the world", here.agree("is", "are"));
    error.with_note(note)
}
