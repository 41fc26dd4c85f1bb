//! Large broadcast, all-gather, gather and scatter.

use super::all_to_all::BATCH;
use super::{Execution, Scratch, Team, WINDOW, boundaries, even_parts, windows};
use crate::backend::{Buffers, Parts, Pattern};
use crate::base::Result;

/// Parts up to this long go to or from a root through a tree; longer ones go straight.
const TREE_PART: usize = 16 << 10;

impl Execution<'_> {
    /// A scatter on the root's machine, a broadcast along each rail, and an all-gather on each machine.
    pub(super) fn broadcast(&mut self, root: usize, data: &mut [u8]) -> Result<()> {
        let (topology, local) = (self.topology, self.topology.local());
        let parts = even_parts(data.len(), 1, topology.rails, local.ranks.len());
        let local_root = local.ranks.binary_search(&root).ok();
        if let Some(local_root) = local_root {
            self.pass_parts((local, local_root), data, &parts, true)?;
        }
        if let Some(rail) = topology.rail() {
            let part = &mut data[Parts::Uneven(&parts).range(local.me)];
            self.broadcast_in(rail, topology.machine_of(root), part)?;
        }
        self.all_gather_parts(local, data, &parts, local_root)
    }

    /// A scatter and an all-gather, so that no rank sends the whole more than twice.
    fn broadcast_in(&mut self, team: Team<'_>, root: usize, data: &mut [u8]) -> Result<()> {
        if let [first, second] = *team.ranks {
            return self.pass([second, first][team.me], data, team.me == root);
        }
        let parts = even_parts(data.len(), 1, team.ranks.len(), team.ranks.len());
        self.pass_parts((team, root), data, &parts, true)?;
        self.all_gather_parts(team, data, &parts, Some(root))
    }

    pub(super) fn all_gather(
        &mut self,
        parts: Parts,
        data: Buffers,
        packed: &mut Scratch,
    ) -> Result<()> {
        let (topology, out) = (self.topology, data.output);
        data.input.inspect(|input| out[parts.range(self.rank)].copy_from_slice(input));
        if topology.machines.len() == self.size {
            let ends = boundaries((0..self.size).map(|rank| parts.range(rank).len()));
            return self.all_gather_parts(topology.everyone(), out, &ends, None);
        }
        // A rail's parts are not next to each other in `out`, so they are packed a window at a time.
        for window in windows(parts.longest(), self.call.piece(WINDOW, self.size)) {
            let piece = |rank| parts.window(rank, window.start, window.len());
            let ends = boundaries(topology.order.iter().map(|&rank| piece(rank).len()));
            let (places, pieces) = (Parts::Uneven(&ends), packed.take(ends[self.size]));
            pieces[places.range(topology.place())].copy_from_slice(&out[piece(self.rank)]);
            self.pass_with_leader(pieces, places, false)?;
            if let Some(rail) = topology.rail() {
                self.all_gather_parts(rail, pieces, &topology.rail_parts(&ends), None)?;
            }
            if topology.local().ranks.len() > 1 {
                let boundaries = topology.local_parts(&ends);
                let call =
                    (Pattern::AllGather(Parts::Uneven(&boundaries)), Buffers::in_place(pieces));
                self.wire.transfer_during(&[], &mut [], &mut [call])?;
            }
            for (place, &rank) in topology.order.iter().enumerate() {
                out[piece(rank)].copy_from_slice(&pieces[places.range(place)]);
            }
        }
        Ok(())
    }

    /// Moves the parts of ranks on no rail from their node leader (`outward`), or to it.
    pub(super) fn pass_with_leader(
        &mut self,
        data: &mut [u8],
        places: Parts,
        outward: bool,
    ) -> Result<()> {
        let topology = self.topology;
        let (led, own) = (topology.leader_places(), topology.place());
        if own != led.start {
            return self.pass(topology.order[led.start], &mut data[places.range(own)], !outward);
        }
        let pass = |at| self.pass(topology.order[at], &mut data[places.range(at)], outward);
        led.skip(1).try_for_each(pass)
    }

    /// The boundaries of all ranks' parts, if they are small enough for a tree.
    fn tree_parts(&self, part: usize) -> Option<Vec<usize>> {
        let small = part <= TREE_PART.min(self.call.chunk_limit) && part * self.size <= WINDOW;
        small.then(|| even_parts(self.size, part, self.size, self.size))
    }

    pub(super) fn gather(
        &mut self,
        root: usize,
        data: Buffers,
        packed: &mut Scratch,
    ) -> Result<()> {
        let (rank, input) = (self.rank, data.input.unwrap_or_default());
        let (parts, tree) = (Parts::Even(input.len()), self.tree_parts(input.len()));
        let all = match &tree {
            _ if rank == root => data.output,
            Some(ends) => packed.take(ends[self.size]),
            None => return self.wire.transfer(&[(root, input)], &mut []),
        };
        all[parts.range(rank)].copy_from_slice(input);
        if let Some(ends) = tree {
            return self.pass_parts((self.topology.everyone(), root), all, &ends, false);
        }
        let peers = all.chunks_mut(input.len()).enumerate().filter(|(peer, _)| *peer != root);
        let mut peers: Vec<_> = peers.collect();
        peers.chunks_mut(BATCH).try_for_each(|batch| self.wire.transfer(&[], batch))
    }

    pub(super) fn scatter(
        &mut self,
        root: usize,
        data: Buffers,
        packed: &mut Scratch,
    ) -> Result<()> {
        let (rank, input, out) = (self.rank, data.input.unwrap_or_default(), data.output);
        let own = Parts::Even(out.len()).range(rank);
        if let Some(ends) = self.tree_parts(out.len()) {
            let all = packed.take(ends[self.size]);
            all[..input.len()].copy_from_slice(input);
            self.pass_parts((self.topology.everyone(), root), all, &ends, true)?;
            out.copy_from_slice(&all[own]);
            return Ok(());
        } else if rank != root {
            return self.pass(root, out, false);
        }
        out.copy_from_slice(&input[own]);
        let peers = input.chunks(out.len()).enumerate().filter(|(peer, _)| *peer != root);
        let peers: Vec<_> = peers.collect();
        peers.chunks(BATCH).try_for_each(|batch| self.wire.transfer(batch, &mut []))
    }
}
