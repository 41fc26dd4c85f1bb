//! Each collective as a pipeline of rounds: in a step, a rank reads one chunk and offers the next.
//!
//! A window past the end of a part is empty, so the first and last steps need few special cases.
//! Reductions fold in rank order, so they are always reproducible.

use std::ops::Range;

use comm_core::{Buffers, Call, Folder, Operand, Parts, Pattern, Reduction, Result, Verdict, Wait};

use crate::board::{Board, Inbox, Step};
use crate::region::{Geometry, LINE};

/// The bytes that a rank offers in one round. With the buffer's own chunk and the peer's, it fits L2.
const CHUNK: usize = 128 << 10;

/// A one-way transfer is cut this fine at least, so that the reader starts before the writer is done.
const STAGES: usize = 8;
const LEAST_STAGE: usize = 8 << 10;

/// While all ranks' buffers together are this small, each rank reduces all of them: one round fewer
/// is worth more than sharing out the arithmetic.
const ONE_ROUND: usize = 32 << 10;

/// One collective on one rank.
pub(crate) struct Collective<'a> {
    pub board: &'a mut Board,
    pub folder: &'a mut Folder,
    pub geometry: Geometry,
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
fn put(outbox: &mut [u8], at: usize, bytes: &[u8]) {
    outbox[at..at + bytes.len()].copy_from_slice(bytes);
}

#[inline]
fn take(out: &mut [u8], inbox: Inbox<'_>, rank: usize, at: usize) {
    out.copy_from_slice(inbox.read(rank, at, out.len()));
}

/// The operands of a fold: `own` for this rank, and `len` bytes at `at` in each peer's slot.
#[inline]
fn operands<'a>(
    (rank, size): (usize, usize),
    own: Operand<'a>,
    inbox: Inbox<'a>,
    (at, len): (usize, usize),
) -> impl Iterator<Item = Operand<'a>> {
    (0..size).map(move |r| if r == rank { own } else { Operand::Bytes(inbox.read(r, at, len)) })
}

impl Collective<'_> {
    #[inline]
    pub fn run(self, buffers: Buffers<'_>) -> Result<Verdict> {
        match self.call.pattern {
            Pattern::Barrier => self.board.run(self.call.fingerprint, (1, 0), self.wait, |_| {}),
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
        let chunk = (wanted / ways).min(self.call.chunk_limit).max(LINE) / LINE * LINE;
        (longest.div_ceil(chunk), chunk)
    }

    #[inline]
    fn one_way_chunk(len: usize) -> usize {
        (len / STAGES).clamp(LEAST_STAGE, CHUNK)
    }

    /// All-reduce, or reduce to `root`.
    #[inline]
    fn reduce(
        self,
        reduction: Reduction,
        root: Option<usize>,
        data: Buffers<'_>,
    ) -> Result<Verdict> {
        let (rank, size, len) = (self.rank, self.geometry.size, data.output.len());
        if len.saturating_mul(size) > ONE_ROUND.min(self.call.chunk_limit) {
            return self.reduce_in_slices(reduction, root, data);
        }
        self.board.run(self.call.fingerprint, (1, len), self.wait, |step| {
            if step.index == 0 {
                step.outbox.copy_from_slice(data.source());
            } else if root.is_none_or(|root| root == rank) {
                let own = data.input.map_or(Operand::Output, Operand::Bytes);
                let operands = operands((rank, size), own, step.inbox, (0, len));
                self.folder.fold(reduction, data.output, None, operands);
            }
        })
    }

    /// Each rank reduces one slice of the buffer. Its slot offers each peer a chunk of that peer's
    /// slice and, in its own place, the result for the chunk before.
    fn reduce_in_slices(
        self,
        reduction: Reduction,
        root: Option<usize>,
        data: Buffers<'_>,
    ) -> Result<Verdict> {
        let (rank, size, len) = (self.rank, self.geometry.size, data.output.len());
        let slice = len.div_ceil(size).next_multiple_of(LINE);
        let (rounds, chunk) = self.plan(slice, size, CHUNK);
        let window = |owner, index| {
            let window = Parts::Even(slice).window(owner, index * chunk, chunk);
            window.start.min(len)..window.end.min(len)
        };
        let keeps = root.is_none_or(|root| root == rank);
        self.board.run(self.call.fingerprint, (rounds + 1, size * chunk), self.wait, |step| {
            let Step { index, inbox, outbox } = step;
            if let Some(own) = index.checked_sub(1).map(|before| window(rank, before)) {
                let (place, result) = ((rank * chunk, own.len()), &mut outbox[rank * chunk..]);
                if keeps {
                    let input =
                        data.input.map_or(Operand::Output, |i| Operand::Bytes(&i[own.clone()]));
                    let operands = operands((rank, size), input, inbox, place);
                    let echo = root.is_none().then_some(result);
                    self.folder.fold(reduction, &mut data.output[own], echo, operands);
                } else {
                    let input = Operand::Bytes(&data.source()[own]);
                    let operands = operands((rank, size), input, inbox, place);
                    self.folder.fold(reduction, &mut result[..place.1], None, operands);
                }
            }
            for peer in (rank + 1..size).chain(0..rank) {
                if let Some(reduced) = index.checked_sub(2).filter(|_| keeps) {
                    take(&mut data.output[window(peer, reduced)], inbox, peer, peer * chunk);
                }
                put(outbox, peer * chunk, &data.source()[window(peer, index)]);
            }
        })
    }

    fn reduce_scatter(self, reduction: Reduction, parts: Parts, data: Buffers) -> Result<Verdict> {
        let (rank, size, input) = (self.rank, self.geometry.size, data.input.unwrap_or_default());
        let (rounds, chunk) = self.plan(parts.longest(), size, CHUNK);
        self.board.run(self.call.fingerprint, (rounds, size * chunk), self.wait, |step| {
            if let Some(before) = step.index.checked_sub(1) {
                let own = &input[parts.window(rank, before * chunk, chunk)];
                let place = (rank * chunk, own.len());
                let operands = operands((rank, size), Operand::Bytes(own), step.inbox, place);
                let out = chunk_of(data.output.len(), before, chunk);
                self.folder.fold(reduction, &mut data.output[out], None, operands);
            }
            for peer in (0..size).filter(|&peer| peer != rank) {
                put(
                    step.outbox,
                    peer * chunk,
                    &input[parts.window(peer, step.index * chunk, chunk)],
                );
            }
        })
    }

    fn broadcast(self, root: usize, data: &mut [u8]) -> Result<Verdict> {
        let len = data.len();
        let (rounds, chunk) = self.plan(len, 1, Self::one_way_chunk(len));
        self.board.run(self.call.fingerprint, (rounds, chunk), self.wait, |step| {
            if self.rank == root {
                put(step.outbox, 0, &data[chunk_of(len, step.index, chunk)]);
            } else if let Some(before) = step.index.checked_sub(1) {
                take(&mut data[chunk_of(len, before, chunk)], step.inbox, root, 0);
            }
        })
    }

    /// All-gather, or gather to `root`.
    fn gather(self, parts: Parts<'_>, root: Option<usize>, data: Buffers<'_>) -> Result<Verdict> {
        let (rank, size) = (self.rank, self.geometry.size);
        let (rounds, chunk) = self.plan(parts.longest(), 1, CHUNK);
        self.board.run(self.call.fingerprint, (rounds, chunk), self.wait, |step| {
            let own = |input: &'_ [u8], index| chunk_of(input.len(), index, chunk);
            if let Some(before) = step.index.checked_sub(1)
                && root.is_none_or(|root| root == rank)
            {
                let window = |owner| parts.window(owner, before * chunk, chunk);
                if let Some(input) = data.input {
                    data.output[window(rank)].copy_from_slice(&input[own(input, before)]);
                }
                for peer in (rank + 1..size).chain(0..rank) {
                    take(&mut data.output[window(peer)], step.inbox, peer, 0);
                }
            }
            if root != Some(rank) {
                let next = match data.input {
                    Some(input) => &input[own(input, step.index)],
                    None => &data.output[parts.window(rank, step.index * chunk, chunk)],
                };
                put(step.outbox, 0, next);
            }
        })
    }

    fn scatter(self, root: usize, data: Buffers<'_>) -> Result<Verdict> {
        let (rank, size, len) = (self.rank, self.geometry.size, data.output.len());
        let (parts, input) = (Parts::Even(len), data.input.unwrap_or_default());
        let (rounds, chunk) = self.plan(len, size, CHUNK);
        self.board.run(self.call.fingerprint, (rounds, size * chunk), self.wait, |step| {
            let window = |owner, index| &input[parts.window(owner, index * chunk, chunk)];
            if let Some(before) = step.index.checked_sub(1) {
                let out = &mut data.output[chunk_of(len, before, chunk)];
                match rank == root {
                    true => out.copy_from_slice(window(rank, before)),
                    false => take(out, step.inbox, root, rank * chunk),
                }
            }
            for peer in (0..size).filter(|&peer| rank == root && peer != root) {
                put(step.outbox, peer * chunk, window(peer, step.index));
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
        let (rank, size, input) = (self.rank, self.geometry.size, data.input.unwrap_or_default());
        let (rounds, chunk) = self.plan(longest, size, CHUNK);
        self.board.run(self.call.fingerprint, (rounds, size * chunk), self.wait, |step| {
            let sent = |to, index| &input[send.window(to, index * chunk, chunk)];
            for peer in (rank..size).chain(0..rank) {
                if let Some(before) = step.index.checked_sub(1) {
                    let out = &mut data.output[recv.window(peer, before * chunk, chunk)];
                    match peer == rank {
                        true => out.copy_from_slice(sent(rank, before)),
                        false => take(out, step.inbox, peer, rank * chunk),
                    }
                }
                if peer != rank {
                    put(step.outbox, peer * chunk, sent(peer, step.index));
                }
            }
        })
    }
}
