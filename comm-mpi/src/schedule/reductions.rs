//! Large reductions, a window at a time.
//!
//! Each element is reduced on one rank and then copied, so all ranks get the same bits, and the order
//! of operands depends only on the layout and the length. f16 and bf16 travel as f32 until they are
//! final. In reproducible mode the inputs themselves go to that rank, which folds them in rank order.

use std::ops::Range;

use comm_core::Result;
use comm_core::backend::{Buffers, Parts};
use comm_core::kernel::Reduction;

use super::{Run, Scratch, boundaries, cut, windows};

impl Run<'_> {
    /// All-reduce, or reduce to `root`: that costs the root as much, and the others only their copy.
    pub(super) fn reduce(
        &mut self,
        reduction: Reduction,
        root: Option<usize>,
        data: Buffers<'_>,
        packed: &mut Scratch,
        result: &mut Scratch,
    ) -> Result<()> {
        let keeps = root.is_none_or(|root| root == self.rank);
        for window in windows(data.output.len(), self.piece(self.size) * self.size) {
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
        let (local, lane, count) = (topology.local(), topology.lane(), data.output.len() / narrow);
        let by_lane = cut(count, 1, topology.lanes, local.ranks.len());
        let own = Parts::Uneven(&by_lane).range(local.me);
        let machines = topology.machines.len();
        let by_machine: Vec<_> =
            cut(own.len(), 1, machines, machines).iter().map(|at| own.start + at).collect();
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
        self.combine_parts(local, partial, partials, &bytes(&by_lane, wide))?;
        if let Some(lane) = lane {
            self.combine_parts(lane, partial, partials, &bytes(&by_machine, wide))?;
            let Range { start, end } = Parts::Uneven(&by_machine).range(lane.me);
            reduction.divide(self.reducer, &mut partials[start * wide..end * wide]);
            if wide != narrow {
                let total = &packed.take(count * wide)[start * wide..end * wide];
                reduction.end(&mut data.output[start * narrow..end * narrow], total);
            }
            self.spread_parts(lane, data.output, &bytes(&by_machine, narrow), None)?;
        }
        self.spread_parts(local, data.output, &bytes(&by_lane, narrow), None)
    }

    fn all_reduce_in_order(
        &mut self,
        reduction: Reduction,
        data: Buffers<'_>,
        packed: &mut Scratch,
    ) -> Result<()> {
        let element = reduction.dtype().size();
        let slices = cut(data.output.len() / element, element, self.size, self.size);
        let parts = Parts::Uneven(&slices);
        let operands =
            self.collect(data.source(), &|rank| parts.range(rank), parts.longest(), packed)?;
        self.reducer.fold_packed(reduction, &mut data.output[parts.range(self.rank)], operands);
        self.spread_parts(self.topology.everyone(), data.output, &slices, None)
    }

    /// Every rank's copy of this rank's part of `input`, in rank order.
    fn collect<'s>(
        &mut self,
        input: &[u8],
        part: &dyn Fn(usize) -> Range<usize>,
        longest: usize,
        packed: &'s mut Scratch,
    ) -> Result<&'s [u8]> {
        let len = part(self.rank).len();
        let operands = packed.take(len * self.size);
        self.all_to_all((input, part), (operands, &|rank| Parts::Even(len).range(rank)), longest)?;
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
        for window in windows(parts.longest(), self.piece(self.size)) {
            let piece = |rank| parts.window(rank, window.start, window.len());
            let out = &mut data.output[window.start.min(len)..window.end.min(len)];
            if self.call.reproducible {
                let operands = self.collect(input, &piece, window.len(), packed)?;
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
        (input, piece): (&[u8], &dyn Fn(usize) -> Range<usize>),
        packed: &mut Scratch,
    ) -> Result<()> {
        let (topology, partial) = (self.topology, reduction.partial());
        let growth = partial.dtype().size() / reduction.dtype().size();
        let ends = boundaries(topology.order.iter().map(|&rank| piece(rank).len() * growth));
        let (places, partials) = (Parts::Uneven(&ends), packed.take(ends[self.size]));
        for (place, &rank) in topology.order.iter().enumerate() {
            reduction.begin(&mut partials[places.range(place)], &input[piece(rank)]);
        }
        self.combine_parts(topology.local(), partial, partials, &topology.local_parts(&ends))?;
        if let Some(lane) = topology.lane() {
            self.combine_parts(lane, partial, partials, &topology.lane_parts(&ends))?;
        }
        self.serve_household(partials, places, true)?;
        let total = &mut partials[places.range(topology.place())];
        reduction.divide(self.reducer, total);
        reduction.end(out, total);
        Ok(())
    }
}
