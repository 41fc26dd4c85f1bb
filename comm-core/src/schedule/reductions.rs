//! Large reductions, a window at a time.
//!
//! Each element is reduced on one rank and then copied, so all ranks get the same bits, and the order
//! of operands depends only on the layout and the length. Narrower floats travel as f32 until they are
//! final. In reproducible mode the inputs themselves go to that rank, which folds them in rank order.

use std::ops::Range;

use super::all_to_all::Places;
use super::{Execution, LocalCall, Scratch, Team, WINDOW, boundaries, even_parts, windows};
use crate::backend::{Buffers, Parts, Pattern};
use crate::base::{Error, Result};
use crate::kernel::{Operand, Reduction};

/// Two machines swap a part this short whole, which takes one step and not two for the same bytes.
const SWAPPED_PART: usize = 512 << 10;

/// A pipeline has three windows in the cache at once, so each has no more than this for a rank.
const PIPELINED_SHARE: usize = 256 << 10;

/// The memory of a reduction's windows.
#[derive(Default)]
pub(super) struct Stages {
    /// This rank's part, reduced over its machine: of the window that is on the network, and of the next.
    parts: [Scratch; 2],
    /// Takes the place of the output on a rank that keeps its input.
    result: Scratch,
}

fn scaled(boundaries: &[usize], size: usize) -> Vec<usize> {
    boundaries.iter().map(|at| at * size).collect()
}

impl Execution<'_> {
    /// All-reduce, or reduce to `root`.
    pub(super) fn reduce(
        &mut self,
        reduction: Reduction,
        root: Option<usize>,
        data: Buffers<'_>,
        (packed, stages): (&mut Scratch, &mut Stages),
    ) -> Result<()> {
        let (is_flat, is_alone) =
            (self.topology.machines.len() == self.size, self.topology.local().ranks.len() == 1);
        let window = if is_flat { WINDOW } else { WINDOW.min(self.size * PIPELINED_SHARE) };
        let all = windows(data.output.len(), self.call.piece(window, self.size) * self.size);
        if !(self.call.reproducible || is_alone) {
            return self.reduce_by_levels((reduction, root), data, all, (packed, stages));
        }
        let (narrow, wide) = (reduction.dtype().size(), reduction.partial().dtype().size());
        for window in all {
            let (input, out) = match &mut data.output[window.clone()] {
                out if root.is_none_or(|root| root == self.rank) => {
                    (data.input.map(|input| &input[window]), out)
                }
                own => (Some(&*own), stages.result.take(window.len())),
            };
            if self.call.reproducible {
                self.reduce_in_order(reduction, root, Buffers { input, output: out }, packed)?;
                continue;
            }
            let mut partials = (wide != narrow).then(|| packed.take(out.len() / narrow * wide));
            match &mut partials {
                Some(partials) => reduction.begin(partials, input.unwrap_or(out)),
                None => _ = input.inspect(|input| out.copy_from_slice(input)),
            }
            self.reduce_across((reduction, root), out, partials, &mut [])?;
        }
        Ok(())
    }

    /// A pipeline: while a window crosses the network, the machine reduces the next and shares out the last.
    fn reduce_by_levels(
        &mut self,
        (reduction, root): (Reduction, Option<usize>),
        data: Buffers<'_>,
        all: impl Iterator<Item = Range<usize>>,
        (packed, Stages { parts, result }): (&mut Scratch, &mut Stages),
    ) -> Result<()> {
        let (topology, partial, local) =
            (self.topology, reduction.partial(), self.topology.local());
        let (narrow, wide) = (reduction.dtype().size(), partial.dtype().size());
        let by_rail =
            |len: usize, size| even_parts(len / narrow, size, topology.rails, local.ranks.len());
        let own = |boundaries: &[usize]| Parts::Uneven(boundaries).range(local.me);
        let (mut last, mut current) = (0..0, 0..0);
        for next in all.chain([0..0, 0..0]) {
            let (next_parts, current_parts) =
                (by_rail(next.len(), wide), by_rail(current.len(), narrow));
            let (last_parts, windows) =
                (by_rail(last.len(), narrow), [last, current.clone(), next.clone()]);
            let [shared, out, in_place] =
                data.output.get_disjoint_mut(windows).map_err(Error::backend)?;
            let mut input = data.input.map_or(&*in_place, |input| &input[next.clone()]);
            if wide != narrow {
                let widened = packed.take(input.len() / narrow * wide);
                reduction.begin(widened, input);
                input = widened;
            }
            let [reduced, reducing] = &mut *parts;
            let reducing = Buffers::apart(reducing.take(own(&next_parts).len()), input);
            let mut meanwhile = Vec::new();
            if !next.is_empty() {
                meanwhile
                    .push((Pattern::ReduceScatter(partial, Parts::Uneven(&next_parts)), reducing));
            }
            if !shared.is_empty() && root.is_none() {
                meanwhile.push((
                    Pattern::AllGather(Parts::Uneven(&last_parts)),
                    Buffers::in_place(shared),
                ));
            }

            let keeps = root.is_none_or(|root| root == self.rank);
            let out = if keeps { out } else { result.take(current.len()) };
            let part = &mut out[own(&current_parts)];
            let partials = reduced.take(part.len() / narrow * wide);
            self.reduce_across((reduction, root), part, Some(partials), &mut meanwhile)?;
            if let Some(Ok(root)) = root.map(|root| local.ranks.binary_search(&root)) {
                self.pass_parts((local, root), out, &current_parts, false)?;
            }
            parts.swap(0, 1);
            (last, current) = (current, next);
        }
        Ok(())
    }

    /// Reduces `partials`, or else `out` itself, along this rank's rail, into `out` on `root`'s machine or on all.
    fn reduce_across(
        &mut self,
        (reduction, root): (Reduction, Option<usize>),
        out: &mut [u8],
        mut partials: Option<&mut [u8]>,
        meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        let (topology, partial) = (self.topology, reduction.partial());
        let Some(rail) = topology.rail().filter(|_| !out.is_empty()) else {
            return self.wire.transfer_during(&[], &mut [], meanwhile);
        };
        let (narrow, wide, machines) =
            (reduction.dtype().size(), partial.dtype().size(), rail.ranks.len());
        let is_short = out.len() <= SWAPPED_PART.min(self.call.chunk_limit / 2);
        if machines == 2 && is_short && wide == narrow && root.is_none() {
            let (peer, theirs, own) =
                (rail.ahead(1), self.arriving.take(out.len()), partials.as_deref());
            self.wire.transfer_during(
                &[(peer, own.unwrap_or(out))],
                &mut [(peer, &mut *theirs)],
                meanwhile,
            )?;
            let mut operands =
                [own.map_or(Operand::Output, Operand::Bytes), Operand::Bytes(theirs)];
            operands.rotate_left(rail.me);
            self.reducer.fold(reduction, out, None, operands);
            return Ok(());
        }
        let by_machine = even_parts(out.len() / narrow, 1, machines, machines);
        let (wide_parts, narrow_parts) = (scaled(&by_machine, wide), scaled(&by_machine, narrow));
        let [total, result] =
            [&wide_parts, &narrow_parts].map(|it| Parts::Uneven(it).range(rail.me));
        let sums = partials.as_deref_mut().unwrap_or(out);
        self.reduce_scatter_parts(rail, partial, (sums, &wide_parts), meanwhile)?;
        reduction.divide(self.reducer, &mut sums[total.clone()]);
        partials.inspect(|partials| reduction.end(&mut out[result], &partials[total]));
        self.collect((rail, root.map(|root| topology.machine_of(root))), out, &narrow_parts)
    }

    /// Brings the team's parts of `data` to its member `root`, or to all.
    fn collect(
        &mut self,
        (team, root): (Team<'_>, Option<usize>),
        data: &mut [u8],
        boundaries: &[usize],
    ) -> Result<()> {
        match root {
            Some(root) => self.pass_parts((team, root), data, boundaries, false),
            None => self.all_gather_parts(team, data, boundaries, None),
        }
    }

    fn reduce_in_order(
        &mut self,
        reduction: Reduction,
        root: Option<usize>,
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
        self.collect((self.topology.everyone(), root), data.output, &slices)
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
        if topology.local().ranks.len() > 1 {
            let boundaries = topology.local_parts(&ends);
            let own = Parts::Uneven(&boundaries).range(topology.local().me);
            let (pattern, sums) = (
                Pattern::ReduceScatter(partial, Parts::Uneven(&boundaries)),
                self.arriving.take(own.len()),
            );
            self.wire.transfer_during(
                &[],
                &mut [],
                &mut [(pattern, Buffers::apart(sums, partials))],
            )?;
            partials[own].copy_from_slice(sums);
        }
        if let Some(rail) = topology.rail() {
            self.reduce_scatter_parts(
                rail,
                partial,
                (partials, &topology.rail_parts(&ends)),
                &mut [],
            )?;
        }
        self.pass_with_leader(partials, places, true)?;
        let total = &mut partials[places.range(topology.place())];
        reduction.divide(self.reducer, total);
        reduction.end(out, total);
        Ok(())
    }
}
