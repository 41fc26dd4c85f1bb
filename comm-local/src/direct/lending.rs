//! Lends a message's data to its receiver, which then reads it in place. The frame carries only the
//! data's location.
//!
//! A sender whose call fails may change the data while the receiver is reading it. That is harmless
//! between processes: the core sends the last bytes as a copy after the rest have been read, so the
//! receive cannot succeed. But a thread may also free the data. So threads follow the protocol of
//! `access`, with words of their own.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;

use comm_core::Result;
use comm_core::wait::sleep_until;

use super::access::Flag;
use super::span::{PeerSegments, Span, malformed};
use crate::location::Location;
use crate::region::{READING_AT, Region, WITHDRAWN_AT};

/// Where lent data is: its offset or address, its length, and the order of its segment.
pub(crate) type Reference = [[u8; 8]; 3];

/// The state of one link's loans, in both directions.
#[derive(Default)]
pub(crate) struct Lending {
    segments: PeerSegments,
    has_lent: bool,
}

impl Lending {
    /// Returns a reference through which a peer can read `bytes`, or `None` if peers cannot reach
    /// them.
    pub fn refer(region: &Region, bytes: &[u8]) -> Option<Reference> {
        let at = match &region.node.process {
            Some(process) => process.find(bytes)?.location,
            None => Span::of(bytes).location(),
        };
        Some([at.offset, bytes.len() as u64, at.order.into()].map(u64::to_ne_bytes))
    }

    pub fn note_loan(&mut self) {
        self.has_lent = true;
    }

    /// Calls `take` with the bytes that `peer` has lent. Returns `None` if `peer` has withdrawn
    /// them.
    #[inline(never)]
    pub fn read<T>(
        &mut self,
        region: &Region,
        peer: usize,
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
        if region.status_word(peer, WITHDRAWN_AT).load(Relaxed) != 0 {
            return Ok(None);
        }
        // SAFETY: a thread leaves its bytes alone until the frame has been taken or the flag has
        // fallen. A process's bytes stay mapped here, and if it changes them the receive fails.
        let bytes = unsafe { span.get(0..span.len) };
        take(bytes).map(Some)
    }

    /// Ends all of this rank's loans for good. A thread also waits until no peer is reading its
    /// memory.
    pub fn withdraw(&self, region: &Region) {
        if !self.has_lent {
            return;
        }
        region.status_word(region.rank, WITHDRAWN_AT).store(1, Relaxed);
        fence(SeqCst);
        // Pairs with the drop of a `Flag`.
        let is_reading =
            |peer| region.status_word(peer, READING_AT).load(Acquire) == region.rank as u32 + 1;
        if region.node.is_thread() {
            sleep_until(None, || !(0..region.geometry.size).any(is_reading));
        }
    }
}
