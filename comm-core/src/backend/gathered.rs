//! Runs a small collective in one round: the ranks all-gather their inputs, and each works out its
//! own result. Reductions are folded in rank order.
//!
//! A rank's *share* is the bytes that it puts into that all-gather.

use std::cmp::Ordering;

use super::{Buffers, Parts, Pattern};
use crate::kernel::{Operand, Reducer};

/// One rank's view of a collective that runs as an all-gather. The pattern must not be an
/// all-to-all of uneven parts, because a rank could not then work out the lengths of its peers'
/// shares.
#[derive(Clone, Copy)]
pub(crate) struct Gathered<'a> {
    pub pattern: Pattern<'a>,
    pub rank: usize,
    pub size: usize,
}

impl Gathered<'_> {
    /// How many bytes the rank `of` puts into the all-gather. `data` is this rank's own buffers.
    /// Ranks whose fingerprints agree get the same answer.
    #[inline]
    pub fn share(self, of: usize, data: &Buffers<'_>) -> usize {
        let len = data.source().len();
        match self.pattern {
            Pattern::Broadcast { root } | Pattern::Scatter { root } if of != root => 0,
            Pattern::Scatter { .. } => data.output.len() * self.size,
            Pattern::AllGather(parts) => parts.range(of).len(),
            // A rank leaves out its own part, which no peer needs.
            Pattern::ReduceScatter(_, parts) => len - parts.range(of).len(),
            _ => len,
        }
    }

    /// Writes the bytes that this rank puts into the all-gather to `own`. `own` must have exactly
    /// the length that `share` returns.
    #[inline]
    pub fn offer(self, data: &Buffers<'_>, own: &mut [u8]) {
        match (self.pattern, data.input) {
            _ if own.is_empty() => {}
            // In an all-gather in place, this rank's input is its part of the output.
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

    /// Computes this rank's result after the all-gather, and writes it to `data.output`.
    /// `share_of(r)` returns the bytes that rank `r` put into the all-gather.
    #[inline]
    pub fn finish<'i>(
        self,
        share_of: impl Fn(usize) -> &'i [u8],
        data: Buffers<'i>,
        reducer: &mut Reducer,
    ) {
        let Self { pattern, rank, size } = self;
        let out = data.output;
        let all_shares = (0..size).map(|of| Operand::Bytes(share_of(of)));
        let concatenate_shares = |parts: Parts<'_>, out: &mut [u8]| {
            for of in 0..size {
                out[parts.range(of)].copy_from_slice(share_of(of));
            }
        };
        match pattern {
            Pattern::AllReduce(reduction) => reducer.fold(reduction, out, None, all_shares),
            Pattern::Reduce { reduction, root } if root == rank => {
                reducer.fold(reduction, out, None, all_shares)
            }
            Pattern::ReduceScatter(reduction, parts) => {
                // Find this rank's part in each rank's share. In a whole input, the part begins at
                // `start`. But each rank has left its own part out of its share, so in a lower
                // rank's share the part begins earlier, by the length of what was left out.
                let start = parts.range(rank).start;
                // A reduce-scatter never runs in place, so there is always an input.
                let part = |of: usize| match of.cmp(&rank) {
                    Ordering::Less => &share_of(of)[start - parts.range(of).len()..],
                    Ordering::Equal => &data.input.unwrap_or_default()[start..],
                    Ordering::Greater => &share_of(of)[start..],
                };
                reducer.fold(reduction, out, None, (0..size).map(part).map(Operand::Bytes));
            }
            Pattern::Broadcast { root } if root != rank => out.copy_from_slice(share_of(root)),
            Pattern::Scatter { root } => {
                out.copy_from_slice(&share_of(root)[Parts::Even(out.len()).range(rank)]);
            }
            Pattern::AllGather(parts) => concatenate_shares(parts, out),
            Pattern::Gather { root } if root == rank => {
                concatenate_shares(Parts::Even(out.len() / size), out)
            }
            Pattern::AllToAll { send, recv, .. } => {
                for of in 0..size {
                    out[recv.range(of)].copy_from_slice(&share_of(of)[send.range(rank)]);
                }
            }
            // This rank has nothing to write.
            Pattern::Barrier
            | Pattern::Reduce { .. }
            | Pattern::Broadcast { .. }
            | Pattern::Gather { .. } => {}
        }
    }
}
