//! Large reduce-scatter, a window at a time. A window has a piece of every rank's part.

use std::iter::once;
use std::ops::Range;

use super::all_to_all::BATCH;
use super::packing::Packing;
use super::tree::Direction;
use super::{Execution, Scratch, Stages, WINDOW, windows};
use crate::backend::{Buffers, Parts, Pattern};
use crate::base::Result;
use crate::kernel::{Operand, Reduction};

/// The bytes of `out` that belong to `window`. A rank's part may be shorter than the longest.
fn within<'a>(out: &'a mut [u8], window: &Range<usize>) -> &'a mut [u8] {
    let len = out.len();
    &mut out[window.start.min(len)..window.end.min(len)]
}

impl Execution<'_> {
    /// Gives each rank its part of the reduced input, by one of three algorithms:
    ///
    /// - With a few machines of one rank each, every piece goes straight to its owner.
    /// - Otherwise, in reproducible mode, an all-to-all brings each rank all operands of its part,
    ///   and the rank reduces them in rank order.
    /// - Otherwise the ranks reduce within each machine, and then between machines.
    pub(super) fn reduce_scatter(
        &mut self,
        reduction: Reduction,
        parts: Parts<'_>,
        data: Buffers<'_>,
        packed: &mut Scratch,
        stages: &mut Stages,
    ) -> Result<()> {
        if self.topology.has_one_rank_per_machine() && (2..=BATCH).contains(&self.size) {
            return self.reduce_scatter_directly(reduction, parts, data);
        }
        if !self.call.reproducible {
            return self.reduce_scatter_by_levels(reduction, parts, data, packed, stages);
        }
        // A reduce-scatter never runs in place, so there is always an input.
        let input = data.input.unwrap_or_default();
        for window in windows(parts.longest(), self.call.piece(WINDOW, self.size)) {
            let piece = |rank| parts.window(rank, window.start, window.len());
            let operands = self.gather_operands(input, &piece, window.len(), packed)?;
            self.reducer.fold_packed(reduction, within(data.output, &window), operands);
        }
        Ok(())
    }

    /// For a few machines of one rank each: every rank sends each piece straight to its owner,
    /// which folds them in rank order. That takes one step for a window, and nothing is packed or
    /// widened.
    fn reduce_scatter_directly(
        &mut self,
        reduction: Reduction,
        parts: Parts<'_>,
        data: Buffers<'_>,
    ) -> Result<()> {
        // A reduce-scatter never runs in place, so there is always an input.
        let input = data.input.unwrap_or_default();
        let rank = self.rank;
        let peers: Vec<usize> = (0..self.size).filter(|&peer| peer != rank).collect();
        for window in windows(parts.longest(), self.call.piece(WINDOW, self.size)) {
            let piece = |owner| &input[parts.window(owner, window.start, window.len())];
            let sends: Vec<_> = peers.iter().map(|&peer| (peer, piece(peer))).collect();

            // Each peer sends a piece that is as long as this rank's own.
            let own = piece(rank);
            let arriving = self.arriving.take(peers.len() * window.len());
            let buffers = arriving.chunks_mut(window.len()).map(|chunk| &mut chunk[..own.len()]);
            let mut receives: Vec<_> = peers.iter().copied().zip(buffers).collect();
            self.wire.transfer(&sends, &mut receives)?;

            // The received pieces are in rank order, so only this rank's own must be slotted in.
            let mut operands: Vec<_> =
                receives.iter().map(|(_, theirs)| Operand::Bytes(theirs)).collect();
            operands.insert(rank, Operand::Bytes(own));
            self.reducer.fold(reduction, within(data.output, &window), None, operands);
        }
        Ok(())
    }

    /// Reduce-scatters within machines and then along the rails, as a pipeline of two stages. While
    /// the `current` window crosses the network, each machine reduces the `next` among its ranks.
    /// Rail `i` is the `i`th rank of every machine.
    fn reduce_scatter_by_levels(
        &mut self,
        reduction: Reduction,
        parts: Parts<'_>,
        data: Buffers<'_>,
        packed: &mut Scratch,
        stages: &mut Stages,
    ) -> Result<()> {
        let topology = self.topology;
        let local = topology.local();
        // A reduce-scatter never runs in place, so there is always an input.
        let input = data.input.unwrap_or_default();
        let partial = reduction.partial();
        // Narrow floats are widened to f32 while they are reduced, which makes the data `growth`
        // times as long. For other dtypes, `growth` is 1.
        let growth = partial.dtype().size() / reduction.dtype().size();
        let mut current = Packing::new(topology, parts, 0..0, growth);
        // An empty window at the end drains the pipeline.
        for window in windows(parts.longest(), self.call.piece(WINDOW, self.size)).chain(once(0..0))
        {
            let next = Packing::new(topology, parts, window, growth);
            let [current_sums, next_sums] = &mut stages.parts;
            let current_sums = current_sums.take(current.len());
            let next_sums = next_sums.take(next.len());
            // Copies this rank's input for `next` into `target`, in packed order and widened.
            let pack_into = |target: &mut [u8]| {
                for (piece, place) in next.pieces() {
                    reduction.begin(&mut target[place], &input[piece]);
                }
            };

            let local_parts = topology.local_parts(&next.ends);
            let mut meanwhile = Vec::new();
            // Prepare the first stage for `next`. A rank that is alone on its machine only packs
            // its pieces. Otherwise the machine's ranks reduce-scatter the pieces, so that each
            // rank on a rail gets this machine's sums for that rail.
            if local.ranks.len() == 1 {
                pack_into(next_sums);
            } else if !next.window.is_empty() {
                let operands = packed.take(next.len());
                pack_into(operands);
                let own = &mut next_sums[Parts::Uneven(&local_parts).range(local.me)];
                let pattern = Pattern::ReduceScatter(partial, Parts::Uneven(&local_parts));
                meanwhile.push((pattern, Buffers::apart(own, operands)));
            }

            // The second stage: reduce-scatter `current` between machines, along this rank's rail,
            // while the first stage runs.
            match topology.rail() {
                Some(rail) if !current.window.is_empty() => {
                    let by_machine = topology.rail_parts(&current.ends);
                    self.reduce_scatter_parts(
                        rail,
                        partial,
                        current_sums,
                        &by_machine,
                        &mut meanwhile,
                    )?;
                }
                _ => self.run_on_this_machine(&mut meanwhile)?,
            }

            // A rank that is on no rail took no part in the second stage, so it gets its sums from
            // its node leader. Then every rank turns its sums into its output.
            self.pass_with_leader(current_sums, current.places(), Direction::Scatter)?;
            let total = &mut current_sums[current.places().range(topology.place())];
            reduction.divide(self.reducer, total);
            reduction.end(within(data.output, &current.window), total);

            stages.parts.swap(0, 1);
            current = next;
        }
        Ok(())
    }
}
