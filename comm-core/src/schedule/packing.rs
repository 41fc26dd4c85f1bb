//! One window of an all-gather or a reduce-scatter, packed so that each rail's pieces lie together.
//!
//! The caller's buffer has a *part* for each rank. A *window* is a range of offsets within a part,
//! and a rank's *piece* is the bytes of its part that fall in the window.

use std::ops::Range;

use super::tree::Direction;
use super::{Execution, Topology, boundaries};
use crate::backend::Parts;
use crate::base::Result;

/// The layout of a scratch buffer that holds one window: a piece of every rank's part, in the
/// topology's `order`.
pub(super) struct Packing<'a> {
    topology: &'a Topology,
    parts: Parts<'a>,
    /// The range of offsets that is taken from each rank's part.
    pub window: Range<usize>,
    /// The boundaries of the packed pieces.
    pub ends: Vec<usize>,
}

impl<'a> Packing<'a> {
    /// Lays out the pieces of one `window` of `parts`. A packed piece is `growth` times as long as
    /// the piece in the caller's buffer. `growth` is 1 unless narrow floats are widened to f32.
    pub fn new(
        topology: &'a Topology,
        parts: Parts<'a>,
        window: Range<usize>,
        growth: usize,
    ) -> Self {
        let len_of = |&rank: &usize| parts.window(rank, window.start, window.len()).len() * growth;
        let ends = boundaries(topology.order.iter().map(len_of));
        Self { topology, parts, window, ends }
    }

    /// The length of all packed pieces together.
    pub fn len(&self) -> usize {
        self.ends[self.topology.order.len()]
    }

    /// The packed pieces as parts. They are indexed by place in the topology's `order`, not by
    /// rank.
    pub fn places(&self) -> Parts<'_> {
        Parts::Uneven(&self.ends)
    }

    /// The range of `rank`'s piece in the caller's buffer.
    pub fn piece(&self, rank: usize) -> Range<usize> {
        self.parts.window(rank, self.window.start, self.window.len())
    }

    /// For each piece, its range in the caller's buffer and its range among the packed ones.
    pub fn pieces(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let ranks = self.topology.order.iter().enumerate();
        ranks.map(|(place, &rank)| (self.piece(rank), self.places().range(place)))
    }
}

impl Execution<'_> {
    /// Moves parts between a node leader and the ranks that it leads. Those ranks are on no rail,
    /// so the leader uses the network for them (see `topology`).
    ///
    /// With `Gather`, each such rank sends its part of `data` to its leader. With `Scatter`, it
    /// receives its part. `places` gives the parts, in the topology's `order`.
    pub(super) fn pass_with_leader(
        &mut self,
        data: &mut [u8],
        places: Parts,
        direction: Direction,
    ) -> Result<()> {
        let topology = self.topology;
        let led_places = topology.leader_places();
        let own_place = topology.place();
        let is_leader = own_place == led_places.start;
        if !is_leader {
            let leader = topology.order[led_places.start];
            let part = &mut data[places.range(own_place)];
            return match direction {
                Direction::Gather => self.send(leader, part),
                Direction::Scatter => self.recv(leader, part),
            };
        }
        // This rank is a leader, and its followers have the places after its own.
        for place in own_place + 1..led_places.end {
            let follower = topology.order[place];
            let part = &mut data[places.range(place)];
            match direction {
                Direction::Gather => self.recv(follower, part)?,
                Direction::Scatter => self.send(follower, part)?,
            }
        }
        Ok(())
    }
}
