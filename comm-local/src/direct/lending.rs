//! A message's data that the receiver reads where it is. The frame says only where that is.
//!
//! The core sends a message's end as a copy, once the rest has been read, so a receive cannot succeed on bytes
//! that a failed sender has since changed. A thread's bytes may also be freed then, so threads keep to the
//! protocol of `access`, with words of their own.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;

use comm_core::Result;
use comm_core::wait::sleep_until;

use super::access::Flag;
use super::exports::{Location, find};
use super::span::{Segments, Span, malformed};
use crate::region::{READING_AT, Region, WITHDRAWN_AT};

/// The place, the length and the segment's order.
pub(crate) type Reference = [[u8; 8]; 3];

/// One link's loans, both ways.
#[derive(Default)]
pub(crate) struct Lending {
    segments: Segments,
    has_lent: bool,
}

impl Lending {
    /// `None` if peers cannot reach `bytes`.
    pub fn refer(region: &Region, bytes: &[u8]) -> Option<Reference> {
        let at = match region.node.heap {
            Some(_) => find(region.node.arena().token, bytes)?.location,
            None => Span::of(bytes).location(),
        };
        Some([at.offset, bytes.len() as u64, at.order.into()].map(u64::to_ne_bytes))
    }

    pub fn note_loan(&mut self) {
        self.has_lent = true;
    }

    /// Shows `take` the bytes that `peer` has lent, unless it has withdrawn them.
    #[inline(never)]
    pub fn read<T>(
        &mut self,
        (region, peer): (&Region, usize),
        reference: &[u8],
        take: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<Option<T>> {
        let words = Reference::try_from(reference.as_chunks().0).map_err(|_| malformed(peer))?;
        let [offset, len, order] = words.map(u64::from_ne_bytes);
        let span = self.segments.reach(
            region,
            peer,
            Location { offset, order: order as u8 },
            len as usize,
        )?;
        let flag = Flag(region.status_word(region.rank, READING_AT));
        flag.0.store(peer as u32 + 1, Relaxed);
        // Pairs with the fence in `withdraw`.
        fence(SeqCst);
        let is_lent = region.status_word(peer, WITHDRAWN_AT).load(Relaxed) == 0;
        // SAFETY: a thread leaves them alone until the frame is taken or the flag has fallen. A process's stay
        // mapped, and if it changes them the receive fails.
        is_lent.then(|| take(unsafe { span.get(0..span.len) })).transpose()
    }

    /// Ends all of this rank's loans, for good.
    pub fn withdraw(&self, region: &Region) {
        if !self.has_lent {
            return;
        }
        region.status_word(region.rank, WITHDRAWN_AT).store(1, Relaxed);
        fence(SeqCst);
        // Pairs with the drop of a `Flag`.
        let is_reading =
            |peer| region.status_word(peer, READING_AT).load(Acquire) == region.rank as u32 + 1;
        sleep_until(None, || {
            region.node.heap.is_some() || !(0..region.geometry.size).any(is_reading)
        });
    }
}
