//! The ticket queue, which runs a communicator's calls one at a time and in call order.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::{Awaited, Progress, Result, Wait, lock};

/// All orderings are `SeqCst`: a sleeper raises `sleepers` and then reads `serving`, a finisher does
/// the reverse, and at least one must see the other.
#[derive(Default)]
pub(crate) struct Queue {
    next: AtomicU64,
    serving: AtomicU64,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    bell: Condvar,
}

/// A place in the queue. One that is never redeemed holds up all later ones for good, so whoever
/// gives one up must fail the communicator.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Eq, Ord)]
pub(crate) struct Ticket(u64);

impl Ticket {
    pub fn following(self) -> Self {
        Self(self.0 + 1)
    }
}

/// The right to run. Dropping it calls the next ticket.
pub(crate) struct Turn<'a>(&'a Queue);

impl Queue {
    #[inline]
    pub fn ticket(&self) -> Ticket {
        Ticket(self.next.fetch_add(1, SeqCst))
    }

    #[inline]
    pub fn redeem(&self, ticket: Ticket, wait: &Wait<'_>) -> Result<Turn<'_>> {
        self.reach(ticket, wait).map(|()| Turn(self))
    }

    /// Waits until every ticket before this one has had its turn.
    #[inline]
    pub fn reach(&self, ticket: Ticket, wait: &Wait<'_>) -> Result<()> {
        wait.until(&mut Line { queue: self, ticket })
    }

    pub fn wake(&self) {
        let _bed = lock(&self.bed);
        self.bell.notify_all();
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.serving.fetch_add(1, SeqCst);
        if self.0.sleepers.load(SeqCst) > 0 {
            self.0.wake();
        }
    }
}

struct Line<'a> {
    queue: &'a Queue,
    ticket: Ticket,
}

impl Awaited for Line<'_> {
    #[inline]
    fn poll(&mut self) -> Result<Progress> {
        Ok(Progress::of(self.queue.serving.load(SeqCst) >= self.ticket.0, false))
    }

    fn rest(&mut self, _stalled: Duration, limit: Duration) -> Result<Progress> {
        let queue = self.queue;
        let (bed, before) = (lock(&queue.bed), queue.serving.load(SeqCst));
        queue.sleepers.fetch_add(1, SeqCst);
        if queue.serving.load(SeqCst) < self.ticket.0 {
            drop(queue.bell.wait_timeout(bed, limit));
        }
        queue.sleepers.fetch_sub(1, SeqCst);
        Ok(Progress::of(false, queue.serving.load(SeqCst) != before))
    }

    fn stall(&self) -> String {
        "an earlier call on this communicator has not finished".to_owned()
    }
}
