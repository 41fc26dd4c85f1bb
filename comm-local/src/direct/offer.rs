//! What a rank tells its peers of its buffers, and how they find them.
//!
//! The record is in words: for the bytes that peers read and then for those that they write, the place, the
//! length and the segment's order; then, in an uneven all-to-all, where each rank's part starts. A thread
//! gives addresses, and a process offsets in the shared file.

use std::ops::Range;

use comm_core::Result;
use comm_core::backend::{Buffers, Call, Parts, Pattern};
use rustix::param::page_size;

use super::exports::{Location, find};
use super::span::{Segments, Span, malformed};
use crate::region::Region;
use crate::slots::Inbox;

/// In a shorter call, the round that ends it would cost more than the copy saves.
const LEAST_BYTES: usize = 16 << 10;

/// A buffer that shares its first or last page is offered only if it has this many, since those are staged.
const LEAST_RAGGED_PAGES: usize = 16;

const WORDS: usize = 6;
/// In the word of the order: the buffer shares a page with other data, so peers must not write its ends.
const RAGGED: u64 = 1 << 8;

/// What one rank gives to a call, and where its result goes.
#[derive(Clone, Copy, Default)]
pub(super) struct Spans {
    pub source: Span,
    pub target: Span,
}

pub(crate) struct Offer<'a> {
    pattern: Pattern<'a>,
    size: usize,
    own: Spans,
    words: [u64; WORDS],
    /// The pages that other processes may write, by address.
    pub(super) written_pages: Range<usize>,
}

impl<'a> Offer<'a> {
    /// `None` if the call is short, or if peers cannot reach the buffers.
    #[inline(always)]
    pub fn new(region: &Region, call: &Call<'a>, data: &mut Buffers<'_>) -> Option<Self> {
        let longest = data.output.len().max(data.source().len());
        let is_long = longest >= LEAST_BYTES.min(call.chunk_limit) && region.geometry.size > 1;
        is_long.then(|| Self::of_long(region, call.pattern, data))?
    }

    #[inline(never)]
    fn of_long(region: &Region, pattern: Pattern<'a>, data: &mut Buffers<'_>) -> Option<Self> {
        let (rank, token) = (region.rank, region.node.arena().token);
        let in_place = match pattern {
            Pattern::AllGather(parts) => parts.range(rank),
            _ => 0..data.output.len(),
        };
        let (is_read, is_written) = match pattern {
            Pattern::AllReduce(_) => (true, true),
            Pattern::Reduce { root, .. } => (true, rank == root),
            Pattern::Broadcast { root } => (rank == root, rank != root),
            Pattern::Gather { root } => (rank != root, false),
            _ => (true, false),
        };
        let (mut locations, mut written_pages, mut ragged) = (None, 0..0, 0);
        if region.node.heap.is_some() {
            let source = data.input.unwrap_or_else(|| &data.output[in_place.clone()]);
            let (read, written) = (find(token, source), find(token, data.output));
            if read.is_none() && (written.is_none() || is_read && !source.is_empty()) {
                return None;
            } else if is_written {
                written_pages = written.as_ref()?.own_pages.clone();
                let all = data.output.as_ptr_range();
                let is_ragged =
                    written_pages.start > all.start.addr() || written_pages.end < all.end.addr();
                if is_ragged && data.output.len() < LEAST_RAGGED_PAGES * page_size() {
                    return None;
                }
                ragged = if is_ragged { RAGGED } else { 0 };
            }
            locations =
                Some([read, written].map(|it| it.map(|it| it.location).unwrap_or_default()));
        }
        // Nothing uses `data` again until the peers have finished.
        let target = Span::of(&raw mut *data.output);
        let source = data.input.map(|input| Span::of(input));
        let source = source.or_else(|| target.part(in_place.start, in_place.len()))?;
        let [read, written] = locations.unwrap_or([source, target].map(Span::location));
        let words = [
            [read.offset, if is_read { source.len as u64 } else { 0 }, read.order.into()],
            [
                written.offset,
                if is_written { target.len as u64 } else { 0 },
                u64::from(written.order) | ragged,
            ],
        ];
        let (size, own) = (region.geometry.size, Spans { source, target });
        Some(Self {
            pattern,
            size,
            own,
            words: std::array::from_fn(|at| words[at / 3][at % 3]),
            written_pages,
        })
    }

    fn uneven_starts(&self) -> &'a [usize] {
        match self.pattern {
            Pattern::AllToAll { send: Parts::Uneven(starts), .. } => &starts[..self.size],
            _ => &[],
        }
    }

    pub(super) fn record_len(&self) -> usize {
        8 * (WORDS + self.uneven_starts().len())
    }

    pub(super) fn encode(&self, record: &mut [u8]) {
        let words = self.words.into_iter().chain(self.uneven_starts().iter().map(|&at| at as u64));
        record
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(words)
            .for_each(|(to, word)| *to = word.to_ne_bytes());
    }
}

/// The buffers of the current call, and the peers' segments that a group has mapped.
#[derive(Default)]
pub(crate) struct Peers {
    /// By rank. In an all-to-all, a source is only the part for this rank.
    pub(super) spans: Vec<Spans>,
    pub(super) is_ragged: bool,
    segments: Segments,
}

impl Peers {
    /// Reads the ranks' offers.
    pub(super) fn map(&mut self, region: &Region, offer: &Offer, inbox: Inbox<'_>) -> Result<()> {
        self.spans.clear();
        self.is_ragged = false;
        for rank in 0..offer.size {
            let record = inbox.read(rank, 0, offer.record_len()).as_chunks().0;
            let word = |index: usize| u64::from_ne_bytes(record[index]);
            self.is_ragged |= word(5) & RAGGED != 0;
            let mut span = |first| {
                let location = Location { offset: word(first), order: word(first + 2) as u8 };
                self.segments.reach(region, rank, location, word(first + 1) as usize)
            };
            let mut spans = match rank == region.rank {
                true => offer.own,
                false => Spans { source: span(0)?, target: span(3)? },
            };
            if let Pattern::AllToAll { send, recv, .. } = offer.pattern {
                let start = match send {
                    Parts::Even(len) => region.rank * len,
                    Parts::Uneven(_) => word(WORDS + region.rank) as usize,
                };
                let part = spans.source.part(start, recv.range(rank).len());
                spans.source = part.ok_or_else(|| malformed(rank))?;
            }
            self.spans.push(spans);
        }
        Ok(())
    }
}
