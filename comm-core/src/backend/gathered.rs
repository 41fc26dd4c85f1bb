//! Runs a small collective in one round: the ranks all-gather their inputs, and each works out its own
//! result. Reductions are folded in rank order.

use std::cmp::Ordering;

use super::{Buffers, Parts, Pattern};
use crate::kernel::{Operand, Reducer};

/// One rank's view of such a collective. Its pattern is not an all-to-all of uneven parts.
#[derive(Clone, Copy)]
pub(crate) struct Gathered<'a> {
    pub pattern: Pattern<'a>,
    pub rank: usize,
    pub size: usize,
}

impl Gathered<'_> {
    /// How many bytes rank `of` gives. Ranks whose fingerprints agree get the same answer.
    #[inline]
    pub fn share(self, of: usize, data: &Buffers<'_>) -> usize {
        let len = data.source().len();
        match self.pattern {
            Pattern::Broadcast { root } | Pattern::Scatter { root } if of != root => 0,
            Pattern::Scatter { .. } => data.output.len() * self.size,
            Pattern::AllGather(parts) => parts.range(of).len(),
            Pattern::ReduceScatter(_, parts) => len - parts.range(of).len(),
            _ => len,
        }
    }

    /// Writes this rank's share to `own`.
    #[inline]
    pub fn offer(self, data: &Buffers<'_>, own: &mut [u8]) {
        match (self.pattern, data.input) {
            _ if own.is_empty() => {}
            (Pattern::AllGather(parts), None) => {
                own.copy_from_slice(&data.output[parts.range(self.rank)])
            }
            // No peer needs this rank's own part.
            (Pattern::ReduceScatter(_, parts), Some(input)) => {
                let (before, after) = own.split_at_mut(parts.range(self.rank).start);
                before.copy_from_slice(&input[..before.len()]);
                after.copy_from_slice(&input[parts.range(self.rank).end..]);
            }
            _ => own.copy_from_slice(data.source()),
        }
    }

    /// Writes this rank's result, given each rank's share as `input`.
    #[inline]
    pub fn finish<'i>(
        self,
        input: impl Fn(usize) -> &'i [u8],
        data: Buffers<'i>,
        reducer: &mut Reducer,
    ) {
        let Self { pattern, rank, size } = self;
        let out = data.output;
        let whole = (0..size).map(|of| Operand::Bytes(input(of)));
        // Fills `parts` of the output. Each comes from one rank's share, or from this rank's part of it.
        let assemble = |parts: Parts<'_>, from: Option<Parts<'_>>, out: &mut [u8]| {
            for of in 0..size {
                let share = from.map_or(input(of), |from| &input(of)[from.range(rank)]);
                out[parts.range(of)].copy_from_slice(share);
            }
        };
        match pattern {
            Pattern::AllReduce(reduction) => reducer.fold(reduction, out, None, whole),
            Pattern::Reduce { reduction, root } if root == rank => {
                reducer.fold(reduction, out, None, whole)
            }
            Pattern::ReduceScatter(reduction, parts) => {
                // A share lacks its own rank's part, so in an earlier rank's share this part comes sooner.
                let start = parts.range(rank).start;
                let part = |of: usize| match of.cmp(&rank) {
                    Ordering::Less => &input(of)[start - parts.range(of).len()..],
                    Ordering::Equal => &data.input.unwrap_or_default()[start..],
                    Ordering::Greater => &input(of)[start..],
                };
                reducer.fold(reduction, out, None, (0..size).map(part).map(Operand::Bytes));
            }
            Pattern::Broadcast { root } if root != rank => out.copy_from_slice(input(root)),
            Pattern::Scatter { root } => {
                out.copy_from_slice(&input(root)[Parts::Even(out.len()).range(rank)]);
            }
            Pattern::AllGather(parts) => assemble(parts, None, out),
            Pattern::Gather { root } if root == rank => {
                assemble(Parts::Even(out.len() / size), None, out)
            }
            Pattern::AllToAll { send, recv, .. } => assemble(recv, Some(send), out),
            Pattern::Barrier
            | Pattern::Reduce { .. }
            | Pattern::Broadcast { .. }
            | Pattern::Gather { .. } => {}
        }
    }
}
