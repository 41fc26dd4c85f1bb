//! Each collective, on the ranks' own buffers. In a round, no bytes that one rank writes are touched by
//! another. Reductions fold in rank order, so they give the slots' bits.

use std::ops::Range;

use comm_core::Result;
use comm_core::backend::{Call, Parts, Pattern};
use comm_core::kernel::{Operand, Reducer, Reduction, copy, deliver};
use rustix::param::page_size;

use super::offer::{Peers, Spans};
use super::span::{Span, malformed};
use crate::region::CACHE_LINE;

/// The most that a rank moves in a round, so that a long call shows progress and notices a lost rank.
const ROUND_BYTES: usize = 16 << 20;

/// A result for more than one peer is made this much at a time, and so copied from the cache.
const BLOCK: usize = 16 << 10;

/// One rank's share of a call.
pub(super) struct Work<'a> {
    pattern: Pattern<'a>,
    rank: usize,
    spans: &'a [Spans],
    /// The bytes at each end that are left out, since peers may not write there.
    edge: usize,
    /// The bytes of each part that a round takes, and the length of the longest.
    piece: usize,
    longest: usize,
}

impl<'a> Work<'a> {
    /// Fails unless each peer's buffers have the lengths that the pattern implies.
    pub fn new(call: &Call<'a>, rank: usize, peers: &'a Peers) -> Result<Self> {
        let (spans, pattern, size) = (&peers.spans[..], call.pattern, peers.spans.len());
        let (given, got) = (spans[rank].source.len, spans[rank].target.len);
        let lengths = |of: usize| match pattern {
            Pattern::AllReduce(_) => (got, got),
            Pattern::Reduce { root, .. } => (got, if of == root { got } else { 0 }),
            Pattern::Broadcast { root } if of == root => (got, 0),
            Pattern::Broadcast { .. } => (0, got),
            Pattern::AllGather(parts) => (parts.range(of).len(), 0),
            Pattern::ReduceScatter(..) => (given, 0),
            Pattern::Gather { root } => (if of == root { 0 } else { given }, 0),
            Pattern::Scatter { root } => (if of == root { got * size } else { 0 }, 0),
            Pattern::AllToAll { recv, .. } => (recv.range(of).len(), 0),
            Pattern::Barrier => (0, 0),
        };
        let is_written = (0..size).any(|of| lengths(of).1 > 0);
        let edge = if peers.is_ragged && is_written { page_size() } else { 0 };
        let fits = |of: usize| (spans[of].source.len, spans[of].target.len) == lengths(of);
        if let Some(odd) = (0..size).find(|&of| of != rank && !(fits(of) && 2 * edge <= got)) {
            return Err(malformed(odd));
        }
        let (longest, ways) = match pattern {
            Pattern::AllReduce(_) | Pattern::Reduce { .. } => {
                ((got - 2 * edge).div_ceil(size).next_multiple_of(CACHE_LINE), size)
            }
            Pattern::Broadcast { .. } | Pattern::Scatter { .. } | Pattern::Barrier => {
                (got - 2 * edge, 1)
            }
            Pattern::AllGather(parts) | Pattern::ReduceScatter(_, parts) => (parts.longest(), size),
            Pattern::Gather { .. } => (given, size),
            Pattern::AllToAll { longest, .. } => (longest, size),
        };
        Ok(Self { pattern, rank, spans, edge, piece: call.piece(ROUND_BYTES, ways), longest })
    }

    pub fn rounds(&self) -> usize {
        self.longest.div_ceil(self.piece)
    }

    /// The ranges that are left to the slots.
    pub fn edges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let len = self.spans[self.rank].target.len;
        [0..self.edge, len - self.edge..len].into_iter().filter(|edge| !edge.is_empty())
    }

    /// The part of `0..len` that round `index` takes.
    fn window(&self, len: usize, index: usize) -> Range<usize> {
        Parts::Even(len).window(0, index * self.piece, self.piece)
    }

    /// Likewise of `owner`'s slice of all that is between the edges.
    fn slice(&self, owner: usize, index: usize) -> Range<usize> {
        let end = self.spans[self.rank].target.len - self.edge;
        let window = Parts::Even(self.longest).window(owner, index * self.piece, self.piece);
        end.min(self.edge + window.start)..end.min(self.edge + window.end)
    }

    /// Every rank, starting with this one so that they do not all read one buffer at once.
    fn ranks(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank..self.spans.len()).chain(0..self.rank)
    }

    /// # Safety
    ///
    /// All ranks' buffers are lent to the call, and no rank is in another round.
    pub unsafe fn run(&self, index: usize, reducer: &mut Reducer) {
        let (rank, spans, own) = (self.rank, self.spans, self.spans[self.rank]);
        // SAFETY: sources are only read, and only this rank writes its target. In place, its own part is
        // where it belongs already, and that is all that peers read.
        let pull = |to: Range<usize>, source: Span, from: usize| unsafe {
            if own.target.address + to.start != source.address + from && !to.is_empty() {
                deliver(
                    own.target.get_mut(to.clone()),
                    source.get(from..from + to.len()),
                    own.target.len,
                );
            }
        };
        let pull_parts = |parts: Parts<'_>| {
            for of in self.ranks() {
                let skip = index * self.piece;
                pull(parts.window(of, skip, self.piece), spans[of].source, skip);
            }
        };
        match self.pattern {
            Pattern::AllReduce(reduction) => {
                let (slice, next) = (self.slice(rank, index), (rank + 1) % spans.len());
                let step = if spans.len() == 2 { self.piece } else { BLOCK };
                for block in slice.clone().step_by(step).map(|at| at..slice.end.min(at + step)) {
                    // SAFETY: only this rank touches its slice of any rank's buffers.
                    unsafe {
                        self.fold(reducer, reduction, block.clone(), (rank, Some(next)));
                        for peer in self.ranks().skip(2) {
                            let to = spans[peer].target.get_mut(block.clone());
                            copy(to, own.target.get(block.clone()));
                        }
                    }
                }
            }
            // SAFETY: as above.
            Pattern::Reduce { reduction, root } => unsafe {
                self.fold(reducer, reduction, self.slice(rank, index), (root, None));
            },
            Pattern::ReduceScatter(reduction, parts) => {
                let from = parts.window(rank, index * self.piece, self.piece);
                // SAFETY: as in `pull`; this pattern is never in place.
                unsafe {
                    let out = own.target.get_mut(self.window(own.target.len, index));
                    let operands =
                        spans.iter().map(|of| Operand::Bytes(of.source.get(from.clone())));
                    reducer.fold(reduction, out, None, operands);
                }
            }
            // The root would otherwise be idle, so it writes an nth of each copy.
            Pattern::Broadcast { root } => {
                let Range { start, end } = self.slice(0, index);
                let split = start + (end - start) / spans.len() / CACHE_LINE * CACHE_LINE;
                if rank != root {
                    return pull(split..end, spans[root].source, split);
                }
                for peer in self.ranks().skip(1) {
                    // SAFETY: the peer touches only what comes after `split`.
                    unsafe {
                        deliver(
                            spans[peer].target.get_mut(start..split),
                            own.source.get(start..split),
                            own.source.len,
                        )
                    };
                }
            }
            Pattern::AllGather(parts) | Pattern::AllToAll { recv: parts, .. } => pull_parts(parts),
            Pattern::Gather { root } if root == rank => pull_parts(Parts::Even(own.source.len)),
            Pattern::Scatter { root } => {
                let to = self.window(own.target.len, index);
                pull(to.clone(), spans[root].source, rank * own.target.len + to.start);
            }
            Pattern::Gather { .. } | Pattern::Barrier => {}
        }
    }

    /// Folds `range` of every source into that of one rank's target, or of two.
    ///
    /// # Safety
    ///
    /// Nothing else touches that range of any rank's buffers.
    #[inline]
    unsafe fn fold(
        &self,
        reducer: &mut Reducer,
        reduction: Reduction,
        range: Range<usize>,
        (out, echo): (usize, Option<usize>),
    ) {
        // SAFETY: the caller's promise; and a source that is also written is not borrowed a second time.
        unsafe {
            let operands = self.spans.iter().enumerate().map(|(of, Spans { source, target })| {
                match source.address == target.address {
                    true if of == out => Operand::Output,
                    true if Some(of) == echo => Operand::Echo,
                    _ => Operand::Bytes(source.get(range.clone())),
                }
            });
            let target = |of: usize| self.spans[of].target.get_mut(range.clone());
            reducer.fold(reduction, target(out), echo.map(target), operands);
        }
    }
}
