//! Large broadcast, all-gather, gather and scatter.

use super::all_to_all::BATCH;
use super::tree::Direction;
use super::{Execution, Scratch, Team, WINDOW, boundaries, even_parts, windows};
use crate::backend::{Buffers, Parts, Pattern};
use crate::base::Result;

/// Parts up to this long go to or from a root through a tree; longer ones go straight.
const TREE_PART: usize = 16 << 10;

impl Execution<'_> {
    /// Broadcasts in three phases: a scatter on the root's machine, a broadcast of each part along
    /// its rail, and an all-gather on each machine.
    pub(super) fn broadcast(&mut self, root: usize, data: &mut [u8]) -> Result<()> {
        let topology = self.topology;
        let local = topology.local();
        let parts = even_parts(data.len(), 1, topology.rails, local.ranks.len());
        let local_root = local.ranks.binary_search(&root).ok();
        if let Some(local_root) = local_root {
            self.scatter_parts(local, local_root, data, &parts)?;
        }
        if let Some(rail) = topology.rail() {
            let part = &mut data[Parts::Uneven(&parts).range(local.me)];
            self.broadcast_in(rail, topology.machine_of(root), part)?;
        }
        self.all_gather_parts(local, data, &parts, local_root)
    }

    /// Broadcasts from the team's member `root` by a scatter and an all-gather, so that no rank
    /// sends more than twice the data.
    fn broadcast_in(&mut self, team: Team<'_>, root: usize, data: &mut [u8]) -> Result<()> {
        if team.ranks.len() == 2 {
            let peer = team.ahead(1);
            return if team.me == root { self.send(peer, data) } else { self.recv(peer, data) };
        }
        let parts = even_parts(data.len(), 1, team.ranks.len(), team.ranks.len());
        self.scatter_parts(team, root, data, &parts)?;
        self.all_gather_parts(team, data, &parts, Some(root))
    }

    /// Gathers every rank's part on every rank: first along the rails, and then within each
    /// machine.
    pub(super) fn all_gather(
        &mut self,
        parts: Parts,
        data: Buffers,
        packed: &mut Scratch,
    ) -> Result<()> {
        let topology = self.topology;
        let out = data.output;
        if let Some(input) = data.input {
            out[parts.range(self.rank)].copy_from_slice(input);
        }
        if topology.machines.len() == self.size {
            let ends = boundaries((0..self.size).map(|rank| parts.range(rank).len()));
            return self.all_gather_parts(topology.everyone(), out, &ends, None);
        }
        // A rail's parts are not next to each other in `out`, so they are packed a window at a
        // time.
        for window in windows(parts.longest(), self.call.piece(WINDOW, self.size)) {
            let piece = |rank| parts.window(rank, window.start, window.len());
            let ends = boundaries(topology.order.iter().map(|&rank| piece(rank).len()));
            let places = Parts::Uneven(&ends);
            let pieces = packed.take(ends[self.size]);
            pieces[places.range(topology.place())].copy_from_slice(&out[piece(self.rank)]);
            self.pass_with_leader(pieces, places, Direction::Gather)?;
            if let Some(rail) = topology.rail() {
                self.all_gather_parts(rail, pieces, &topology.rail_parts(&ends), None)?;
            }
            if topology.local().ranks.len() > 1 {
                let boundaries = topology.local_parts(&ends);
                let pattern = Pattern::AllGather(Parts::Uneven(&boundaries));
                self.run_on_this_machine(pattern, Buffers::in_place(pieces))?;
            }
            for (place, &rank) in topology.order.iter().enumerate() {
                out[piece(rank)].copy_from_slice(&pieces[places.range(place)]);
            }
        }
        Ok(())
    }

    /// Moves the part of each rank that is on no rail to its node leader (`Gather`), or from it
    /// (`Scatter`). The parts of `data` are in the topology's `order`.
    pub(super) fn pass_with_leader(
        &mut self,
        data: &mut [u8],
        places: Parts,
        direction: Direction,
    ) -> Result<()> {
        let topology = self.topology;
        let led_places = topology.leader_places();
        let own_place = topology.place();
        if own_place != led_places.start {
            let leader = topology.order[led_places.start];
            let part = &mut data[places.range(own_place)];
            return match direction {
                Direction::Gather => self.send(leader, part),
                Direction::Scatter => self.recv(leader, part),
            };
        }
        for place in led_places.skip(1) {
            let follower = topology.order[place];
            let part = &mut data[places.range(place)];
            match direction {
                Direction::Gather => self.recv(follower, part)?,
                Direction::Scatter => self.send(follower, part)?,
            }
        }
        Ok(())
    }

    /// If parts of `part_len` bytes are small enough for a tree, returns the boundaries of all
    /// ranks' parts.
    fn tree_parts(&self, part_len: usize) -> Option<Vec<usize>> {
        if part_len > TREE_PART.min(self.call.chunk_limit) || part_len * self.size > WINDOW {
            return None;
        }
        Some(even_parts(self.size, part_len, self.size, self.size))
    }

    /// Gathers every rank's input on `root`: up a tree if the inputs are short, and otherwise
    /// directly.
    pub(super) fn gather(
        &mut self,
        root: usize,
        data: Buffers,
        packed: &mut Scratch,
    ) -> Result<()> {
        let input = data.input.unwrap_or_default();
        let own = Parts::Even(input.len()).range(self.rank);
        if let Some(ends) = self.tree_parts(input.len()) {
            let all = if self.rank == root { data.output } else { packed.take(ends[self.size]) };
            all[own].copy_from_slice(input);
            return self.gather_parts(self.topology.everyone(), root, all, &ends);
        }
        if self.rank != root {
            return self.send(root, input);
        }
        data.output[own].copy_from_slice(input);
        let mut receives: Vec<_> = data.output.chunks_mut(input.len()).enumerate().collect();
        receives.remove(root);
        for batch in receives.chunks_mut(BATCH) {
            self.wire.transfer(&[], batch)?;
        }
        Ok(())
    }

    /// Gives each rank its part of `root`'s input: down a tree if the parts are short, and
    /// otherwise directly.
    pub(super) fn scatter(
        &mut self,
        root: usize,
        data: Buffers,
        packed: &mut Scratch,
    ) -> Result<()> {
        let input = data.input.unwrap_or_default();
        let out = data.output;
        let own = Parts::Even(out.len()).range(self.rank);
        if let Some(ends) = self.tree_parts(out.len()) {
            let all = packed.take(ends[self.size]);
            all[..input.len()].copy_from_slice(input);
            self.scatter_parts(self.topology.everyone(), root, all, &ends)?;
            out.copy_from_slice(&all[own]);
            return Ok(());
        }
        if self.rank != root {
            return self.recv(root, out);
        }
        out.copy_from_slice(&input[own]);
        let mut sends: Vec<_> = input.chunks(out.len()).enumerate().collect();
        sends.remove(root);
        for batch in sends.chunks(BATCH) {
            self.wire.transfer(batch, &mut [])?;
        }
        Ok(())
    }
}
