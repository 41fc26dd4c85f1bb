//! The round that opens every collective, and that is all of a small one.
//!
//! It is a circulant all-gather whose steps depend only on the number of ranks. Each message is a
//! header, which merges the fingerprints received so far, and then the inputs of the sender and of the
//! ranks that follow it. A small call is finished from those inputs, folded in rank order.
//!
//! The header, little-endian: the fingerprint's call (8 bytes) and shape (4), then 1 if they differ (4).

use super::{Execution, circulant};
use crate::backend::{Buffers, Fingerprint, Gathered, Parts, Pattern, Verdict};
use crate::base::Result;

const HEADER: usize = 16;

/// A call is small if all ranks' inputs together are no more than this.
const SMALL_CALL_BYTES: usize = 128 << 10;

/// The length of the longest agreement message.
pub const AGREEMENT_BYTES: usize = HEADER + SMALL_CALL_BYTES;

fn encode(merged: Option<Fingerprint>) -> [u8; HEADER] {
    let mut header = [0; HEADER];
    header[..12].copy_from_slice(&merged.unwrap_or_default().to_bytes());
    header[12] = merged.is_none().into();
    header
}

fn decode(message: &[u8]) -> Option<Fingerprint> {
    let (fingerprint, rest) = message.split_first_chunk()?;
    rest.starts_with(&[0; 4]).then(|| Fingerprint::from_bytes(*fingerprint))
}

/// Where each rank's input is in this rank's agreement message, starting with its own.
#[derive(Default)]
pub(super) struct InputOffsets(Vec<usize>);

impl InputOffsets {
    /// Those of this call, if it is small. Ranks whose fingerprints agree get the same answer.
    pub fn of(&mut self, run: &Execution<'_>, data: &Buffers<'_>) -> Option<&Self> {
        let mut total = 0usize;
        self.0.clear();
        self.0.push(0);
        for rank in (run.rank..run.size).chain(0..run.rank) {
            total = total.saturating_add(run.gathered().share(rank, data));
            self.0.push(total);
        }
        let uneven = matches!(run.call.pattern, Pattern::AllToAll { send: Parts::Uneven(_), .. });
        (!uneven && total <= SMALL_CALL_BYTES.min(run.call.chunk_limit)).then_some(self)
    }
}

impl<'a> Execution<'a> {
    #[inline]
    fn gathered(&self) -> Gathered<'a> {
        Gathered { pattern: self.call.pattern, rank: self.rank, size: self.size }
    }

    pub(super) fn agree(
        &mut self,
        offsets: Option<&InputOffsets>,
        data: &Buffers<'_>,
    ) -> Result<Verdict> {
        let (rank, size) = (self.rank, self.size);
        let end_of = |count: usize| HEADER + offsets.map_or(0, |offsets| offsets.0[count]);
        self.gathered().offer(data, &mut self.wire.agreement_buffers().0[HEADER..end_of(1)]);

        let mut merged = Some(self.call.fingerprint);
        for (distance, count) in circulant::steps(size).rev() {
            self.wire.agreement_buffers().0[..HEADER].copy_from_slice(&encode(merged));
            let len = if merged.is_some() { end_of(count) } else { HEADER };
            self.wire.swap_agreement(
                (rank + size - distance) % size,
                len,
                (rank + distance) % size,
            )?;
            let (gathered, received) = self.wire.agreement_buffers();
            merged = merged.zip(decode(received)).and_then(|(ours, theirs)| ours.merge(theirs));
            let added = &mut gathered[end_of(distance)..end_of(distance + count)];
            added.copy_from_slice(&received[HEADER..HEADER + added.len()]);
        }
        Ok(if merged.is_some() { Verdict::Done } else { Verdict::Differ })
    }

    pub(super) fn finish_small(&mut self, offsets: &InputOffsets, data: Buffers<'_>) {
        let (rank, size, call) = (self.rank, self.size, self.gathered());
        let all = &self.wire.agreement_buffers().0[HEADER..];
        let input = |of: usize| &all[Parts::Uneven(&offsets.0).range((of + size - rank) % size)];
        call.finish(input, data, self.reducer);
    }
}
