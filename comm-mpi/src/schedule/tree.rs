//! Scatter and gather in ⌈log₂ n⌉ steps: whoever holds a range of parts hands half of it on.

use std::ops::Range;

use comm_core::Result;

use super::{Run, Team};

/// One hand-over in a scatter that involves this rank.
struct Edge {
    peer: usize,
    bytes: Range<usize>,
    outgoing: bool,
}

fn edges(team: Team<'_>, root: usize, boundaries: &[usize]) -> Vec<Edge> {
    let (mut held, mut holder, mut edges) = (0..team.ranks.len(), root, Vec::new());
    while held.len() > 1 {
        let middle = held.start + held.len() / 2;
        let (low, high) = (held.start..middle, middle..held.end);
        let (kept, given) = if holder < middle { (low, high) } else { (high, low) };
        let (taker, bytes) = (given.start, boundaries[given.start]..boundaries[given.end]);
        if team.me == holder || team.me == taker {
            let outgoing = team.me == holder;
            edges.push(Edge {
                peer: team.ranks[if outgoing { taker } else { holder }],
                bytes,
                outgoing,
            });
        }
        (held, holder) = if kept.contains(&team.me) { (kept, holder) } else { (given, taker) };
    }
    edges
}

impl Run<'_> {
    /// Brings each rank's part of `data` to it from the team's member `root`.
    pub(super) fn scatter_parts(
        &mut self,
        team: Team<'_>,
        root: usize,
        data: &mut [u8],
        boundaries: &[usize],
    ) -> Result<()> {
        let mut edges = edges(team, root, boundaries).into_iter();
        edges.try_for_each(|edge| self.pass(edge.peer, &mut data[edge.bytes], edge.outgoing))
    }

    /// Brings each rank's part of `data` from it to the team's member `root`.
    pub(super) fn gather_parts(
        &mut self,
        team: Team<'_>,
        root: usize,
        data: &mut [u8],
        boundaries: &[usize],
    ) -> Result<()> {
        let mut edges = edges(team, root, boundaries).into_iter().rev();
        edges.try_for_each(|edge| self.pass(edge.peer, &mut data[edge.bytes], !edge.outgoing))
    }

    pub(super) fn pass(&mut self, peer: usize, bytes: &mut [u8], outgoing: bool) -> Result<()> {
        match outgoing {
            true => self.wire.transfer(&[(peer, bytes)], &mut []),
            false => self.wire.transfer(&[], &mut [(peer, bytes)]),
        }
    }
}
