//! Large all-reduce and reduce, a window at a time.
//!
//! Each element is reduced on one rank and then copied to the others. So all ranks get the same
//! bits, and the order of the operands depends only on the layout and the length.
//!
//! Floats narrower than f32 are *widened* to f32, and travel as such until their reduction is
//! complete. In reproducible mode nothing is reduced on the way: all inputs go to the rank that
//! owns the element, which folds them in rank order.

use std::ops::Range;

use super::all_to_all::Places;
use super::{Execution, LocalCall, Scratch, Stages, Team, WINDOW, even_parts, windows};
use crate::backend::{Buffers, Parts, Pattern};
use crate::base::{Error, Result};
use crate::kernel::{Operand, Reduction};

/// The most bytes that two machines reduce by swapping their operands, after which both do all the
/// arithmetic.
///
/// A swap moves the same bytes as a reduce-scatter and an all-gather, in one step instead of two.
/// The length is limited so that the operands stay in the cache.
const SWAPPED_PART: usize = 1 << 20;

/// The most bytes that a pipelined window has for each rank. It is small because three windows must
/// fit in the cache at once.
const PIPELINED_SHARE: usize = 256 << 10;

/// Turns boundaries in elements into boundaries in bytes, for elements of `size` bytes.
fn scaled(boundaries: &[usize], size: usize) -> Vec<usize> {
    boundaries.iter().map(|at| at * size).collect()
}

impl Execution<'_> {
    /// Reduces `data` over all ranks. The result goes to `root`, or to every rank if that is
    /// `None`.
    pub(super) fn reduce(
        &mut self,
        reduction: Reduction,
        root: Option<usize>,
        data: Buffers<'_>,
        packed: &mut Scratch,
        stages: &mut Stages,
    ) -> Result<()> {
        if self.size == 2 && self.topology.has_one_rank_per_machine() && root.is_none() {
            return self.all_reduce_in_pair(reduction, data);
        }
        let is_alone_on_machine = self.topology.local().ranks.len() == 1;
        if !self.call.reproducible && !is_alone_on_machine {
            return self.reduce_by_levels(reduction, root, data, packed, stages);
        }
        self.reduce_without_pipeline(reduction, root, data, packed, stages)
    }

    /// Finishes each window before it starts the next. This serves reproducible mode, and also a
    /// rank that is alone on its machine, which has no local work to overlap with the network.
    fn reduce_without_pipeline(
        &mut self,
        reduction: Reduction,
        root: Option<usize>,
        data: Buffers<'_>,
        packed: &mut Scratch,
        stages: &mut Stages,
    ) -> Result<()> {
        let element_size = reduction.dtype().size();
        let partial_size = reduction.partial().dtype().size();
        let gets_result = root.is_none_or(|root| root == self.rank);
        for window in self.reduction_windows(data.output.len()) {
            let own = &mut data.output[window.clone()];
            // A rank that does not get the result must leave its buffer unchanged, so it works in
            // scratch memory.
            let buffers = if gets_result {
                Buffers { input: data.input.map(|input| &input[window]), output: own }
            } else {
                Buffers::apart(stages.result.take(window.len()), own)
            };

            if self.call.reproducible {
                self.reduce_in_order(reduction, root, buffers, packed)?;
            } else if partial_size != element_size {
                // Widen narrow floats to f32 in scratch memory, and reduce that copy.
                let partials = packed.take(buffers.output.len() / element_size * partial_size);
                reduction.begin(partials, buffers.source());
                self.reduce_along_rail(reduction, root, buffers.output, Some(partials), &mut [])?;
            } else {
                // Reduce in place, in the output.
                if let Some(input) = buffers.input {
                    buffers.output.copy_from_slice(input);
                }
                self.reduce_along_rail(reduction, root, buffers.output, None, &mut [])?;
            }
        }
        Ok(())
    }

    /// The all-reduce of two ranks on two machines: the ranks swap each window, and both reduce it.
    ///
    /// Both reduce in rank order, so this serves reproducible mode too. No partial result is sent,
    /// so narrow floats need not be widened for the network.
    fn all_reduce_in_pair(&mut self, reduction: Reduction, data: Buffers<'_>) -> Result<()> {
        let pair = self.topology.everyone();
        for window in windows(data.output.len(), self.call.piece(SWAPPED_PART, 1)) {
            let own = data.input.map(|input| &input[window.clone()]);
            self.swap_and_fold(reduction, pair, &mut data.output[window], own, &mut [])?;
        }
        Ok(())
    }

    /// Cuts a buffer of `len` bytes into the windows that are reduced one at a time.
    fn reduction_windows(&self, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let limit = if self.topology.has_one_rank_per_machine() {
            WINDOW
        } else {
            WINDOW.min(self.size * PIPELINED_SHARE)
        };
        windows(len, self.call.piece(limit, self.size) * self.size)
    }

    /// Reduces within machines and between them, as a pipeline of three stages.
    ///
    /// Each pass of the loop works on three windows at once:
    ///
    /// 1. Each machine reduce-scatters the `next` window among its ranks.
    /// 2. Each rank reduces its part of the `current` window with the other machines.
    /// 3. Each machine all-gathers the `previous` window among its ranks.
    ///
    /// With a `root`, there is no all-gather. The root's machine gathers `current` on the root at
    /// the end of the pass instead.
    fn reduce_by_levels(
        &mut self,
        reduction: Reduction,
        root: Option<usize>,
        data: Buffers<'_>,
        packed: &mut Scratch,
        stages: &mut Stages,
    ) -> Result<()> {
        let topology = self.topology;
        let local = topology.local();
        let partial = reduction.partial();
        let element_size = reduction.dtype().size();
        let partial_size = partial.dtype().size();
        let gets_result = root.is_none_or(|root| root == self.rank);
        let local_root = root.and_then(|root| local.index_of(root));
        // Divides a window among this machine's ranks. Only a rank that is on a rail, and so has a
        // counterpart on every other machine, gets any elements.
        let rail_parts = |window: &Range<usize>, bytes_per_element| {
            let count = window.len() / element_size;
            even_parts(count, bytes_per_element, topology.rails, local.ranks.len())
        };
        let own_part = |boundaries: &[usize]| Parts::Uneven(boundaries).range(local.me);

        let mut previous = 0..0;
        let mut current = 0..0;
        // Two empty windows at the end drain the pipeline.
        for next in self.reduction_windows(data.output.len()).chain([0..0, 0..0]) {
            let previous_parts = rail_parts(&previous, element_size);
            let current_parts = rail_parts(&current, element_size);
            let next_parts = rail_parts(&next, partial_size);
            let [previous_bytes, current_bytes, next_bytes] = data
                .output
                .get_disjoint_mut([previous, current.clone(), next.clone()])
                .map_err(Error::backend)?;
            // `current_partials` holds this rank's part of `current`, as the previous pass reduced
            // it within this machine. `next_partials` will receive the same for `next`.
            let [current_partials, next_partials] = &mut stages.parts;

            // Find the input of `next`, and widen it to f32 if it has narrow floats.
            let mut next_input = match data.input {
                Some(input) => &input[next.clone()],
                None => &*next_bytes,
            };
            if partial_size != element_size {
                let widened = packed.take(next_input.len() / element_size * partial_size);
                reduction.begin(widened, next_input);
                next_input = widened;
            }
            let next_partials = next_partials.take(own_part(&next_parts).len());

            // Stages 1 and 3 are only listed here. They run while `current` crosses the network.
            let mut meanwhile = Vec::new();
            if !next.is_empty() {
                let pattern = Pattern::ReduceScatter(partial, Parts::Uneven(&next_parts));
                meanwhile.push((pattern, Buffers::apart(next_partials, next_input)));
            }
            if !previous_bytes.is_empty() && root.is_none() {
                let pattern = Pattern::AllGather(Parts::Uneven(&previous_parts));
                meanwhile.push((pattern, Buffers::in_place(previous_bytes)));
            }

            // Stage 2. A rank that does not get the result must leave its buffer unchanged, so it
            // works in scratch memory.
            let out = if gets_result { current_bytes } else { stages.result.take(current.len()) };
            let part = &mut out[own_part(&current_parts)];
            let partials = current_partials.take(part.len() / element_size * partial_size);
            self.reduce_along_rail(reduction, root, part, Some(partials), &mut meanwhile)?;
            if let Some(local_root) = local_root {
                self.gather_parts(local, local_root, out, &current_parts)?;
            }

            stages.parts.swap(0, 1);
            previous = current;
            current = next;
        }
        Ok(())
    }

    /// Reduces along this rank's rail (the ranks with the same index on every machine). `meanwhile`
    /// lists collectives among this machine's ranks, which run while the data is in flight.
    ///
    /// The operand is `partials` if that is given, and otherwise `out` itself. The result goes into
    /// `out` on `root`'s machine, or on every machine if `root` is `None`.
    fn reduce_along_rail(
        &mut self,
        reduction: Reduction,
        root: Option<usize>,
        out: &mut [u8],
        mut partials: Option<&mut [u8]>,
        meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        let topology = self.topology;
        let rail = match topology.rail() {
            Some(rail) if !out.is_empty() => rail,
            // This rank has nothing to send to other machines.
            _ => return self.run_on_this_machine(meanwhile),
        };
        let machines = rail.ranks.len();
        let partial = reduction.partial();
        let element_size = reduction.dtype().size();
        let partial_size = partial.dtype().size();

        // In a short all-reduce on two machines, it is quicker to swap the operands.
        let is_short = out.len() <= SWAPPED_PART.min(self.call.chunk_limit / 2);
        let is_widened = partial_size != element_size;
        if machines == 2 && is_short && !is_widened && root.is_none() {
            return self.swap_and_fold(reduction, rail, out, partials.as_deref(), meanwhile);
        }

        // Each machine reduces one part. These boundaries count elements, not bytes.
        let by_machine = even_parts(out.len() / element_size, 1, machines, machines);
        let partial_parts = scaled(&by_machine, partial_size);
        let out_parts = scaled(&by_machine, element_size);
        let own_partials = Parts::Uneven(&partial_parts).range(rail.me);
        let own_out = Parts::Uneven(&out_parts).range(rail.me);

        // Reduce-scatter along the rail, turn this machine's part into its final form, and then
        // gather the parts wherever the result is wanted.
        let operand = partials.as_deref_mut().unwrap_or(out);
        self.reduce_scatter_parts(rail, partial, operand, &partial_parts, meanwhile)?;
        reduction.divide(self.reducer, &mut operand[own_partials.clone()]);
        if let Some(partials) = partials {
            reduction.end(&mut out[own_out], &partials[own_partials]);
        }
        let root_machine = root.map(|root| topology.machine_of(root));
        self.collect(rail, root_machine, out, &out_parts)
    }

    /// An all-reduce on a `rail` of two ranks: they swap their operands, and both fold them into
    /// `out`. This rank's operand is `own` if that is given, and otherwise `out` itself.
    fn swap_and_fold(
        &mut self,
        reduction: Reduction,
        rail: Team<'_>,
        out: &mut [u8],
        own: Option<&[u8]>,
        meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        let peer = rail.ahead(1);
        let theirs = self.arriving.take(out.len());
        let own_bytes = own.unwrap_or(out);
        self.wire.transfer_during(&[(peer, own_bytes)], &mut [(peer, &mut *theirs)], meanwhile)?;

        let own = own.map_or(Operand::Output, Operand::Bytes);
        let theirs = Operand::Bytes(theirs);
        // Both ranks fold in the same order, so that they get the same bits.
        let operands = if rail.me == 0 { [own, theirs] } else { [theirs, own] };
        self.reducer.fold(reduction, out, None, operands);
        Ok(())
    }

    /// Gathers the team's parts of `data` on its member `root`, or on every member if that is
    /// `None`.
    fn collect(
        &mut self,
        team: Team<'_>,
        root: Option<usize>,
        data: &mut [u8],
        boundaries: &[usize],
    ) -> Result<()> {
        match root {
            Some(root) => self.gather_parts(team, root, data, boundaries),
            None => self.all_gather_parts(team, data, boundaries, None, &mut []),
        }
    }

    /// The reproducible reduction of one window. Each rank gathers all operands of one slice, and
    /// folds them in rank order.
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
        self.collect(self.topology.everyone(), root, data.output, &slices)
    }

    /// Collects the operands that this rank must reduce. `part(r)` is the range of `input` that
    /// rank `r` reduces, and `longest` is the length of the longest such range. Returns this rank's
    /// range of every rank's input, packed in rank order.
    pub(super) fn gather_operands<'s>(
        &mut self,
        input: &[u8],
        part: Places,
        longest: usize,
        packed: &'s mut Scratch,
    ) -> Result<&'s [u8]> {
        let len = part(self.rank).len();
        let operands = packed.take(len * self.size);
        let operand_of = |rank| Parts::Even(len).range(rank);
        self.all_to_all(Buffers::apart(operands, input), part, &operand_of, longest)?;
        Ok(operands)
    }
}
