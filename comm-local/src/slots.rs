//! Runs the protocol's rounds over a group's slots. The first round of a call also compares the
//! ranks' fingerprints, to check that all ranks are making the same call.

use std::sync::Arc;
use std::time::Duration;

use comm_core::Result;
use comm_core::backend::{Fingerprint, Verdict};
use comm_core::wait::{Awaited, ExitReason, MissingRank, Pace, Progress, Wait};

use crate::first_line::{read_fingerprint, write_fingerprint};
use crate::mapping::{Mapping, Memory};
use crate::outer::{Outer, blame, name};
use crate::prefetch::prefetch;
use crate::protocol::Round;
use crate::region::Region;
use crate::tree;

/// The shape of a call: how many rounds it takes, and how much of a slot each one fills.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub rounds: usize,
    pub slot_bytes: usize,
}

impl Plan {
    #[inline]
    pub fn one_round(slot_bytes: usize) -> Self {
        Self { rounds: 1, slot_bytes }
    }
}

/// One rank's view of its group's slots.
pub(crate) struct SlotArray<M: Memory = Mapping> {
    pub outer: Option<Box<dyn Outer>>,
    region: Arc<Region<M>>,
    round: Round,
    /// True from when this rank publishes a round until it has seen every peer publish that round.
    /// If the wait fails, the flag stays true, because no slot is safe to use again.
    in_round: bool,
}

/// What a rank works with between two rounds: it reads the previous round from `inbox`, and writes
/// its payload for the next round to `outbox`.
pub(crate) struct SlotStep<'a, M: Memory = Mapping> {
    /// The number of the next round in this call. In step 0 the inbox holds nothing to read. In the
    /// last step the outbox is never published.
    pub index: usize,
    pub inbox: Inbox<'a, M>,
    pub outbox: &'a mut [u8],
}

/// Every rank's slot of the round just completed.
pub(crate) struct Inbox<'a, M: Memory = Mapping> {
    region: &'a Region<M>,
    round: Round,
    len: usize,
}

impl<M: Memory> Copy for Inbox<'_, M> {}

impl<M: Memory> Clone for Inbox<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, M: Memory> Inbox<'a, M> {
    /// `len` bytes at `at` in `rank`'s slot.
    #[inline]
    pub fn read(self, rank: usize, at: usize, len: usize) -> &'a [u8] {
        let start = self.region.geometry.payload_at(rank, self.round, self.len);
        // SAFETY: this rank has seen every sequence number of the slot's round, so the writer has
        // finished. No rank fills the slot again until this rank publishes its next sequence
        // number, which happens only after the `SlotStep`, and so this borrow, has ended.
        let slot = unsafe { self.region.memory.bytes(start, self.len) };
        &slot[at..at + len]
    }
}

impl<M: Memory> SlotArray<M> {
    pub fn new(region: Arc<Region<M>>) -> Self {
        Self { outer: None, region, round: Round::default(), in_round: false }
    }

    /// The last round that this rank has entered.
    #[inline]
    pub fn round(&self) -> Round {
        self.round
    }

    /// Runs the rounds of `plan`, or one round if the plan has none. `step` is called before each
    /// round, and once more after the last round. If the ranks' fingerprints differ, this returns
    /// `Verdict::Differ` after the first round, without calling step 1.
    #[inline]
    pub fn run(
        &mut self,
        fingerprint: Fingerprint,
        plan: Plan,
        wait: &Wait<'_>,
        mut step: impl FnMut(SlotStep<'_, M>),
    ) -> Result<Verdict> {
        let region = &*self.region;
        let len = plan.slot_bytes;
        assert!(!self.in_round && len <= region.geometry.capacity, "the slots are misused");
        let rounds = plan.rounds.max(1);
        for index in 0.. {
            let geometry = region.geometry;
            let next = self.round.next();
            let own = geometry.slot_at(region.rank, next.slot());
            if index == rounds {
                // This is the last step, so prefetch the header that this rank's next call will
                // write. No peer polls that header until the peer makes its next call.
                prefetch::<true>(region.memory.word(own));
            }
            // SAFETY: this rank has seen every sequence number of the previous round, so all ranks
            // have finished reading this slot. No rank reads the slot again until `enter` publishes
            // the new sequence number below.
            let outbox = unsafe {
                region.memory.bytes_mut(geometry.payload_at(region.rank, next, len), len)
            };
            step(SlotStep { index, inbox: Inbox { region, round: self.round, len }, outbox });
            if index == rounds {
                break;
            }
            // The release store in `enter` publishes the payload and the fingerprint.
            write_fingerprint(&*region.memory, own, fingerprint);
            self.round.enter(region.memory.word(own));

            let round = self.round;
            let by_tree = geometry.has_tree();
            let outer = self.outer.as_deref();
            let mut arrivals = Arrivals { region, outer, round, by_tree, next: 0, lost: 0 };
            let is_last_to_arrive =
                if by_tree { tree::arrive(region, round) } else { arrivals.are_complete() };
            if is_last_to_arrive {
                region.ring_all();
            } else {
                self.in_round = true;
                wait.until(&mut arrivals)?;
                self.in_round = false;
            }
            if index == 0 && !arrivals.agree_with(fingerprint) {
                return Ok(Verdict::Differ);
            }
        }
        Ok(Verdict::Done)
    }
}

/// The wait for one round's sequence numbers.
struct Arrivals<'a, M: Memory> {
    region: &'a Region<M>,
    outer: Option<&'a dyn Outer>,
    round: Round,
    /// True while this rank waits for the tree's verdict. Once the wait stalls, `lost` clears the
    /// flag, and the rank reads each slot's sequence number instead.
    by_tree: bool,
    /// The first rank whose sequence number has not been seen.
    next: usize,
    /// How many departed ranks the last call of `lost` found. If another rank has left since then,
    /// `rest` must not sleep.
    lost: usize,
}

impl<M: Memory> Arrivals<'_, M> {
    #[inline]
    fn slot_at(&self, rank: usize) -> usize {
        self.region.geometry.slot_at(rank, self.round.slot())
    }

    #[inline]
    fn has(&self, rank: usize) -> bool {
        rank == self.region.rank || self.round.has(self.region.memory.word(self.slot_at(rank)))
    }

    #[inline(always)]
    fn are_complete(&mut self) -> bool {
        if self.by_tree {
            return tree::verdict(self.region, self.round).is_some();
        }
        while self.next < self.region.geometry.size && self.has(self.next) {
            self.next += 1;
        }
        self.next == self.region.geometry.size
    }

    /// Returns true if the fingerprints of all ranks in this round agree with `own`.
    #[inline(always)]
    fn agree_with(&self, own: Fingerprint) -> bool {
        if self.by_tree {
            return tree::verdict(self.region, self.round) == Some(true);
        }
        let mut merged = own;
        for rank in (0..self.region.geometry.size).filter(|&rank| rank != self.region.rank) {
            let theirs = read_fingerprint(&*self.region.memory, self.slot_at(rank));
            let Some(both) = merged.merge(theirs) else { return false };
            merged = both;
        }
        true
    }

    /// The ranks that have not published this round.
    fn late(&self) -> impl Iterator<Item = usize> {
        (self.next..self.region.geometry.size).filter(|&rank| !self.has(rank))
    }
}

impl<M: Memory> Awaited for Arrivals<'_, M> {
    #[inline]
    fn poll(&mut self) -> Result<Progress> {
        Ok(Progress::of(self.are_complete(), false))
    }

    #[inline]
    fn pace(&self) -> Pace {
        self.outer.map_or(self.region.pace, Outer::pace)
    }

    fn lost(&mut self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        // The wait has stalled, perhaps because a rank was stopped on its way up the tree. From now
        // on, read the slots' sequence numbers rather than the tree's verdict.
        self.by_tree = false;
        let mut lost = Vec::new();
        for rank in self.late() {
            // A rank may publish and then leave, so its sequence number is checked again after its
            // exit reason.
            if let Some(reason) = self.region.exit_reason(rank)
                && !self.has(rank)
            {
                lost.push((name(self.outer, rank), reason));
            }
        }
        self.lost = lost.len();
        blame(self.outer, lost, stalled)
    }

    fn rest(&mut self, _stalled: Duration, limit: Duration) -> Result<Progress> {
        let region = self.region;
        region.doorbell(region.rank).sleep_unless(limit, || {
            let left = self.late().filter(|&rank| region.has_left(rank)).count();
            left > self.lost || self.are_complete()
        });
        self.poll()
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        match self.outer {
            Some(outer) => {
                let late: Vec<usize> = self.late().map(|rank| outer.rank(rank)).collect();
                outer.missing(&late)
            }
            None => self.late().map(|rank| self.region.missing(rank)).collect(),
        }
    }
}
