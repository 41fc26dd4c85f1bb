//! Scatter and gather in ⌈log₂ n⌉ steps: a rank that holds a range of parts sends half of it on.

use std::ops::Range;

use super::{Execution, Team};
use crate::base::Result;

/// This rank's transfers in a scatter, in order: the peer, the bytes, and whether this rank sends.
fn edges(team: Team<'_>, root: usize, boundaries: &[usize]) -> Vec<(usize, Range<usize>, bool)> {
    let (mut held, mut holder, mut edges) = (0..team.ranks.len(), root, Vec::new());
    while held.len() > 1 {
        let middle = held.start + held.len() / 2;
        let (low, high) = (held.start..middle, middle..held.end);
        let (kept, given) = if holder < middle { (low, high) } else { (high, low) };
        let (taker, bytes) = (given.start, boundaries[given.start]..boundaries[given.end]);
        if team.me == holder {
            edges.push((team.ranks[taker], bytes, true));
        } else if team.me == taker {
            edges.push((team.ranks[holder], bytes, false));
        }
        (held, holder) = if kept.contains(&team.me) { (kept, holder) } else { (given, taker) };
    }
    edges
}

impl Execution<'_> {
    /// Scatters the parts of `data` from the team's member `root` (`outward`), or gathers them there.
    pub(super) fn pass_parts(
        &mut self,
        (team, root): (Team<'_>, usize),
        data: &mut [u8],
        boundaries: &[usize],
        outward: bool,
    ) -> Result<()> {
        let mut edges = edges(team, root, boundaries);
        if !outward {
            edges.reverse();
        }
        let pass = |(peer, bytes, sends)| self.pass(peer, &mut data[bytes], sends == outward);
        edges.into_iter().try_for_each(pass)
    }

    pub(super) fn pass(&mut self, peer: usize, bytes: &mut [u8], outgoing: bool) -> Result<()> {
        match outgoing {
            true => self.wire.transfer(&[(peer, bytes)], &mut []),
            false => self.wire.transfer(&[], &mut [(peer, bytes)]),
        }
    }
}
