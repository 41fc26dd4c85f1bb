//! Lends a message's data to its receiver, which then reads it in place. The frame carries only the
//! data's location.
//!
//! A sender whose call fails may change the data while the receiver is reading it. Between
//! processes, such a change is harmless: the core sends a message's last bytes as a copy, and only
//! after the lent bytes have been read, so the receive cannot succeed with changed data. But a
//! sender that is a thread may also free the data. So threads use the same flag-and-mark protocol
//! as the `access` module, with the status words `READING_AT` and `WITHDRAWN_AT`.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;

use comm_core::Result;
use comm_core::wait::sleep_until;

use super::access::Flag;
use super::span::{PeerSegments, Span, malformed};
use crate::location::Location;
use crate::region::{READING_AT, Region, WITHDRAWN_AT};

/// Where lent data is, as three 64-bit words: the `offset` of the data's [`Location`], the data's
/// length, and the location's `order`.
pub(crate) type Reference = [[u8; 8]; 3];

/// The value of a reader's flag while it reads what `lender` has lent. It is never 0, which stands
/// for a lowered flag.
fn reading_from(lender: usize) -> u32 {
    lender as u32 + 1
}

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
        let (words, _) = reference.as_chunks::<8>();
        let words = Reference::try_from(words).map_err(|_| malformed(peer))?;
        let [offset, len, order] = words.map(u64::from_ne_bytes);
        let location = Location { offset, order: order as u8 };
        let span = self.segments.reach(region, peer, location, len as usize)?;
        let _flag = Flag::raise(region.status_word(region.rank, READING_AT), reading_from(peer));
        // Pairs with the fence in `withdraw`.
        fence(SeqCst);
        let is_withdrawn = region.status_word(peer, WITHDRAWN_AT).load(Relaxed) != 0;
        if is_withdrawn {
            return Ok(None);
        }
        // SAFETY: if the lender is a thread, it leaves the bytes alone until the frame has been
        // taken, or until `withdraw` sees that `_flag` was dropped. If the lender is a process, the
        // bytes stay mapped in this process, and the receive fails if the lender changes them.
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
            |peer| region.status_word(peer, READING_AT).load(Acquire) == reading_from(region.rank);
        if region.node.is_thread() {
            sleep_until(None, || !(0..region.geometry.size).any(is_reading));
        }
    }
}
