//! Large reductions, a window at a time.
//!
//! Each element is reduced on one rank and then copied, so all ranks get the same bits, and the order
//! of operands depends only on the layout and the length. Narrower floats travel as f32 until they are
//! final. In reproducible mode the inputs themselves go to that rank, which folds them in rank order.

use std::ops::Range;

use super::all_to_all::Places;
use super::{Execution, Scratch, WINDOW, boundaries, even_parts, windows};
use crate::backend::{Buffers, Parts};
use crate::base::Result;
use crate::kernel::Reduction;

impl Execution<'_> {
    /// All-reduce. With a `root`, the other ranks put the result in scratch memory and keep their input.
    pub(super) fn reduce(
        &mut self,
        reduction: Reduction,
        root: Option<usize>,
        data: Buffers<'_>,
        packed: &mut Scratch,
        result: &mut Scratch,
    ) -> Result<()> {
        let keeps = root.is_none_or(|root| root == self.rank);
        for window in windows(data.output.len(), self.call.piece(WINDOW, self.size) * self.size) {
            let (input, out) = match (&mut data.output[window.clone()], keeps) {
                (out, true) => (data.input.map(|input| &input[window]), out),
                (own, false) => (Some(&*own), result.take(window.len())),
            };
            let window = Buffers { input, output: out };
            match self.call.reproducible {
                true => self.all_reduce_in_order(reduction, window, packed)?,
                false => self.all_reduce_by_levels(reduction, window, packed)?,
            }
        }
        Ok(())
    }

    fn all_reduce_by_levels(
        &mut self,
        reduction: Reduction,
        data: Buffers<'_>,
        packed: &mut Scratch,
    ) -> Result<()> {
        let (topology, partial) = (self.topology, reduction.partial());
        let (narrow, wide) = (reduction.dtype().size(), partial.dtype().size());
        let (local, rail, count) = (topology.local(), topology.rail(), data.output.len() / narrow);
        let by_rail = even_parts(count, 1, topology.rails, local.ranks.len());
        let own = Parts::Uneven(&by_rail).range(local.me);
        let machines = topology.machines.len();
        let by_machine: Vec<_> =
            even_parts(own.len(), 1, machines, machines).iter().map(|at| own.start + at).collect();
        let bytes =
            |parts: &[usize], size: usize| parts.iter().map(|at| at * size).collect::<Vec<_>>();

        let partials = if wide == narrow {
            data.input.inspect(|input| data.output.copy_from_slice(input));
            &mut *data.output
        } else {
            let partials = packed.take(count * wide);
            reduction.begin(partials, data.source());
            partials
        };
        self.reduce_scatter_parts(local, partial, partials, &bytes(&by_rail, wide))?;
        if let Some(rail) = rail {
            self.reduce_scatter_parts(rail, partial, partials, &bytes(&by_machine, wide))?;
            let Range { start, end } = Parts::Uneven(&by_machine).range(rail.me);
            reduction.divide(self.reducer, &mut partials[start * wide..end * wide]);
            if wide != narrow {
                let total = &packed.take(count * wide)[start * wide..end * wide];
                reduction.end(&mut data.output[start * narrow..end * narrow], total);
            }
            self.all_gather_parts(rail, data.output, &bytes(&by_machine, narrow), None)?;
        }
        self.all_gather_parts(local, data.output, &bytes(&by_rail, narrow), None)
    }

    fn all_reduce_in_order(
        &mut self,
        reduction: Reduction,
        data: Buffers<'_>,
        packed: &mut Scratch,
    ) -> Result<()> {
        let element = reduction.dtype().size();
        let slices = even_parts(data.output.len() / element, element, self.size, self.size);
        let parts = Parts::Uneven(&slices);
        let operands = self.gather_operands(
            data.source(),
            &|rank| parts.range(rank),
            parts.longest(),
            packed,
        )?;
        self.reducer.fold_packed(reduction, &mut data.output[parts.range(self.rank)], operands);
        self.all_gather_parts(self.topology.everyone(), data.output, &slices, None)
    }

    /// Every rank's copy of this rank's part of `input`, in rank order.
    fn gather_operands<'s>(
        &mut self,
        input: &[u8],
        part: Places,
        longest: usize,
        packed: &'s mut Scratch,
    ) -> Result<&'s [u8]> {
        let len = part(self.rank).len();
        let operands = packed.take(len * self.size);
        let from = |rank| Parts::Even(len).range(rank);
        self.all_to_all(Buffers::apart(operands, input), part, &from, longest)?;
        Ok(operands)
    }

    pub(super) fn reduce_scatter(
        &mut self,
        reduction: Reduction,
        parts: Parts<'_>,
        data: Buffers<'_>,
        packed: &mut Scratch,
    ) -> Result<()> {
        let (input, len) = (data.input.unwrap_or_default(), data.output.len());
        for window in windows(parts.longest(), self.call.piece(WINDOW, self.size)) {
            let piece = |rank| parts.window(rank, window.start, window.len());
            let out = &mut data.output[window.start.min(len)..window.end.min(len)];
            if self.call.reproducible {
                let operands = self.gather_operands(input, &piece, window.len(), packed)?;
                self.reducer.fold_packed(reduction, out, operands);
            } else {
                self.reduce_scatter_by_levels(reduction, out, (input, &piece), packed)?;
            }
        }
        Ok(())
    }

    fn reduce_scatter_by_levels(
        &mut self,
        reduction: Reduction,
        out: &mut [u8],
        (input, piece): (&[u8], Places),
        packed: &mut Scratch,
    ) -> Result<()> {
        let (topology, partial) = (self.topology, reduction.partial());
        let growth = partial.dtype().size() / reduction.dtype().size();
        let ends = boundaries(topology.order.iter().map(|&rank| piece(rank).len() * growth));
        let (places, partials) = (Parts::Uneven(&ends), packed.take(ends[self.size]));
        for (place, &rank) in topology.order.iter().enumerate() {
            reduction.begin(&mut partials[places.range(place)], &input[piece(rank)]);
        }
        self.reduce_scatter_parts(
            topology.local(),
            partial,
            partials,
            &topology.local_parts(&ends),
        )?;
        if let Some(rail) = topology.rail() {
            self.reduce_scatter_parts(rail, partial, partials, &topology.rail_parts(&ends))?;
        }
        self.pass_with_leader(partials, places, true)?;
        let total = &mut partials[places.range(topology.place())];
        reduction.divide(self.reducer, total);
        reduction.end(out, total);
        Ok(())
    }
}
