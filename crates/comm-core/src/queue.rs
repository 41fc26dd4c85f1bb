//! The ticket queue, which runs a communicator's calls one at a time and in call order.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::wait::LONGEST_SLEEP;
use crate::{Awaited, Progress, Result, Wait, lock};

/// The other orderings are `SeqCst`: a sleeper raises `sleepers` and then reads `serving`, a finisher does
/// the reverse, and at least one must see the other.
#[derive(Default)]
pub(crate) struct Queue {
    next: AtomicU64,
    serving: AtomicU64,
    sleepers: AtomicUsize,
    /// The timeout of the call whose turn it is, in [`nanoseconds`]. A stale value only delays a
    /// waiter's clock until its next look, so this one is `Relaxed`.
    running_timeout: AtomicU64,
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

    /// Waits for the turn of a call whose own waits will have this `timeout`.
    #[inline]
    pub fn redeem(
        &self,
        ticket: Ticket,
        timeout: Option<Duration>,
        wait: &Wait<'_>,
    ) -> Result<Turn<'_>> {
        self.reach(ticket, wait)?;
        self.running_timeout.store(nanoseconds(timeout), Relaxed);
        Ok(Turn(self))
    }

    /// Waits until every ticket before this one has had its turn.
    #[inline]
    pub fn reach(&self, ticket: Ticket, wait: &Wait<'_>) -> Result<()> {
        wait.until(&mut Line { queue: self, ticket, timeout: wait.timeout() })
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

#[inline]
fn nanoseconds(timeout: Option<Duration>) -> u64 {
    timeout.and_then(|timeout| timeout.as_nanos().try_into().ok()).unwrap_or(u64::MAX)
}

/// The wait for a turn. Behind a call whose deadline is no later than its own, it keeps no clock: that
/// call knows whether it is making progress, and whom to name if not.
struct Line<'a> {
    queue: &'a Queue,
    ticket: Ticket,
    timeout: Option<Duration>,
}

impl Awaited for Line<'_> {
    #[inline]
    fn poll(&mut self) -> Result<Progress> {
        Ok(Progress::of(self.queue.serving.load(SeqCst) >= self.ticket.0, false))
    }

    fn rest(&mut self, _stalled: Duration, limit: Duration) -> Result<Progress> {
        let queue = self.queue;
        let defers = queue.running_timeout.load(Relaxed) <= nanoseconds(self.timeout);
        let limit = if defers { LONGEST_SLEEP } else { limit };
        let (bed, before) = (lock(&queue.bed), queue.serving.load(SeqCst));
        queue.sleepers.fetch_add(1, SeqCst);
        if queue.serving.load(SeqCst) < self.ticket.0 {
            drop(queue.bell.wait_timeout(bed, limit));
        }
        queue.sleepers.fetch_sub(1, SeqCst);
        Ok(Progress::of(false, defers || queue.serving.load(SeqCst) != before))
    }

    fn stall(&self) -> String {
        "an earlier call on this communicator has not finished".to_owned()
    }
}
