//! What a rank tells its peers of its buffers, and how they find them.
//!
//! An offer is a list of 64-bit words. The first three describe the bytes that peers may read:
//! their location, their length, and the order of their segment. The next three describe the bytes
//! that peers may write. In an uneven all-to-all, the start of each rank's part follows. A location
//! is an address for a thread, and an offset in the shared file for a process.

use std::ops::Range;

use comm_core::Result;
use comm_core::backend::{Buffers, Call, Parts, Pattern};

use super::span::{PeerSegments, Span, malformed};
use crate::location::Location;
use crate::os::{Process, page_size};
use crate::region::Region;
use crate::slots::Inbox;

/// The shortest call that is offered. In a shorter one, the extra round at the end would cost more
/// than the saved copy.
const LEAST_BYTES: usize = 16 << 10;

/// A *ragged* buffer shares its first or last page with other data, so those two pages must go
/// through the slots. Offering a ragged buffer is worth that extra work only if the buffer has at
/// least this many pages.
const LEAST_RAGGED_PAGES: usize = 16;

// The indices of an offer's words. The source and the target each have an offset, a length and an
// order, in that sequence.
const SOURCE_AT: usize = 0;
const TARGET_AT: usize = 3;
const LAST_WORD_AT: usize = WORDS - 1;
const WORDS: usize = 6;

/// This bit is set in the last word if the written buffer is ragged.
const RAGGED: u64 = 1 << 8;

/// What one rank gives to a call, and where its result goes.
#[derive(Clone, Copy, Default)]
pub(super) struct Spans {
    pub source: Span,
    pub target: Span,
}

/// Where a rank's buffers are, as its offer tells the peers.
struct Placement {
    source: Location,
    target: Location,
    /// The addresses of the pages that peers may write.
    written_pages: Range<usize>,
    /// True if the written buffer begins or ends in a page that also holds other data.
    is_ragged: bool,
}

/// What peers do with one rank's buffers.
#[derive(Clone, Copy)]
struct Usage {
    is_read: bool,
    is_written: bool,
}

impl Usage {
    fn of(pattern: Pattern<'_>, rank: usize) -> Self {
        match pattern {
            Pattern::AllReduce(_) => Self { is_read: true, is_written: true },
            Pattern::Reduce { root, .. } => Self { is_read: true, is_written: rank == root },
            Pattern::Broadcast { root } => Self { is_read: rank == root, is_written: rank != root },
            Pattern::Gather { root } => Self { is_read: rank != root, is_written: false },
            _ => Self { is_read: true, is_written: false },
        }
    }
}

/// Finds a process's buffers in the shared file. Returns `None` if they cannot be offered.
fn find_shared(process: &Process, source: &[u8], target: &[u8], usage: Usage) -> Option<Placement> {
    let found_source = process.find(source);
    let found_target = process.find(target);
    let needs_source = usage.is_read && !source.is_empty();
    if needs_source && found_source.is_none() {
        return None;
    }
    // If neither buffer is from `alloc`, the peers' buffers probably are not either, and an offer
    // would only waste a round.
    if found_source.is_none() && found_target.is_none() {
        return None;
    }
    let mut written_pages = 0..0;
    let mut is_ragged = false;
    if usage.is_written {
        written_pages = found_target.as_ref()?.own_pages.clone();
        let all = target.as_ptr_range();
        is_ragged = written_pages.start > all.start.addr() || written_pages.end < all.end.addr();
        if is_ragged && target.len() < LEAST_RAGGED_PAGES * page_size() {
            return None;
        }
    }
    Some(Placement {
        source: found_source.map(|found| found.location).unwrap_or_default(),
        target: found_target.map(|found| found.location).unwrap_or_default(),
        written_pages,
        is_ragged,
    })
}

/// One rank's offer of its buffers for one call.
pub(crate) struct Offer<'a> {
    pattern: Pattern<'a>,
    size: usize,
    own: Spans,
    words: [u64; WORDS],
    /// The pages that other processes may write, by address.
    pub(super) written_pages: Range<usize>,
}

impl<'a> Offer<'a> {
    /// Makes an offer of `data`. Returns `None` if the call is short, or if peers cannot reach the
    /// buffers.
    #[inline(always)]
    pub fn new(region: &Region, call: &Call<'a>, data: &mut Buffers<'_>) -> Option<Self> {
        let longest = data.output.len().max(data.source().len());
        let is_long = longest >= LEAST_BYTES.min(call.chunk_limit) && region.geometry.size > 1;
        if is_long { Self::of_long(region, call.pattern, data) } else { None }
    }

    /// The part of `new` that runs only for long calls. It locates the buffers and encodes them as
    /// the offer's words. A buffer that peers do not use is given the length 0.
    #[inline(never)]
    fn of_long(region: &Region, pattern: Pattern<'a>, data: &mut Buffers<'_>) -> Option<Self> {
        let usage = Usage::of(pattern, region.rank);
        // If the call is in place, this part of the output is its input.
        let in_place = match pattern {
            Pattern::AllGather(parts) => parts.range(region.rank),
            _ => 0..data.output.len(),
        };
        let mut in_file = None;
        if let Some(process) = &region.node.process {
            let source = data.input.unwrap_or_else(|| &data.output[in_place.clone()]);
            in_file = Some(find_shared(process, source, data.output, usage)?);
        }

        // The spans hold no borrow. They stay valid because nothing uses `data` again until the
        // peers have finished.
        let target = Span::of(&raw mut *data.output);
        let source = match data.input {
            Some(input) => Span::of(input),
            None => target.part(in_place.start, in_place.len())?,
        };
        // A thread gives plain addresses.
        let placement = in_file.unwrap_or(Placement {
            source: source.location(),
            target: target.location(),
            written_pages: 0..0,
            is_ragged: false,
        });
        let words = [
            placement.source.offset,
            if usage.is_read { source.len as u64 } else { 0 },
            placement.source.order.into(),
            placement.target.offset,
            if usage.is_written { target.len as u64 } else { 0 },
            u64::from(placement.target.order) | if placement.is_ragged { RAGGED } else { 0 },
        ];
        Some(Self {
            pattern,
            size: region.geometry.size,
            own: Spans { source, target },
            words,
            written_pages: placement.written_pages,
        })
    }

    /// In an uneven all-to-all, the offset of each rank's part in this rank's input. Empty for any
    /// other call.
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
        let (places, _) = record.as_chunks_mut();
        for (place, word) in places.iter_mut().zip(words) {
            *place = word.to_ne_bytes();
        }
    }
}

/// The buffers of the current call, and the peers' segments that a group has mapped.
#[derive(Default)]
pub(crate) struct PeerBuffers {
    /// Every rank's buffers. In an all-to-all, a source is only the part that is meant for this
    /// rank.
    pub(super) spans: Vec<Spans>,
    pub(super) is_ragged: bool,
    segments: PeerSegments,
}

impl PeerBuffers {
    /// Reads every rank's offer from `inbox`, and maps the buffers that they name.
    pub(super) fn map(&mut self, region: &Region, offer: &Offer, inbox: Inbox<'_>) -> Result<()> {
        self.spans.clear();
        self.is_ragged = false;
        for rank in 0..offer.size {
            let (record, _) = inbox.read(rank, 0, offer.record_len()).as_chunks::<8>();
            let word = |index: usize| u64::from_ne_bytes(record[index]);
            self.is_ragged |= (word(LAST_WORD_AT) & RAGGED) != 0;
            let mut span = |at: usize| {
                let [offset, len, order] = [at, at + 1, at + 2].map(word);
                // The cast also cuts off the `RAGGED` bit.
                let location = Location { offset, order: order as u8 };
                self.segments.reach(region, rank, location, len as usize)
            };
            let mut spans = if rank == region.rank {
                offer.own
            } else {
                Spans { source: span(SOURCE_AT)?, target: span(TARGET_AT)? }
            };
            if let Pattern::AllToAll { send, recv, .. } = offer.pattern {
                // Narrow `rank`'s source to the part that is meant for this rank.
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
