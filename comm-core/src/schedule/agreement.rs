//! The round that opens every collective, and that is all of a small one.
//!
//! It is an all-gather whose steps depend only on the layout: up a binomial tree to each machine's first
//! rank, circulant among those, and down the trees again. So only one rank of a machine uses the network.
//! Each message is a header, which merges the fingerprints received so far, and then the inputs of the sender
//! and of the ranks that follow it. A small call is finished from those inputs, folded in rank order.
//!
//! The header, little-endian: the fingerprint's call (8 bytes) and shape (4), then 1 if they differ (4).

use std::ops::Range;

use super::{Execution, Team, circulant};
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

/// Where each rank's input is once all have been gathered, in the topology's `rotated` order.
#[derive(Default)]
pub(super) struct InputOffsets(Vec<usize>);

impl InputOffsets {
    /// Those of this call, if it is small. Ranks whose fingerprints agree get the same answer.
    pub fn of(&mut self, run: &Execution<'_>, data: &Buffers<'_>) -> Option<&Self> {
        let mut total = 0usize;
        self.0.clear();
        self.0.push(0);
        for &rank in &run.topology.rotated {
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
        let (topology, size) = (self.topology, self.size);
        let Team { ranks: here, me } = topology.local();
        let start_of = |place: usize| offsets.map_or(0, |offsets| offsets.0[place]);
        // On the way up, a rank's message starts with its own input.
        let up_to = |place: usize| start_of(place) - start_of(me);
        self.gathered()
            .offer(data, &mut self.wire.agreement_buffers().0[HEADER..][..up_to(me + 1)]);

        let mut merged = Some(self.call.fingerprint);
        let subtree =
            if me == 0 { here.len().next_power_of_two() } else { 1 << me.trailing_zeros() };
        let end_of_subtree = |root: usize, span: usize| up_to(here.len().min(root + span));
        let children =
            (0..subtree.ilog2()).map(|level| 1 << level).filter(|span| me + span < here.len());
        for span in children.clone() {
            let added = up_to(me + span)..end_of_subtree(me + span, span);
            self.swap(&mut merged, None, Some((here[me + span], added)))?;
        }
        if me > 0 {
            let (parent, all) = (here[me - subtree], 0..start_of(size));
            self.swap(
                &mut merged,
                Some((parent, end_of_subtree(me, subtree))),
                Some((parent, all)),
            )?;
        } else if let Some(leaders) = topology.rail() {
            let machines_end = |count: usize| start_of(topology.rotated_starts[count]);
            for (distance, count) in circulant::steps(leaders.ranks.len()).rev() {
                let added = machines_end(distance)..machines_end(distance + count);
                let (to, from) = (leaders.behind(distance), leaders.ahead(distance));
                self.swap(&mut merged, Some((to, machines_end(count))), Some((from, added)))?;
            }
        }
        for span in children.rev() {
            self.swap(&mut merged, Some((here[me + span], start_of(size))), None)?;
        }
        Ok(if merged.is_some() { Verdict::Done } else { Verdict::Differ })
    }

    /// Sends a peer that many bytes of the inputs gathered so far, and fills a range of them from another.
    #[inline]
    fn swap(
        &mut self,
        merged: &mut Option<Fingerprint>,
        send: Option<(usize, usize)>,
        receive: Option<(usize, Range<usize>)>,
    ) -> Result<()> {
        self.wire.agreement_buffers().0[..HEADER].copy_from_slice(&encode(*merged));
        let ((to, len), (from, added)) = (send.unzip(), receive.unzip());
        self.wire.swap_agreement(to, HEADER + merged.and(len).unwrap_or(0), from)?;
        if let Some(added) = added {
            let (gathered, received) = self.wire.agreement_buffers();
            *merged = merged.zip(decode(received)).and_then(|(ours, theirs)| ours.merge(theirs));
            gathered[HEADER..][added.clone()].copy_from_slice(&received[HEADER..][..added.len()]);
        }
        Ok(())
    }

    pub(super) fn finish_small(&mut self, offsets: &InputOffsets, data: Buffers<'_>) {
        let (places, call) = (&self.topology.rotated_place, self.gathered());
        let all = &self.wire.agreement_buffers().0[HEADER..];
        let input = |of: usize| &all[Parts::Uneven(&offsets.0).range(places[of])];
        call.finish(input, data, self.reducer);
    }
}
