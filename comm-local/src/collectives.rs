//! Each collective as a pipeline of rounds: in a step, a rank reads one chunk and offers the next.
//!
//! A window past the end of a part is empty, so the first and last steps need few special cases.
//! Reductions fold in rank order, so they are always reproducible.

use std::ops::Range;

use comm_core::Result;
use comm_core::backend::{Buffers, Call, Parts, Pattern, Verdict};
use comm_core::kernel::{LEAST_STREAMED, copy, deliver, prefers_vectors, stream};
use comm_core::kernel::{Operand, Reducer, Reduction};
use comm_core::wait::Wait;

use crate::region::{CACHE_LINE, FAN_IN, round_bytes};
use crate::slots::{Inbox, SlotArray, Step};

/// The bytes that a rank offers in one round, where all its peers read the same ones.
const CHUNK: usize = 128 << 10;

/// Unless it is short, a one-way transfer takes at least this many rounds, so reading overlaps writing.
const STAGES: usize = 4;
const LEAST_STAGE: usize = 8 << 10;

/// While all ranks' buffers together are this small, each rank reduces all of them: one round fewer
/// is worth more than sharing out the arithmetic.
const ONE_ROUND: usize = 32 << 10;

/// An input this long is taken to be in main memory rather than in a cache.
const UNCACHED: usize = 8 << 20;

/// One collective on one rank.
pub(crate) struct Collective<'a> {
    pub slots: &'a mut SlotArray,
    pub reducer: &'a mut Reducer,
    pub size: usize,
    pub rank: usize,
    pub call: &'a Call<'a>,
    pub wait: &'a Wait<'a>,
}

/// The part of `0..len` that round `index` carries.
#[inline]
fn chunk_of(len: usize, index: usize, chunk: usize) -> Range<usize> {
    Parts::Even(len).window(0, index * chunk, chunk)
}

#[inline]
fn take(out: &mut [u8], inbox: Inbox<'_>, rank: usize, at: usize) {
    copy(out, inbox.read(rank, at, out.len()));
}

/// As `take`, to a part of an output that the call has not read.
#[inline]
fn take_into(out: &mut [u8], part: Range<usize>, inbox: Inbox<'_>, rank: usize, at: usize) {
    let (whole, from) = (out.len(), inbox.read(rank, at, part.len()));
    deliver(&mut out[part], from, whole);
}

/// Likewise from this rank's own input.
#[inline]
fn keep(out: &mut [u8], part: Range<usize>, from: &[u8]) {
    let whole = out.len();
    deliver(&mut out[part], from, whole);
}

/// How a slot is cut into a cell for each rank. A rank's own comes first, then those of the ranks after
/// it, so that two ranks read and write the same cell.
#[derive(Clone, Copy)]
struct Cells {
    rank: usize,
    size: usize,
    len: usize,
}

impl Cells {
    #[inline]
    fn at(self, writer: usize, reader: usize) -> usize {
        self.len * if reader >= writer { reader - writer } else { reader + self.size - writer }
    }

    /// The other ranks, starting after this one so that they do not all read one slot at once.
    #[inline]
    fn peers(self) -> impl Iterator<Item = usize> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }

    #[inline]
    fn put(self, outbox: &mut [u8], peer: usize, bytes: &[u8]) {
        copy(&mut outbox[self.at(self.rank, peer)..], bytes);
    }

    /// The operands of a fold: `own` for this rank, and `len` bytes from each peer's cell for it.
    #[inline]
    fn operands<'a>(
        self,
        own: Operand<'a>,
        inbox: Inbox<'a>,
        len: usize,
    ) -> impl Iterator<Item = Operand<'a>> {
        (0..self.size).map(move |writer| match writer == self.rank {
            true => own,
            false => Operand::Bytes(inbox.read(writer, self.at(writer, self.rank), len)),
        })
    }
}

impl Collective<'_> {
    #[inline]
    pub fn reborrow(&mut self) -> Collective<'_> {
        Collective { slots: self.slots, reducer: self.reducer, ..*self }
    }

    #[inline]
    pub fn run(self, buffers: Buffers<'_>) -> Result<Verdict> {
        match self.call.pattern {
            Pattern::Barrier => self.slots.run(self.call.fingerprint, (1, 0), self.wait, |_| {}),
            Pattern::AllReduce(reduction) => self.reduce(reduction, None, buffers),
            Pattern::Reduce { reduction, root } => self.reduce(reduction, Some(root), buffers),
            Pattern::Broadcast { root } => self.broadcast(root, buffers.output),
            Pattern::AllGather(parts) => self.gather(parts, None, buffers),
            Pattern::Gather { root } => {
                self.gather(Parts::Even(buffers.source().len()), Some(root), buffers)
            }
            Pattern::ReduceScatter(reduction, parts) => {
                self.reduce_scatter(reduction, parts, buffers)
            }
            Pattern::Scatter { root } => self.scatter(root, buffers),
            Pattern::AllToAll { send, recv, longest } => {
                self.all_to_all(send, recv, longest, buffers)
            }
        }
    }

    /// The rounds, and the bytes in each, for parts up to `longest` when `ways` share a slot.
    #[inline]
    fn plan(&self, longest: usize, ways: usize, wanted: usize) -> (usize, usize) {
        if longest.saturating_mul(ways) <= wanted.min(self.call.chunk_limit) {
            return (1, longest);
        }
        let chunk = self.call.piece(wanted, ways);
        (longest.div_ceil(chunk), chunk)
    }

    #[inline]
    fn cells(&self, len: usize) -> Cells {
        Cells { rank: self.rank, size: self.size, len }
    }

    /// All-reduce, or reduce to `root`.
    #[inline]
    fn reduce(self, reduction: Reduction, root: Option<usize>, data: Buffers) -> Result<Verdict> {
        let (whole, len) = (self.cells(0), data.output.len());
        let most = match whole.size {
            // Two ranks copy as many bytes either way.
            2 if root.is_none() => 2 * CHUNK,
            // Each would read a line of every other's.
            size if size > FAN_IN => 0,
            _ => ONE_ROUND,
        };
        if len.saturating_mul(whole.size) > most.min(self.call.chunk_limit) {
            return self.reduce_in_slices(reduction, root, data);
        }
        self.slots.run(self.call.fingerprint, (1, len), self.wait, |step| {
            if step.index == 0 {
                copy(step.outbox, data.source());
            } else if root.is_none_or(|root| root == whole.rank) {
                let own = data.input.map_or(Operand::Output, Operand::Bytes);
                self.reducer.fold(
                    reduction,
                    data.output,
                    None,
                    whole.operands(own, step.inbox, len),
                );
            }
        })
    }

    /// Each rank reduces one slice of the buffer. Its slot offers each peer a chunk of that peer's
    /// slice and, in its own cell, the result for the chunk before.
    fn reduce_in_slices(
        self,
        reduction: Reduction,
        root: Option<usize>,
        data: Buffers,
    ) -> Result<Verdict> {
        let (rank, size, len) = (self.rank, self.size, data.output.len());
        let slice = len.div_ceil(size).next_multiple_of(CACHE_LINE);
        let (rounds, chunk) = self.plan(slice, size, round_bytes(size));
        let window = |owner, index| {
            let window = Parts::Even(slice).window(owner, index * chunk, chunk);
            window.start.min(len)..window.end.min(len)
        };
        let (cells, keeps) = (self.cells(chunk), root.is_none_or(|root| root == rank));
        self.slots.run(self.call.fingerprint, (rounds + 1, size * chunk), self.wait, |step| {
            let Step { index, inbox, outbox } = step;
            if let Some(own) = index.checked_sub(1).map(|before| window(rank, before)) {
                let result = &mut outbox[..own.len()];
                if len >= UNCACHED {
                    self.reducer.fetch_meanwhile(&data.source()[window(rank, index)]);
                }
                if keeps {
                    let input =
                        data.input.map_or(Operand::Output, |i| Operand::Bytes(&i[own.clone()]));
                    let operands = cells.operands(input, inbox, own.len());
                    let (out, mut shared) =
                        (&mut data.output[own], root.is_none().then_some(result));
                    self.reducer.fold(
                        reduction,
                        out,
                        shared.take_if(|_| prefers_vectors()),
                        operands,
                    );
                    shared.into_iter().for_each(|result| copy(result, out));
                } else {
                    let operands =
                        cells.operands(Operand::Bytes(&data.source()[own]), inbox, result.len());
                    self.reducer.fold(reduction, result, None, operands);
                }
            }
            for peer in cells.peers() {
                if let Some(reduced) = index.checked_sub(2).filter(|_| keeps) {
                    take(&mut data.output[window(peer, reduced)], inbox, peer, 0);
                }
                cells.put(outbox, peer, &data.source()[window(peer, index)]);
            }
        })
    }

    fn reduce_scatter(self, reduction: Reduction, parts: Parts, data: Buffers) -> Result<Verdict> {
        let (rounds, chunk) = self.plan(parts.longest(), self.size, round_bytes(self.size));
        let (cells, input) = (self.cells(chunk), data.input.unwrap_or_default());
        self.slots.run(self.call.fingerprint, (rounds, cells.size * chunk), self.wait, |step| {
            let window = |owner, index| &input[parts.window(owner, index * chunk, chunk)];
            if let Some(before) = step.index.checked_sub(1) {
                let out = chunk_of(data.output.len(), before, chunk);
                if input.len() >= UNCACHED {
                    self.reducer.fetch_meanwhile(window(cells.rank, step.index));
                }
                let operands = cells.operands(
                    Operand::Bytes(window(cells.rank, before)),
                    step.inbox,
                    out.len(),
                );
                self.reducer.fold(reduction, &mut data.output[out], None, operands);
            }
            if step.index < rounds {
                cells
                    .peers()
                    .for_each(|peer| cells.put(step.outbox, peer, window(peer, step.index)));
            }
        })
    }

    fn broadcast(self, root: usize, data: &mut [u8]) -> Result<Verdict> {
        let len = data.len();
        let (rounds, chunk) = self.plan(len, 1, (len / STAGES).clamp(LEAST_STAGE, CHUNK));
        self.slots.run(self.call.fingerprint, (rounds, chunk), self.wait, |step| {
            if self.rank == root {
                stream(step.outbox, &data[chunk_of(len, step.index, chunk)], len >= LEAST_STREAMED);
            } else if let Some(before) = step.index.checked_sub(1) {
                take_into(data, chunk_of(len, before, chunk), step.inbox, root, 0);
            }
        })
    }

    /// All-gather, or gather to `root`.
    fn gather(self, parts: Parts<'_>, root: Option<usize>, data: Buffers<'_>) -> Result<Verdict> {
        let (rank, whole, longest) = (self.rank, self.cells(0), parts.longest());
        let (rounds, chunk) = self.plan(longest, 1, CHUNK);
        self.slots.run(self.call.fingerprint, (rounds, chunk), self.wait, |step| {
            if let Some(before) = step.index.checked_sub(1)
                && root.is_none_or(|root| root == rank)
            {
                let window = |owner| parts.window(owner, before * chunk, chunk);
                if let Some(input) = data.input {
                    keep(data.output, window(rank), &input[chunk_of(input.len(), before, chunk)]);
                }
                for peer in whole.peers() {
                    take_into(data.output, window(peer), step.inbox, peer, 0);
                }
            }
            if root != Some(rank) && step.index < rounds {
                let next = match data.input {
                    Some(input) => &input[chunk_of(input.len(), step.index, chunk)],
                    None => &data.output[parts.window(rank, step.index * chunk, chunk)],
                };
                stream(step.outbox, next, root.is_some() && longest >= LEAST_STREAMED);
            }
        })
    }

    fn scatter(self, root: usize, data: Buffers<'_>) -> Result<Verdict> {
        let (rank, len) = (self.rank, data.output.len());
        let (rounds, chunk) = self.plan(len, self.size, round_bytes(self.size));
        let (cells, input) = (self.cells(chunk), data.input.unwrap_or_default());
        self.slots.run(self.call.fingerprint, (rounds, cells.size * chunk), self.wait, |step| {
            let window =
                |owner, index| &input[Parts::Even(len).window(owner, index * chunk, chunk)];
            if let Some(before) = step.index.checked_sub(1) {
                let out = chunk_of(len, before, chunk);
                match rank == root {
                    true => keep(data.output, out, window(rank, before)),
                    false => take_into(data.output, out, step.inbox, root, cells.at(root, rank)),
                }
            }
            for peer in cells.peers().filter(|_| rank == root) {
                let cell = &mut step.outbox[cells.at(root, peer)..];
                stream(cell, window(peer, step.index), len >= LEAST_STREAMED);
            }
        })
    }

    fn all_to_all(
        self,
        send: Parts,
        recv: Parts,
        longest: usize,
        data: Buffers,
    ) -> Result<Verdict> {
        let (rounds, chunk) = self.plan(longest, self.size, round_bytes(self.size));
        let (rank, cells, input) = (self.rank, self.cells(chunk), data.input.unwrap_or_default());
        self.slots.run(self.call.fingerprint, (rounds, cells.size * chunk), self.wait, |step| {
            let sent = |to, index| &input[send.window(to, index * chunk, chunk)];
            if let Some(before) = step.index.checked_sub(1) {
                let room = |from| recv.window(from, before * chunk, chunk);
                keep(data.output, room(rank), sent(rank, before));
                for peer in cells.peers() {
                    take_into(data.output, room(peer), step.inbox, peer, cells.at(peer, rank));
                }
            }
            cells.peers().for_each(|peer| cells.put(step.outbox, peer, sent(peer, step.index)));
        })
    }
}
