//! One group's range of the shared memory, and what each rank says there about itself.
//!
//! The range holds, in this order:
//!
//! - a status for each rank;
//! - for each rank, a list of the ranks that have sent it messages;
//! - a mark for each channel that has been opened;
//! - the nodes of the two combining trees;
//! - two slots for each rank;
//! - a list of facts for each rank;
//! - two channels for each pair of ranks. They are mapped on first use, so only the pairs that talk
//!   take memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, UNIX_EPOCH};

use comm_core::backend::Monitor;
use comm_core::wait::{ExitReason, MissingRank, Pace};
use comm_core::{Error, Result};

use crate::channel::{CHANNEL_BYTES, Channel, Traffic};
use crate::first_line::{CACHE_LINE, FIELDS};
use crate::mapping::{GRANULE, Mapping, Memory};
use crate::node::Node;
use crate::protocol::{Doorbell, Round, SLOTS, Word};

/// CPUs fetch cache lines in pairs, so data that different ranks write is kept this far apart.
const LINE_PAIR: usize = 2 * CACHE_LINE;

/// The count of ranks that have dropped the region.
const RELEASED_AT: usize = 0;

const FIRST_STATUS_AT: usize = 2 * CACHE_LINE;

// The fields of a rank's status. The first word is the rank's doorbell.
/// [`PRESENT`], or the code of the rank's exit reason.
const STATE_AT: usize = 4;
/// 1 once the rank has attached to the region.
const ATTACHED_AT: usize = 8;
/// The length of the rank's list of senders.
const SENDERS_AT: usize = 12;
/// When the rank left, in milliseconds since 1970.
const LEFT_AT: usize = 16;
/// How many facts the rank has shared. A fact is a 64-bit word that ranks exchange through
/// `Monitor::share`, to agree on aborting failed GPU work.
const FACT_COUNT_AT: usize = 32;
/// 1 once the rank has dropped the region.
const LET_GO_AT: usize = 36;
const REASON_AT: usize = CACHE_LINE;
const STATUS_BYTES: usize = 1024;
const REASON_BYTES: usize = ACCESSING_AT - REASON_AT;

// The fields that the `direct` module uses. The fields that change in every call are on the
// status's last cache line, which peers seldom read.
pub(crate) const REVOKED_AT: usize = 24;
pub(crate) const WITHDRAWN_AT: usize = 28;
pub(crate) const ACCESSING_AT: usize = STATUS_BYTES - CACHE_LINE;
pub(crate) const OFFERED_AT: usize = ACCESSING_AT + 4;
pub(crate) const READING_AT: usize = ACCESSING_AT + 8;

const PRESENT: u32 = 0;

/// The most facts that a rank can share. Their pages are touched only after a failure on a GPU.
const MOST_FACTS: usize = 4096;

pub(crate) const FAN_IN: usize = 8;

/// How many bytes a rank writes to its slot in one round, in a group of `size` ranks. The lower
/// limit is chosen so that a round's data fits in the L2 cache. In larger groups the amount grows,
/// so that each peer's share is still a page long, up to 256 ranks.
#[inline]
pub(crate) fn round_bytes(size: usize) -> usize {
    (size * (4 << 10)).clamp(128 << 10, 1 << 20)
}

/// The layout of a group of some size.
#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub size: usize,
    /// How many bytes of payload one slot can hold. There is at least a cache line for each rank.
    pub capacity: usize,
    /// How many children a node of the `tree` has. Only a group with more ranks than this uses the
    /// tree.
    pub fan_in: usize,
    nodes_at: usize,
    slots_at: usize,
}

impl Geometry {
    pub fn of(size: usize) -> Self {
        // Each rank has a status, a list of `size` senders, and a row of `size` marks.
        let bytes_per_rank = STATUS_BYTES + 2 * size * size_of::<u32>();
        let nodes_at = (FIRST_STATUS_AT + size * bytes_per_rank).next_multiple_of(LINE_PAIR);
        let capacity = round_bytes(size).max(256 << 10).max(size * LINE_PAIR);
        // A tree has at most `size` nodes, and one more for its verdict. There is a tree per slot.
        let slots_at = nodes_at + (size + 1) * SLOTS * LINE_PAIR;
        Self { size, capacity, fan_in: FAN_IN, nodes_at, slots_at }
    }

    #[inline]
    pub fn has_tree(self) -> bool {
        self.size > self.fan_in
    }

    #[inline]
    pub fn node_at(self, node: usize, slot: usize) -> usize {
        self.nodes_at + (node * SLOTS + slot) * LINE_PAIR
    }

    /// The offset of one of `rank`'s slots. Its payload starts a [`LINE_PAIR`] after its header.
    #[inline]
    pub fn slot_at(self, rank: usize, slot: usize) -> usize {
        self.slots_at + (rank * SLOTS + slot) * (LINE_PAIR + self.capacity)
    }

    /// The offset of `writer`'s payload of `len` bytes in `round`. A short payload shares the cache
    /// line of the slot's header. A longer payload is in a payload area, which in a group of two
    /// may be in the other rank's slot.
    #[inline]
    pub fn payload_at(self, writer: usize, round: Round, len: usize) -> usize {
        if len <= CACHE_LINE - FIELDS {
            self.slot_at(writer, round.slot()) + FIELDS
        } else {
            self.slot_at(round.home(writer, self.size), round.slot()) + LINE_PAIR
        }
    }

    /// The offset of the word that is set once either rank of a pair has opened a channel. The
    /// words form a square matrix, with messages above the diagonal and collectives below it.
    fn mark_at(self, low: usize, high: usize, traffic: Traffic) -> usize {
        let index = match traffic {
            Traffic::Messages => low * self.size + high,
            Traffic::Collectives => high * self.size + low,
        };
        let sender_lists_at = FIRST_STATUS_AT + self.size * STATUS_BYTES;
        let marks_at = sender_lists_at + self.size * self.size * size_of::<u32>();
        marks_at + index * size_of::<u32>()
    }

    /// Returns the offset and the length of each part of the range that may have been written.
    /// `memory` maps the start of the range.
    pub fn used_parts(self, memory: &Mapping) -> Vec<(u64, usize)> {
        let mut parts = vec![(0, self.channels_at())];
        for high in 0..self.size {
            for low in 0..high {
                for traffic in [Traffic::Messages, Traffic::Collectives] {
                    if memory.word(self.mark_at(low, high, traffic)).load(Relaxed) != 0 {
                        parts.push((self.channel_at(low, high, traffic as usize), CHANNEL_BYTES));
                    }
                }
            }
        }
        parts
    }

    fn fact_at(self, rank: usize, index: usize) -> usize {
        let end_of_slots = self.slot_at(self.size, 0);
        end_of_slots + (rank * MOST_FACTS + index) * size_of::<u64>()
    }

    /// The offset of the first channel. This is also the length of everything before the channels,
    /// which is the part that a rank maps when it attaches.
    pub fn channels_at(self) -> usize {
        let end_of_facts = self.fact_at(self.size, 0);
        end_of_facts.next_multiple_of(GRANULE)
    }

    fn channel_at(self, low: usize, high: usize, traffic: usize) -> u64 {
        let index = (low as u64 * self.size as u64 + high as u64) * 2 + traffic as u64;
        self.channels_at() as u64 + index * CHANNEL_BYTES as u64
    }

    /// The length of the whole range. It ends where the channels of one more rank would begin.
    pub fn span(self) -> u64 {
        self.channel_at(self.size, 0, 0)
    }
}

/// One rank's handle on its group's range.
pub(crate) struct Region<M: Memory = Mapping> {
    pub node: Arc<Node>,
    pub memory: Arc<M>,
    pub geometry: Geometry,
    pub rank: usize,
    /// Each rank's index in the node.
    pub local_ranks: Vec<usize>,
    pub pace: Pace,
    offset: u64,
}

impl Region {
    pub fn attach(
        node: Arc<Node>,
        offset: u64,
        local_ranks: Vec<usize>,
        rank: usize,
    ) -> Result<Self> {
        let memory = node.arena().map(offset, Geometry::of(local_ranks.len()).channels_at())?;
        let pace = node.pace();
        Self::over(memory, node, offset, local_ranks, rank, pace)
    }

    pub fn open_channel(&self, peer: usize, traffic: Traffic) -> Result<Channel> {
        let low = self.rank.min(peer);
        let high = self.rank.max(peer);
        // A relaxed store is enough. Only the last rank to drop the region reads this mark, and the
        // increments of the count at `RELEASED_AT` order that read after this store.
        self.memory.word(self.geometry.mark_at(low, high, traffic)).store(1, Relaxed);
        let at = self.offset.saturating_add(self.geometry.channel_at(low, high, traffic as usize));
        Ok(Channel::new(self.node.arena().map(at, CHANNEL_BYTES)?, self.rank > peer))
    }
}

impl<M: Memory> Region<M> {
    /// Attaches this rank to the region in `memory`. Fails if it has attached before, since two
    /// owners of one rank's slots would race.
    pub fn over(
        memory: Arc<M>,
        node: Arc<Node>,
        offset: u64,
        local_ranks: Vec<usize>,
        rank: usize,
        pace: Pace,
    ) -> Result<Self> {
        let was_attached = memory.word(Self::status_at(rank) + ATTACHED_AT).swap(1) != 0;
        if was_attached {
            let cause = format!("rank {rank} has joined this group's shared memory twice");
            return Err(Error::backend(cause));
        }
        let geometry = Geometry::of(local_ranks.len());
        Ok(Self { node, memory, geometry, rank, local_ranks, pace, offset })
    }

    #[inline]
    fn status_at(rank: usize) -> usize {
        FIRST_STATUS_AT + rank * STATUS_BYTES
    }

    #[inline]
    pub fn status_word(&self, rank: usize, field: usize) -> &M::Word {
        self.memory.word(Self::status_at(rank) + field)
    }

    #[inline]
    pub fn doorbell(&self, rank: usize) -> Doorbell<'_, M::Word> {
        Doorbell(self.memory.word(Self::status_at(rank)))
    }

    #[inline]
    pub fn ring_all(&self) {
        for rank in 0..self.geometry.size {
            self.doorbell(rank).ring();
        }
    }

    /// Returns an entry of `rank`'s list of senders. It holds a sender's rank plus 1, or 0 if it is
    /// unused.
    #[inline]
    fn sender_entry(&self, rank: usize, index: usize) -> Option<&M::Word> {
        let size = self.geometry.size;
        if index >= size {
            return None;
        }
        let end_of_statuses = Self::status_at(size);
        Some(self.memory.word(end_of_statuses + (rank * size + index) * size_of::<u32>()))
    }

    /// Adds this rank to `peer`'s list of senders. Call it only once for each peer. No other data
    /// depends on the entry, so its ordering is relaxed.
    pub fn announce_to(&self, peer: usize) {
        let new_len = self.status_word(peer, SENDERS_AT).increment();
        let index = new_len.wrapping_sub(1);
        if let Some(entry) = self.sender_entry(peer, index as usize) {
            entry.set(self.rank as u32 + 1, Relaxed);
        }
    }

    /// Returns the sender at `index` in this rank's list, or `None` if the list is not that long.
    #[inline]
    pub fn sender(&self, index: usize) -> Option<usize> {
        let entry = self.sender_entry(self.rank, index)?.get(Relaxed) as usize;
        // An entry is the sender's rank plus 1, and an unused one is 0.
        let sender = entry.checked_sub(1)?;
        let is_peer = sender < self.geometry.size && sender != self.rank;
        if is_peer { Some(sender) } else { None }
    }

    /// Whether `rank` has said that it is leaving. Pairs with `leave`.
    pub fn has_left(&self, rank: usize) -> bool {
        self.memory.word(Self::status_at(rank) + STATE_AT).get(Acquire) != PRESENT
    }

    /// Returns why `rank` has left or died, or `None` if it has not. Once this gives a reason,
    /// everything that `rank` has stored is visible.
    pub fn exit_reason(&self, rank: usize) -> Option<ExitReason> {
        let status = Self::status_at(rank);
        // Check for death first, and read the state second. A rank stores its reason before it
        // ends, so in this order a rank that left normally is never reported as killed.
        let is_dead = self.node.is_dead(self.local_ranks[rank]);
        // Pairs with `leave`.
        let state = self.memory.word(status + STATE_AT).get(Acquire);
        let read_text = || self.memory.read_text(status + REASON_AT, REASON_BYTES);
        if let Some(mut reason) = ExitReason::from_code(state, read_text) {
            let since_epoch = Duration::from_millis(self.memory.get_u64(status + LEFT_AT));
            reason.at = UNIX_EPOCH.checked_add(since_epoch).unwrap_or(reason.at);
            return Some(reason);
        }
        if is_dead { Some(ExitReason::new(ExitReason::KILLED)) } else { None }
    }

    /// Tells the peers that this rank will store nothing more, and wakes them. If this is called
    /// again, the first reason is kept.
    pub fn leave(&self, exit_reason: &ExitReason) {
        let status = Self::status_at(self.rank);
        let state = self.memory.word(status + STATE_AT);
        if state.get(Acquire) == PRESENT {
            self.memory.write_text(status + REASON_AT, REASON_BYTES, &exit_reason.reason);
            let at = exit_reason.at.duration_since(UNIX_EPOCH).unwrap_or_default();
            self.memory.set_u64(status + LEFT_AT, at.as_millis() as u64);
            // Pairs with `exit_reason`. The store publishes the reason, and everything else that
            // this rank has stored.
            state.set(exit_reason.code(), Release);
            M::Word::fence();
            self.ring_all();
            for &local_rank in &self.local_ranks {
                self.node.bell(local_rank).ring();
            }
        }
    }

    pub fn missing(&self, rank: usize) -> MissingRank {
        MissingRank::stalled_in(rank, &self.node.activity(self.local_ranks[rank]))
    }
}

impl Monitor for Region {
    fn report(&self, activity: Option<&str>) {
        self.node.report(activity.unwrap_or_default());
    }

    fn killed(&self) -> Option<usize> {
        // A rank that ends normally calls `leave` first. Checking `has_left` after `is_dead` means
        // that such a rank is never mistaken for a killed rank.
        (0..self.local_ranks.len())
            .find(|&rank| self.node.is_dead(self.local_ranks[rank]) && !self.has_left(rank))
    }

    fn aborted(&self) -> Vec<(usize, ExitReason)> {
        let mut aborted = Vec::new();
        for rank in 0..self.geometry.size {
            if self.has_left(rank)
                && let Some(reason) = self.exit_reason(rank)
                && reason.aborts_work
            {
                aborted.push((rank, reason));
            }
        }
        aborted
    }

    /// Only one thread of a rank may call this at a time.
    fn share(&self, facts: &[u64]) {
        let published = self.status_word(self.rank, FACT_COUNT_AT);
        let mut count = published.get(Relaxed) as usize;
        for &fact in facts.iter().take(MOST_FACTS.saturating_sub(count)) {
            self.memory.set_u64(self.geometry.fact_at(self.rank, count), fact);
            count += 1;
        }
        // Pairs with `facts`.
        published.set(count as u32, Release);
    }

    fn facts(&self) -> Vec<u64> {
        let mut facts = Vec::new();
        for rank in 0..self.geometry.size {
            // Pairs with `share`.
            let count = self.status_word(rank, FACT_COUNT_AT).get(Acquire) as usize;
            for index in 0..count.min(MOST_FACTS) {
                facts.push(self.memory.get_u64(self.geometry.fact_at(rank, index)));
            }
        }
        facts
    }

    fn has_let_go(&self, peer: usize) -> bool {
        // Pairs with the drop.
        self.status_word(peer, LET_GO_AT).get(Acquire) != 0
            || self.node.is_dead(self.local_ranks[peer])
    }

    fn fail(&self, exit_reason: &ExitReason) {
        self.leave(exit_reason);
    }
}

impl<M: Memory> Drop for Region<M> {
    fn drop(&mut self) {
        self.leave(&ExitReason::dropped());
        // Pairs with `has_let_go`.
        self.status_word(self.rank, LET_GO_AT).set(1, Release);
        let released = self.memory.word(RELEASED_AT).increment() as usize;
        if released == self.geometry.size {
            // The last rank to drop the region gives the range back to the group's first member,
            // which reserved the range.
            self.node.arena().recycle(self.offset, self.geometry, self.local_ranks[0]);
        }
    }
}
