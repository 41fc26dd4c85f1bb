//! Large broadcast, all-gather, gather and scatter.

use std::iter::once;

use super::all_to_all::BATCH;
use super::packing::Packing;
use super::tree::Direction;
use super::{Execution, Scratch, Stages, Team, WINDOW, boundaries, even_parts, windows};
use crate::backend::{Buffers, Parts, Pattern};
use crate::base::Result;

/// Parts up to this long go to or from a root through a tree; longer ones go straight.
const TREE_PART: usize = 16 << 10;

impl Execution<'_> {
    /// Broadcasts in three phases: a scatter on the root's machine, a broadcast of each part along
    /// its rail, and an all-gather on each machine. Rail `i` is the `i`th rank of every machine.
    pub(super) fn broadcast(&mut self, root: usize, data: &mut [u8]) -> Result<()> {
        let topology = self.topology;
        let local = topology.local();
        let parts = even_parts(data.len(), 1, topology.rails, local.ranks.len());
        let local_root = local.index_of(root);
        if let Some(local_root) = local_root {
            self.scatter_parts(local, local_root, data, &parts)?;
        }
        if let Some(rail) = topology.rail() {
            let part = &mut data[Parts::Uneven(&parts).range(local.me)];
            self.broadcast_in(rail, topology.machine_of(root), part)?;
        }
        self.all_gather_parts(local, data, &parts, local_root, &mut [])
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
        self.all_gather_parts(team, data, &parts, Some(root), &mut [])
    }

    /// Gathers every rank's part on every rank.
    pub(super) fn all_gather(
        &mut self,
        parts: Parts,
        data: Buffers,
        stages: &mut Stages,
    ) -> Result<()> {
        let out = data.output;
        if let Some(input) = data.input {
            out[parts.range(self.rank)].copy_from_slice(input);
        }
        if !self.topology.has_one_rank_per_machine() {
            return self.all_gather_by_levels(parts, out, stages);
        }
        let ends = boundaries((0..self.size).map(|rank| parts.range(rank).len()));
        self.all_gather_parts(self.topology.everyone(), out, &ends, None, &mut [])
    }

    /// Gathers along the rails and then within machines, as a pipeline of two stages. While the
    /// `current` window crosses the network, each machine all-gathers the `previous` window among
    /// its ranks. Rail `i` is the `i`th rank of every machine.
    fn all_gather_by_levels(
        &mut self,
        parts: Parts,
        out: &mut [u8],
        stages: &mut Stages,
    ) -> Result<()> {
        let topology = self.topology;
        let mut previous = Packing::new(topology, parts, 0..0, 1);
        // An empty window at the end drains the pipeline.
        for window in windows(parts.longest(), self.call.piece(WINDOW, self.size)).chain(once(0..0))
        {
            let current = Packing::new(topology, parts, window, 1);
            let [previous_pieces, current_pieces] = &mut stages.parts;
            let previous_pieces = previous_pieces.take(previous.len());
            let current_pieces = current_pieces.take(current.len());
            // Put this rank's piece of `current` in place. A rank on no rail does not use the
            // network itself, so it hands its piece to its node leader, which does.
            let own_place = current.places().range(topology.place());
            current_pieces[own_place].copy_from_slice(&out[current.piece(self.rank)]);
            self.pass_with_leader(current_pieces, current.places(), Direction::Gather)?;

            // List the all-gather of `previous` within this machine. It runs while `current` is
            // gathered along the rail, or on its own if this rank has nothing to send there.
            let local_parts = topology.local_parts(&previous.ends);
            let mut meanwhile = Vec::new();
            if topology.local().ranks.len() > 1 && !previous.window.is_empty() {
                let pattern = Pattern::AllGather(Parts::Uneven(&local_parts));
                meanwhile.push((pattern, Buffers::in_place(previous_pieces)));
            }
            match topology.rail() {
                Some(rail) if !current.window.is_empty() => {
                    let by_machine = topology.rail_parts(&current.ends);
                    self.all_gather_parts(rail, current_pieces, &by_machine, None, &mut meanwhile)?;
                }
                _ => self.run_on_this_machine(&mut meanwhile)?,
            }
            // `previous` has now been through both stages, so unpack it into the output.
            for (piece, place) in previous.pieces() {
                out[piece].copy_from_slice(&previous_pieces[place]);
            }

            stages.parts.swap(0, 1);
            previous = current;
        }
        Ok(())
    }

    /// If parts of `part_len` bytes are small enough for a tree, returns the boundaries of all
    /// ranks' parts.
    fn tree_parts(&self, part_len: usize) -> Option<Vec<usize>> {
        if part_len > TREE_PART.min(self.call.chunk_limit) || part_len * self.size > WINDOW {
            return None;
        }
        Some((0..=self.size).map(|rank| rank * part_len).collect())
    }

    /// Gathers every rank's input on `root`: up a tree if the inputs are short, and otherwise
    /// directly.
    pub(super) fn gather(
        &mut self,
        root: usize,
        data: Buffers,
        packed: &mut Scratch,
    ) -> Result<()> {
        // A gather never runs in place, so there is always an input.
        let input = data.input.unwrap_or_default();
        if let Some(ends) = self.tree_parts(input.len()) {
            // Ranks other than the root have no output, so they collect parts in scratch memory.
            let own = Parts::Even(input.len()).range(self.rank);
            let all = if self.rank == root { data.output } else { packed.take(ends[self.size]) };
            all[own].copy_from_slice(input);
            return self.gather_parts(self.topology.everyone(), root, all, &ends);
        }
        self.gather_directly(root, input, data.output)
    }

    /// Has every rank send its `input` straight to its place in the root's `out`.
    fn gather_directly(&mut self, root: usize, input: &[u8], out: &mut [u8]) -> Result<()> {
        // If an input arrives before the root has asked for it, the network library may have to
        // buffer it, and many such inputs could use a lot of memory. So in a large group, each rank
        // waits for a one-byte "clear to send" from the root. In a small group that message is
        // empty, and the wire skips empty messages.
        let is_large_group = self.size - 1 > BATCH;
        let clear_to_send: &[u8] = if is_large_group { &[0] } else { &[] };
        if self.rank != root {
            let mut received = [0];
            self.recv(root, &mut received[..clear_to_send.len()])?;
            return self.send(root, input);
        }
        out[Parts::Even(input.len()).range(root)].copy_from_slice(input);
        let mut receives: Vec<_> = out.chunks_mut(input.len()).enumerate().collect();
        receives.remove(root);
        for batch in receives.chunks_mut(BATCH) {
            let sends: Vec<_> = batch.iter().map(|(peer, _)| (*peer, clear_to_send)).collect();
            self.wire.transfer(&sends, batch)?;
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
        // A scatter never runs in place, so there is always an input.
        let input = data.input.unwrap_or_default();
        let out = data.output;
        let own = Parts::Even(out.len()).range(self.rank);
        if let Some(ends) = self.tree_parts(out.len()) {
            let all = packed.take(ends[self.size]);
            // The input is empty on all ranks but the root.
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
