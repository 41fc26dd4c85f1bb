//! The shared-memory protocol. It is generic over its atomics, so that loom checks this very code.
//!
//! **Collectives** run in rounds. Each rank has two slots and uses them in turn. In a round, a rank
//! fills its slot, stores the round's number in the slot as a sequence number, waits until every
//! rank's slot has that sequence number, and then reads what it needs.
//!
//! The rank fills the same slot again two rounds later. By then it has seen every rank's sequence
//! number for the round in between, and a rank stores that number only after it has finished
//! reading the earlier round. So no closing barrier is needed, and a small collective writes one
//! cache line and reads one cache line from each peer. In a large group, a `tree` replaces the
//! reads of every peer's sequence number.
//!
//! Once a rank has seen all sequence numbers of a round, every rank's other slot is free, not just
//! its own. A group of two ranks uses this to trade payload areas each time a slot is reused. Each
//! rank then writes the cache lines that it has just read and still has in its cache, which halves
//! the traffic between the two cores.
//!
//! **Messages** use a ring of cells for each ordered pair of ranks. The sender fills a cell, and
//! stores the count of cells sent as the cell's sequence number. The receiver reads the cell and
//! increments a count of cells taken. To find a vacant cell, the sender reads that count only when
//! the ring seems full.
//!
//! **Sleep.** A rank that has waited for a long time arms its doorbell, which is a futex, checks
//! its condition once more, and sleeps. A rank that has stored something rings the doorbell if the
//! doorbell is armed. A fence on each side makes sure that either the sleeper sees the store, or
//! the storing rank sees the armed doorbell. In a round, a rank rings only if it finds the round
//! complete straight after publishing. The same fences guarantee that the last rank to publish
//! finds the round complete. For rounds, each rank has one doorbell per group. For messages, each
//! rank has a single bell.
//!
//! Counts wrap, and are compared only for equality or by difference.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::os::futex;

/// A 32-bit atomic that can be slept on.
pub trait Word {
    fn get(&self, order: Ordering) -> u32;
    fn set(&self, value: u32, order: Ordering);
    fn swap(&self, value: u32) -> u32;
    /// Adds 1, and returns the new value. The ordering is acquire-release, so a thread's earlier
    /// writes are visible to every thread that increments the word later.
    fn increment(&self) -> u32;
    fn fence();
    /// Sleeps if the word is `value`, until woken or for `limit`.
    fn sleep(&self, value: u32, limit: Duration);
    /// Wakes all threads that sleep on this word.
    fn wake(&self);
}

impl Word for AtomicU32 {
    #[inline]
    fn get(&self, order: Ordering) -> u32 {
        self.load(order)
    }

    #[inline]
    fn set(&self, value: u32, order: Ordering) {
        self.store(value, order);
    }

    fn swap(&self, value: u32) -> u32 {
        AtomicU32::swap(self, value, Relaxed)
    }

    fn increment(&self) -> u32 {
        self.fetch_add(1, AcqRel).wrapping_add(1)
    }

    #[inline]
    fn fence() {
        std::sync::atomic::fence(SeqCst);
    }

    fn sleep(&self, value: u32, limit: Duration) {
        futex::sleep(self, value, limit);
    }

    fn wake(&self) {
        futex::wake(self);
    }
}

/// The value of a bell's word while a thread may be asleep on the bell.
const ARMED: u32 = 1;
const DISARMED: u32 = 0;

/// Disarms a bell's `word`, and returns true if it was armed. The load comes first, so that the
/// usual case does not take the cache line from other cores.
#[inline]
fn disarm(word: &impl Word) -> bool {
    word.get(Relaxed) == ARMED && word.swap(DISARMED) == ARMED
}

/// The word on which one rank sleeps during a round.
pub(crate) struct Doorbell<'a, W>(pub &'a W);

impl<W: Word> Doorbell<'_, W> {
    /// Arms the doorbell and calls `look`. If that returns false, sleeps until the doorbell rings
    /// or `limit` has passed.
    pub fn sleep_unless(&self, limit: Duration, look: impl FnOnce() -> bool) {
        let Self(word) = self;
        word.swap(ARMED);
        W::fence();
        if !look() {
            word.sleep(ARMED, limit);
        }
        word.swap(DISARMED);
    }

    /// Wakes the rank if it is asleep. The caller must run a fence between storing what the rank
    /// waits for and calling `ring`.
    #[inline]
    pub fn ring(&self) {
        let Self(word) = *self;
        let was_armed = disarm(word);
        if was_armed {
            word.wake();
        }
    }
}

/// The bell on which all of a rank's threads sleep while they wait for messages, in any group.
pub struct MessageBell<'a, W = AtomicU32> {
    /// This is 1 while any thread may be asleep. Only a ringer clears it, since a thread that wakes
    /// cannot know whether others still sleep.
    pub armed: &'a W,
    /// The number of rings so far. The threads sleep on this word.
    pub rung: &'a W,
}

impl<W: Word> MessageBell<'_, W> {
    /// Arms the bell and calls `look`. If that returns false, sleeps until the bell rings or
    /// `limit` has passed.
    pub fn sleep_unless(&self, limit: Duration, look: impl FnOnce() -> bool) {
        // Pairs with the increment in `ring`. A ringer clears `armed` before it increments `rung`.
        // So a ring that this load has counted cannot clear `armed` after the swap below. Any later
        // ring changes `rung`, which ends the sleep.
        let rung = self.rung.get(Acquire);
        self.armed.swap(ARMED);
        W::fence();
        if !look() {
            self.rung.sleep(rung, limit);
        }
    }

    /// Wakes the sleeping threads. Call it after the store that they are waiting for.
    #[inline]
    pub fn ring(&self) {
        W::fence();
        let was_armed = disarm(self.armed);
        if was_armed {
            self.rung.increment();
            self.rung.wake();
        }
    }
}

pub(crate) const SLOTS: usize = 2;

/// One rank's count of a group's rounds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Round(u32);

impl Round {
    /// The slot that this round uses. Peers' slots may be read once [`has`](Self::has) is true for
    /// all of them.
    #[inline]
    pub fn slot(self) -> usize {
        self.0 as usize % SLOTS
    }

    #[inline]
    pub fn number(self) -> u32 {
        self.0
    }

    /// A number that identifies this round among recent ones, and that is never 0.
    #[inline]
    pub fn mark(self) -> u32 {
        self.0 | 1 << 31
    }

    /// Returns the rank whose slot holds `writer`'s payload in this round. That is `writer` itself,
    /// except in a group of two, whose ranks trade payload areas.
    #[inline]
    pub fn home(self, writer: usize, size: usize) -> usize {
        if size != 2 {
            return writer;
        }
        // The areas change hands each time that the slot is used again. The XOR turns one rank into
        // the other after an odd number of uses.
        let earlier_uses = self.0 as usize / SLOTS;
        writer ^ (earlier_uses % 2)
    }

    /// The following round. This rank may fill its slot for the following round once it has seen
    /// all sequence numbers of the current round.
    #[inline]
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    /// Enters the next round, by storing the round's number in `own`. `own` must be the sequence
    /// word of this rank's slot for the new round.
    #[inline]
    pub fn enter<W: Word>(&mut self, own: &W) {
        *self = self.next();
        // Pairs with `has`. The store publishes the slot's contents, and tells peers that this rank
        // has finished reading the previous round. The fence is for the doorbell protocol.
        own.set(self.0, Release);
        W::fence();
    }

    /// Returns true if a peer's `sequence` word shows that the peer has entered this round.
    #[inline]
    pub fn has(self, sequence: &impl Word) -> bool {
        sequence.get(Acquire) == self.0
    }
}

/// The sender's end of a ring of `CELLS`, a power of two.
#[derive(Default)]
pub(crate) struct Producer<const CELLS: u32> {
    sent: u32,
    known_taken: u32,
}

impl<const CELLS: u32> Producer<CELLS> {
    /// Returns the cell that may be filled next, or `None` if the ring is full. `taken` is the
    /// receiver's count. `freed` is called with each cell that the receiver is newly found to have
    /// taken.
    #[inline]
    pub fn vacant(&mut self, taken: &impl Word, mut freed: impl FnMut(usize)) -> Option<usize> {
        if self.sent.wrapping_sub(self.known_taken) >= CELLS {
            // Pairs with `Consumer::release`: the receiver has finished with those cells.
            let newly_taken = taken.get(Acquire).wrapping_sub(self.known_taken);
            for _ in 0..newly_taken.min(CELLS) {
                freed((self.known_taken % CELLS) as usize);
                self.known_taken = self.known_taken.wrapping_add(1);
            }
        }
        let has_room = self.sent.wrapping_sub(self.known_taken) < CELLS;
        if has_room { Some((self.sent % CELLS) as usize) } else { None }
    }

    /// How many cells have been sent.
    pub fn sent(&self) -> u32 {
        self.sent
    }

    /// Returns true if the receiver has finished with the first `count` cells that were sent. The
    /// counts wrap, so this compares their distances from `sent`.
    pub fn has_delivered(&self, count: u32, taken: &impl Word) -> bool {
        // Pairs with `Consumer::release`.
        let still_in_ring = self.sent.wrapping_sub(taken.get(Acquire));
        let sent_later = self.sent.wrapping_sub(count);
        still_in_ring <= sent_later
    }

    #[inline]
    pub fn publish(&mut self, sequence: &impl Word) {
        self.sent = self.sent.wrapping_add(1);
        // Pairs with `Consumer::is_filled`.
        sequence.set(self.sent, Release);
    }
}

/// The receiver's end of a ring of `CELLS`.
#[derive(Default)]
pub(crate) struct Consumer<const CELLS: u32> {
    taken: u32,
}

impl<const CELLS: u32> Consumer<CELLS> {
    /// The cell that is read next.
    #[inline]
    pub fn cell(&self) -> usize {
        (self.taken % CELLS) as usize
    }

    #[inline]
    pub fn is_filled(&self, sequence: &impl Word) -> bool {
        sequence.get(Acquire) == self.taken.wrapping_add(1)
    }

    #[inline]
    pub fn release(&mut self, taken: &impl Word) {
        self.taken = self.taken.wrapping_add(1);
        taken.set(self.taken, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sleep is far longer than any test may take, so one lost wake-up would hang this.
    #[test]
    fn two_threads_that_take_turns_lose_no_wake_up() {
        let turn = AtomicU32::new(0);
        let play = |first: u32| {
            for own in (first..4000).step_by(2) {
                while turn.get(Acquire) != own {
                    turn.sleep(own.wrapping_sub(1), Duration::from_secs(86_400));
                }
                turn.increment();
                turn.wake();
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| play(1));
            play(0);
        });
        assert_eq!(turn.get(Acquire), 4000);
    }
}
