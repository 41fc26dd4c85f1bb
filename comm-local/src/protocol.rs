//! The shared-memory protocol. It is generic over its atomics, so that loom checks this very code.
//!
//! **Collectives** run in rounds. Each rank has two slots and uses them in turn. In a round it
//! fills its slot, marks it with the round's number, waits until every rank's slot has that
//! sequence number, and then reads what it needs. It fills that slot again two rounds later. By
//! then it has seen every rank's sequence number for the round between, which each gave only after
//! it had finished reading. So no closing barrier is needed, and a small collective is one cache
//! line written and one read from each peer. In a large group, a `tree` spares the ranks those
//! reads.
//!
//! Once all sequence numbers of a round are seen, everybody's other slot is free, not just one's
//! own. Two ranks use that to trade payload areas at each reuse, so that each writes the lines that
//! it has just read and still has in its cache. That halves the traffic between their cores.
//!
//! **Messages** use a ring of cells for each ordered pair. The sender fills a cell and marks it
//! with its count of cells sent; the receiver reads it and raises its count of cells taken, which
//! the sender looks at only when the ring seems full.
//!
//! **Sleep.** A rank that has waited long arms its doorbell, a futex, looks once more, and sleeps.
//! A rank that has stored something then rings the doorbell if it is armed. A fence on each side
//! makes sure that the sleeper sees the store or the other sees the doorbell armed. In a round,
//! only a rank that finds it complete straight after publishing rings; by the same fences, the last
//! to publish is such a rank. Rounds have a doorbell for each rank of each group, and messages one
//! for each rank.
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
    /// Adds 1, and returns the new value. What a caller did before it is visible to every later
    /// caller.
    fn increment(&self) -> u32;
    fn fence();
    /// Sleeps if the word is `value`, until woken or for `limit`.
    fn sleep(&self, value: u32, limit: Duration);
    /// Wakes all that sleep on it.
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

    /// Wakes the rank if it sleeps. A fence must come between the caller's store and this.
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
        // Pairs with the increment in `ring`. A ring that this load has counted cleared `armed`
        // earlier, so it cannot undo the store below.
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

    /// The round whose slot this rank may fill once it has seen all sequence numbers of this one.
    #[inline]
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    /// Enters the next round, by publishing its number in `own`. That is the sequence word of this
    /// rank's slot for that round.
    #[inline]
    pub fn enter<W: Word>(&mut self, own: &W) {
        *self = self.next();
        // Pairs with `has`: it publishes the slot, and the end of this rank's reads of the last
        // round.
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

    /// Returns true if the receiver has finished with the first `count` cells that were sent.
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
