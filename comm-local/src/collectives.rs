//! Runs each collective as a pipeline of rounds over the slots.
//!
//! The data is cut into chunks. In step `i`, a rank reads the chunks `i - 1` that its peers have
//! published, and writes its own chunk `i`. A chunk past the end of the data is empty, so the first
//! and last steps need few special cases.
//!
//! Reductions fold in rank order, so they are always reproducible.

use std::ops::Range;

use comm_core::Result;
use comm_core::backend::{Buffers, Call, Parts, Pattern, Verdict};
use comm_core::kernel::{LEAST_STREAMED, copy, deliver, prefers_vectors, stream};
use comm_core::kernel::{Operand, Reducer, Reduction};
use comm_core::wait::Wait;

use crate::first_line::CACHE_LINE;
use crate::region::{FAN_IN, round_bytes};
use crate::slots::{Inbox, Plan, SlotArray, SlotStep};

/// The length of a chunk that all of a rank's peers read.
const CHUNK: usize = 128 << 10;

/// Unless it is short, a one-way transfer takes at least this many rounds, so reading overlaps
/// writing.
const STAGES: usize = 4;
const LEAST_STAGE: usize = 8 << 10;

/// If all ranks' buffers together are no longer than this, each rank reduces all of them. That
/// saves a round, which matters more than sharing out the arithmetic.
const ONE_ROUND: usize = 32 << 10;

/// An input this long is taken to be in main memory rather than in a cache.
const UNCACHED: usize = 8 << 20;

/// One collective on one rank.
pub(crate) struct SlotCall<'a> {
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

/// Fills `out` from the offset `at` in `rank`'s slot.
#[inline]
fn read_slot(out: &mut [u8], inbox: Inbox<'_>, rank: usize, at: usize) {
    copy(out, inbox.read(rank, at, out.len()));
}

/// Fills `out[part]` from the offset `at` in `rank`'s slot. The call only writes `out`, so the copy
/// may bypass the cache.
#[inline]
fn copy_from_peer(out: &mut [u8], part: Range<usize>, inbox: Inbox<'_>, rank: usize, at: usize) {
    let total_len = out.len();
    let from = inbox.read(rank, at, part.len());
    deliver(&mut out[part], from, total_len);
}

/// Fills `out[part]` from this rank's own input. The call only writes `out`, so the copy may bypass
/// the cache.
#[inline]
fn copy_own_part(out: &mut [u8], part: Range<usize>, from: &[u8]) {
    let total_len = out.len();
    deliver(&mut out[part], from, total_len);
}

/// Cuts each slot into one cell of `len` bytes for each reader. The writer's own cell comes first,
/// and then those of the ranks after it. So in a group of two, both ranks read and write the same
/// offset.
#[derive(Clone, Copy)]
struct Cells {
    rank: usize,
    size: usize,
    len: usize,
}

impl Cells {
    /// The offset of the cell for `reader` in `writer`'s slot.
    #[inline]
    fn at(self, writer: usize, reader: usize) -> usize {
        let ranks_after_writer =
            if reader >= writer { reader - writer } else { reader + self.size - writer };
        self.len * ranks_after_writer
    }

    /// The other ranks, starting after this one so that they do not all read one slot at once.
    #[inline]
    fn peers(self) -> impl Iterator<Item = usize> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }

    /// Copies `bytes` into this rank's cell for `peer`.
    #[inline]
    fn put(self, outbox: &mut [u8], peer: usize, bytes: &[u8]) {
        copy(&mut outbox[self.at(self.rank, peer)..], bytes);
    }

    /// The operands of a fold, in rank order: `own` for this rank, and for each peer, `len` bytes
    /// from the cell that the peer wrote for this rank.
    #[inline]
    fn operands<'a>(
        self,
        own: Operand<'a>,
        inbox: Inbox<'a>,
        len: usize,
    ) -> impl Iterator<Item = Operand<'a>> {
        (0..self.size).map(move |writer| {
            if writer == self.rank {
                own
            } else {
                Operand::Bytes(inbox.read(writer, self.at(writer, self.rank), len))
            }
        })
    }
}

impl SlotCall<'_> {
    #[inline]
    pub fn reborrow(&mut self) -> SlotCall<'_> {
        SlotCall { slots: self.slots, reducer: self.reducer, ..*self }
    }

    #[inline]
    pub fn run(self, buffers: Buffers<'_>) -> Result<Verdict> {
        match self.call.pattern {
            Pattern::Barrier => {
                self.slots.run(self.call.fingerprint, Plan::one_round(0), self.wait, |_| {})
            }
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

    /// Cuts parts of up to `longest` bytes into chunks, such that `ways` chunks together have about
    /// `wanted` bytes. Returns the number of chunks in a part, and their length.
    #[inline]
    fn cut_into_chunks(&self, longest: usize, ways: usize, wanted: usize) -> (usize, usize) {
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

    /// The layout in which all peers read the same bytes of a slot. Cells of length 0 all start at
    /// offset 0.
    #[inline]
    fn one_cell_for_all(&self) -> Cells {
        self.cells(0)
    }

    /// All-reduce, or reduce to `root`. A short buffer takes one round, in which every rank
    /// publishes its whole input. A longer buffer goes to `reduce_in_slices`.
    #[inline]
    fn reduce(self, reduction: Reduction, root: Option<usize>, data: Buffers) -> Result<Verdict> {
        let len = data.output.len();
        let one_round_limit = if self.size == 2 && root.is_none() {
            // Two ranks copy the same number of bytes whether or not they reduce in slices.
            2 * CHUNK
        } else if self.size > FAN_IN {
            // In a large group, it costs too much for each rank to read every other rank's slot.
            0
        } else {
            ONE_ROUND
        };
        if len.saturating_mul(self.size) > one_round_limit.min(self.call.chunk_limit) {
            return self.reduce_in_slices(reduction, root, data);
        }
        let cells = self.one_cell_for_all();
        self.slots.run(self.call.fingerprint, Plan::one_round(len), self.wait, |step| {
            if step.index == 0 {
                copy(step.outbox, data.source());
            } else if root.is_none_or(|root| root == cells.rank) {
                let own = data.input.map_or(Operand::Output, Operand::Bytes);
                let operands = cells.operands(own, step.inbox, len);
                self.reducer.fold(reduction, data.output, None, operands);
            }
        })
    }

    /// A long reduction, in which each rank reduces one slice of the buffer.
    ///
    /// In step `i`, a rank reduces chunk `i - 1` of its own slice into its own cell, and collects
    /// the peers' results for chunk `i - 2`. It also gives each peer chunk `i` of that peer's
    /// slice.
    fn reduce_in_slices(
        self,
        reduction: Reduction,
        root: Option<usize>,
        data: Buffers,
    ) -> Result<Verdict> {
        let Self { rank, size, .. } = self;
        let len = data.output.len();
        let slice = len.div_ceil(size).next_multiple_of(CACHE_LINE);
        let (chunks, chunk) = self.cut_into_chunks(slice, size, round_bytes(size));
        let window = |owner, index| {
            let window = Parts::Even(slice).window(owner, index * chunk, chunk);
            window.start.min(len)..window.end.min(len)
        };
        let cells = self.cells(chunk);
        let gets_result = root.is_none_or(|root| root == rank);
        let rounds = Plan { rounds: chunks + 1, slot_bytes: size * chunk };
        self.slots.run(self.call.fingerprint, rounds, self.wait, |step| {
            let SlotStep { index, inbox, outbox } = step;
            if index >= 1 {
                let own = window(rank, index - 1);
                let own_cell = &mut outbox[..own.len()];
                if len >= UNCACHED {
                    self.reducer.fetch_meanwhile(&data.source()[window(rank, index)]);
                }
                if gets_result {
                    let input = match data.input {
                        Some(input) => Operand::Bytes(&input[own.clone()]),
                        None => Operand::Output,
                    };
                    let operands = cells.operands(input, inbox, own.len());
                    let out = &mut data.output[own];
                    // In an all-reduce the peers need the result too, so it must also go into this
                    // rank's own cell. The fold writes that second copy (the "echo") as it goes,
                    // unless a separate `memcpy` is faster on this CPU.
                    let is_echoed = root.is_none() && prefers_vectors();
                    let echo = if is_echoed { Some(&mut *own_cell) } else { None };
                    self.reducer.fold(reduction, out, echo, operands);
                    if root.is_none() && !is_echoed {
                        copy(own_cell, out);
                    }
                } else {
                    let input = Operand::Bytes(&data.source()[own]);
                    let operands = cells.operands(input, inbox, own_cell.len());
                    self.reducer.fold(reduction, own_cell, None, operands);
                }
            }
            for peer in cells.peers() {
                if index >= 2 && gets_result {
                    read_slot(&mut data.output[window(peer, index - 2)], inbox, peer, 0);
                }
                cells.put(outbox, peer, &data.source()[window(peer, index)]);
            }
        })
    }

    /// In step `i`, a rank reduces chunk `i - 1` of its own part from the peers' cells, and gives
    /// each peer chunk `i` of that peer's part.
    fn reduce_scatter(self, reduction: Reduction, parts: Parts, data: Buffers) -> Result<Verdict> {
        let (rounds, chunk) =
            self.cut_into_chunks(parts.longest(), self.size, round_bytes(self.size));
        let cells = self.cells(chunk);
        let input = data.input.unwrap_or_default();
        let plan = Plan { rounds, slot_bytes: cells.size * chunk };
        self.slots.run(self.call.fingerprint, plan, self.wait, |step| {
            let window = |owner, index| &input[parts.window(owner, index * chunk, chunk)];
            if let Some(previous) = step.index.checked_sub(1) {
                let out = chunk_of(data.output.len(), previous, chunk);
                if input.len() >= UNCACHED {
                    self.reducer.fetch_meanwhile(window(cells.rank, step.index));
                }
                let operands = cells.operands(
                    Operand::Bytes(window(cells.rank, previous)),
                    step.inbox,
                    out.len(),
                );
                self.reducer.fold(reduction, &mut data.output[out], None, operands);
            }
            if step.index < rounds {
                for peer in cells.peers() {
                    cells.put(step.outbox, peer, window(peer, step.index));
                }
            }
        })
    }

    /// In step `i`, the root writes chunk `i` to its slot, while the other ranks copy chunk `i - 1`
    /// out of the root's slot.
    fn broadcast(self, root: usize, data: &mut [u8]) -> Result<Verdict> {
        let len = data.len();
        let stage_len = (len / STAGES).clamp(LEAST_STAGE, CHUNK);
        let (rounds, chunk) = self.cut_into_chunks(len, 1, stage_len);
        let plan = Plan { rounds, slot_bytes: chunk };
        self.slots.run(self.call.fingerprint, plan, self.wait, |step| {
            if self.rank == root {
                stream(step.outbox, &data[chunk_of(len, step.index, chunk)], len >= LEAST_STREAMED);
            } else if let Some(previous) = step.index.checked_sub(1) {
                copy_from_peer(data, chunk_of(len, previous, chunk), step.inbox, root, 0);
            }
        })
    }

    /// All-gather, or gather to `root`. In step `i`, the receiving ranks collect chunk `i - 1` of
    /// every part, and the sending ranks publish chunk `i` of their own part. `data.input` is
    /// `None` if this rank's part is already in place in the output.
    fn gather(self, parts: Parts<'_>, root: Option<usize>, data: Buffers<'_>) -> Result<Verdict> {
        let rank = self.rank;
        let cells = self.one_cell_for_all();
        let longest = parts.longest();
        let (rounds, chunk) = self.cut_into_chunks(longest, 1, CHUNK);
        let plan = Plan { rounds, slot_bytes: chunk };
        self.slots.run(self.call.fingerprint, plan, self.wait, |step| {
            if let Some(previous) = step.index.checked_sub(1)
                && root.is_none_or(|root| root == rank)
            {
                let window = |owner| parts.window(owner, previous * chunk, chunk);
                if let Some(input) = data.input {
                    let own = &input[chunk_of(input.len(), previous, chunk)];
                    copy_own_part(data.output, window(rank), own);
                }
                for peer in cells.peers() {
                    copy_from_peer(data.output, window(peer), step.inbox, peer, 0);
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

    /// In step `i`, the root writes chunk `i` of each peer's part into that peer's cell, and every
    /// rank stores chunk `i - 1` of its own part.
    fn scatter(self, root: usize, data: Buffers<'_>) -> Result<Verdict> {
        let rank = self.rank;
        let len = data.output.len();
        let (rounds, chunk) = self.cut_into_chunks(len, self.size, round_bytes(self.size));
        let cells = self.cells(chunk);
        let input = data.input.unwrap_or_default();
        let plan = Plan { rounds, slot_bytes: cells.size * chunk };
        self.slots.run(self.call.fingerprint, plan, self.wait, |step| {
            let window =
                |owner, index| &input[Parts::Even(len).window(owner, index * chunk, chunk)];
            if let Some(previous) = step.index.checked_sub(1) {
                let out = chunk_of(len, previous, chunk);
                if rank == root {
                    copy_own_part(data.output, out, window(rank, previous));
                } else {
                    copy_from_peer(data.output, out, step.inbox, root, cells.at(root, rank));
                }
            }
            if rank == root {
                for peer in cells.peers() {
                    let cell = &mut step.outbox[cells.at(root, peer)..];
                    stream(cell, window(peer, step.index), len >= LEAST_STREAMED);
                }
            }
        })
    }

    /// In step `i`, a rank stores chunk `i - 1` from every rank, and writes chunk `i` for each peer
    /// into that peer's cell. `longest` is the longest part on any rank, so all ranks run the same
    /// number of rounds.
    fn all_to_all(
        self,
        send: Parts,
        recv: Parts,
        longest: usize,
        data: Buffers,
    ) -> Result<Verdict> {
        let (rounds, chunk) = self.cut_into_chunks(longest, self.size, round_bytes(self.size));
        let rank = self.rank;
        let cells = self.cells(chunk);
        let input = data.input.unwrap_or_default();
        let plan = Plan { rounds, slot_bytes: cells.size * chunk };
        self.slots.run(self.call.fingerprint, plan, self.wait, |step| {
            let input_chunk = |to, index| &input[send.window(to, index * chunk, chunk)];
            if let Some(previous) = step.index.checked_sub(1) {
                let output_range = |from| recv.window(from, previous * chunk, chunk);
                copy_own_part(data.output, output_range(rank), input_chunk(rank, previous));
                for peer in cells.peers() {
                    let cell_at = cells.at(peer, rank);
                    copy_from_peer(data.output, output_range(peer), step.inbox, peer, cell_at);
                }
            }
            for peer in cells.peers() {
                cells.put(step.outbox, peer, input_chunk(peer, step.index));
            }
        })
    }
}
