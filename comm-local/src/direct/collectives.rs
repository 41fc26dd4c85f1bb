//! Runs each collective directly on the ranks' own buffers.
//!
//! Within a round, the bytes that one rank writes are touched by no other rank. Reductions fold in
//! rank order, so they give the same bits as they do through the slots.

use std::ops::Range;

use comm_core::Result;
use comm_core::backend::{Call, Parts, Pattern};
use comm_core::kernel::{Operand, Reducer, Reduction, copy, deliver};

use super::offer::{PeerBuffers, Spans};
use super::span::{Span, malformed};
use crate::first_line::CACHE_LINE;
use crate::os::page_size;

/// The most that a rank moves in a round, so that a long call shows progress and notices a lost
/// rank.
const ROUND_BYTES: usize = 16 << 20;

/// A result that must be copied to several peers is computed in blocks of this length, so that each
/// block is still in the cache when it is copied.
const BLOCK: usize = 16 << 10;

/// How many bytes of one rank's buffers its peers read, and how many they write.
#[derive(PartialEq)]
struct Lengths {
    read: usize,
    written: usize,
}

impl Lengths {
    /// The lengths that rank `of` must offer for `pattern`, in a group of `size` ranks. They are
    /// worked out from the lengths of `own`, this rank's buffers.
    #[inline]
    fn expected(pattern: Pattern<'_>, of: usize, size: usize, own: Spans) -> Self {
        let input_len = own.source.len;
        let output_len = own.target.len;
        let only_read = |read| Self { read, written: 0 };
        match pattern {
            Pattern::AllReduce(_) => Self { read: output_len, written: output_len },
            Pattern::Reduce { root, .. } if of == root => {
                Self { read: output_len, written: output_len }
            }
            Pattern::Reduce { .. } => only_read(output_len),
            Pattern::Broadcast { root } if of == root => only_read(output_len),
            Pattern::Broadcast { .. } => Self { read: 0, written: output_len },
            Pattern::AllGather(parts) => only_read(parts.range(of).len()),
            Pattern::ReduceScatter(..) => only_read(input_len),
            Pattern::Gather { root } => only_read(if of == root { 0 } else { input_len }),
            Pattern::Scatter { root } => only_read(if of == root { output_len * size } else { 0 }),
            Pattern::AllToAll { recv, .. } => only_read(recv.range(of).len()),
            Pattern::Barrier => only_read(0),
        }
    }
}

/// One rank's share of a call.
pub(super) struct DirectCall<'a> {
    pattern: Pattern<'a>,
    rank: usize,
    spans: &'a [Spans],
    /// How many bytes at each end of the buffer are left to the slots, because they share a page
    /// with other data that peers must not write.
    edge: usize,
    /// How many bytes of each part one round handles.
    piece: usize,
    /// The length of the longest part.
    longest: usize,
}

impl<'a> DirectCall<'a> {
    /// Works out how the call is cut into rounds. Fails unless each peer's buffers have the lengths
    /// that the pattern implies.
    pub fn new(call: &Call<'a>, rank: usize, peers: &'a PeerBuffers) -> Result<Self> {
        let spans = &peers.spans[..];
        let size = spans.len();
        let pattern = call.pattern;
        let own = spans[rank];
        let expected = |of: usize| Lengths::expected(pattern, of, size, own);
        let is_written = (0..size).any(|of| expected(of).written > 0);
        let edge = if peers.is_ragged && is_written { page_size() } else { 0 };
        let has_room_for_edges = 2 * edge <= own.target.len;
        for peer in (0..size).filter(|&peer| peer != rank) {
            let offered = Lengths { read: spans[peer].source.len, written: spans[peer].target.len };
            if offered != expected(peer) || !has_room_for_edges {
                return Err(malformed(peer));
            }
        }
        let between_edges = own.target.len - 2 * edge;
        // `ways` is the number of parts that one rank works on in a round.
        let (longest, ways) = match pattern {
            Pattern::AllReduce(_) | Pattern::Reduce { .. } => {
                let slice = between_edges.div_ceil(size).next_multiple_of(CACHE_LINE);
                (slice, size)
            }
            Pattern::Broadcast { .. } | Pattern::Scatter { .. } | Pattern::Barrier => {
                (between_edges, 1)
            }
            Pattern::AllGather(parts) | Pattern::ReduceScatter(_, parts) => (parts.longest(), size),
            Pattern::Gather { .. } => (own.source.len, size),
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

    /// The part of `owner`'s slice that round `index` takes. The slices divide the buffer between
    /// its edges.
    fn slice(&self, owner: usize, index: usize) -> Range<usize> {
        let end = self.spans[self.rank].target.len - self.edge;
        let window = Parts::Even(self.longest).window(owner, index * self.piece, self.piece);
        end.min(self.edge + window.start)..end.min(self.edge + window.end)
    }

    /// The bytes of a broadcast that round `index` takes. A broadcast has a single slice, which is
    /// all that lies between the edges.
    fn broadcast_range(&self, index: usize) -> Range<usize> {
        let only_slice = 0;
        self.slice(only_slice, index)
    }

    /// Every rank, starting with this one so that they do not all read one buffer at once.
    fn ranks(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank..self.spans.len()).chain(0..self.rank)
    }

    /// Every other rank, starting with the one after this.
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.spans.len()).chain(0..self.rank)
    }

    /// Does this rank's share of round `index`.
    ///
    /// # Safety
    ///
    /// All ranks' buffers must be lent to the call, and no rank may be in another round.
    pub unsafe fn run(&self, index: usize, reducer: &mut Reducer) {
        let Self { rank, spans, .. } = *self;
        let own = spans[rank];
        // SAFETY: the functions called here have the same safety conditions as `run`, which the
        // caller has met. Only this rank touches its slice of any rank's buffers. A reduce-scatter
        // is never in place, so its target overlaps no source.
        unsafe {
            match self.pattern {
                Pattern::AllReduce(reduction) => self.all_reduce(reducer, reduction, index),
                Pattern::Reduce { reduction, root } => {
                    self.fold(reducer, reduction, self.slice(rank, index), root, None);
                }
                Pattern::ReduceScatter(reduction, parts) => {
                    let from = parts.window(rank, index * self.piece, self.piece);
                    let out = own.target.get_mut(self.window(own.target.len, index));
                    let operands =
                        spans.iter().map(|of| Operand::Bytes(of.source.get(from.clone())));
                    reducer.fold(reduction, out, None, operands);
                }
                Pattern::Broadcast { root } => self.broadcast(root, index),
                Pattern::AllGather(parts) | Pattern::AllToAll { recv: parts, .. } => {
                    self.pull_parts(parts, index)
                }
                Pattern::Gather { root } if root == rank => {
                    self.pull_parts(Parts::Even(own.source.len), index)
                }
                Pattern::Scatter { root } => {
                    let to = self.window(own.target.len, index);
                    let from = rank * own.target.len + to.start;
                    self.pull(to, spans[root].source, from);
                }
                Pattern::Gather { .. } | Pattern::Barrier => {}
            }
        }
    }

    /// Fills the range `to` of this rank's target from `source`, starting at the offset `from`.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`].
    #[inline]
    unsafe fn pull(&self, to: Range<usize>, source: Span, from: usize) {
        let target = self.spans[self.rank].target;
        let is_already_there = target.address + to.start == source.address + from;
        if is_already_there || to.is_empty() {
            return;
        }
        let from = from..from + to.len();
        // SAFETY: sources are only read, and only this rank writes this range of its target. In a
        // call that is in place, peers read only this rank's own part, which was skipped above.
        unsafe { deliver(target.get_mut(to), source.get(from), target.len) };
    }

    /// Copies round `index` of every rank's source into that rank's part of this rank's target.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`].
    #[inline]
    unsafe fn pull_parts(&self, parts: Parts<'_>, index: usize) {
        let skip = index * self.piece;
        for of in self.ranks() {
            // SAFETY: the caller has met the same conditions.
            unsafe { self.pull(parts.window(of, skip, self.piece), self.spans[of].source, skip) };
        }
    }

    /// Reduces round `index` of this rank's slice, and writes the result to every rank.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`].
    #[inline]
    unsafe fn all_reduce(&self, reducer: &mut Reducer, reduction: Reduction, index: usize) {
        let Self { rank, spans, .. } = *self;
        let slice = self.slice(rank, index);
        let next_rank = (rank + 1) % spans.len();
        // With two ranks there are no copies to make, so the blocks need not fit in the cache.
        let block_len = if spans.len() == 2 { self.piece } else { BLOCK };
        for start in slice.clone().step_by(block_len) {
            let block = start..slice.end.min(start + block_len);
            // SAFETY: only this rank touches its slice of any rank's buffers.
            unsafe {
                // The fold writes the result for this rank and the next. The others get copies.
                self.fold(reducer, reduction, block.clone(), rank, Some(next_rank));
                for peer in self.peers().filter(|&peer| peer != next_rank) {
                    copy(
                        spans[peer].target.get_mut(block.clone()),
                        spans[rank].target.get(block.clone()),
                    );
                }
            }
        }
    }

    /// Copies round `index` of `root`'s buffer. The root would otherwise be idle, so it writes the
    /// first `1 / size` of each peer's copy, and each peer pulls the rest.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`].
    #[inline]
    unsafe fn broadcast(&self, root: usize, index: usize) {
        let source = self.spans[root].source;
        let Range { start, end } = self.broadcast_range(index);
        // The root's share is rounded down to whole cache lines.
        let root_share = (end - start) / self.spans.len();
        let split = start + (root_share - root_share % CACHE_LINE);
        if self.rank != root {
            // SAFETY: the root writes only what comes before `split`.
            unsafe { self.pull(split..end, source, split) };
            return;
        }
        for peer in self.peers() {
            let target = self.spans[peer].target;
            // SAFETY: the peer touches only what comes after `split`.
            unsafe { deliver(target.get_mut(start..split), source.get(start..split), source.len) };
        }
    }

    /// Folds `range` of every rank's source into the same range of rank `out`'s target, and of rank
    /// `echo`'s if that is given.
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
        out: usize,
        echo: Option<usize>,
    ) {
        // SAFETY: the caller promises that nothing else touches `range`. A source that is also one
        // of the two targets is passed as `Output` or `Echo`, so it is not borrowed twice.
        unsafe {
            let operands = self.spans.iter().enumerate().map(|(of, Spans { source, target })| {
                let is_in_place = source.address == target.address;
                if is_in_place && of == out {
                    Operand::Output
                } else if is_in_place && Some(of) == echo {
                    Operand::Echo
                } else {
                    Operand::Bytes(source.get(range.clone()))
                }
            });
            let target = |of: usize| self.spans[of].target.get_mut(range.clone());
            reducer.fold(reduction, target(out), echo.map(target), operands);
        }
    }
}
