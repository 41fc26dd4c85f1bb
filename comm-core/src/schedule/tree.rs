//! Scatter and gather in ⌈log₂ n⌉ steps. In a scatter, a rank that holds a range of parts sends
//! half of them to another rank, and both go on in the same way. A gather takes those steps
//! backwards.

use std::ops::Range;

use super::{Execution, Team};
use crate::base::Result;

/// Which way parts move between one rank and several.
#[derive(Clone, Copy)]
pub(super) enum Direction {
    /// From the one rank to the others.
    Scatter,
    /// From the others to the one rank.
    Gather,
}

/// One of this rank's edges in the tree.
struct Edge {
    peer: usize,
    /// The bytes that cross the edge.
    bytes: Range<usize>,
    /// True if the peer is this rank's child, and false if the peer is this rank's parent.
    leads_to_child: bool,
}

/// Returns this rank's edges, in the order in which a scatter from the member `root` uses them.
fn edges(team: Team<'_>, root: usize, boundaries: &[usize]) -> Vec<Edge> {
    let mut edges = Vec::new();
    // `held` is a range of members that includes this rank, and `holder` has their parts.
    let mut held = 0..team.ranks.len();
    let mut holder = root;
    while held.len() > 1 {
        // The holder keeps the half that it is in, and gives the other half to that half's first
        // member.
        let middle = held.start + held.len() / 2;
        let low = held.start..middle;
        let high = middle..held.end;
        let (kept, given) = if holder < middle { (low, high) } else { (high, low) };
        let taker = given.start;
        let bytes = boundaries[given.start]..boundaries[given.end];
        if team.me == holder {
            edges.push(Edge { peer: team.ranks[taker], bytes, leads_to_child: true });
        } else if team.me == taker {
            edges.push(Edge { peer: team.ranks[holder], bytes, leads_to_child: false });
        }
        if kept.contains(&team.me) {
            held = kept;
        } else {
            held = given;
            holder = taker;
        }
    }
    edges
}

impl Execution<'_> {
    /// Gives each member of the team its part of `data`, from the member `root`.
    pub(super) fn scatter_parts(
        &mut self,
        team: Team<'_>,
        root: usize,
        data: &mut [u8],
        boundaries: &[usize],
    ) -> Result<()> {
        for edge in edges(team, root, boundaries) {
            if edge.leads_to_child {
                self.send(edge.peer, &data[edge.bytes])?;
            } else {
                self.recv(edge.peer, &mut data[edge.bytes])?;
            }
        }
        Ok(())
    }

    /// Gathers each member's part of `data` on the member `root`.
    pub(super) fn gather_parts(
        &mut self,
        team: Team<'_>,
        root: usize,
        data: &mut [u8],
        boundaries: &[usize],
    ) -> Result<()> {
        for edge in edges(team, root, boundaries).into_iter().rev() {
            if edge.leads_to_child {
                self.recv(edge.peer, &mut data[edge.bytes])?;
            } else {
                self.send(edge.peer, &data[edge.bytes])?;
            }
        }
        Ok(())
    }
}
