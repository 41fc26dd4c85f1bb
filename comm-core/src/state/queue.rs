//! The ticket queue, which runs a communicator's calls one at a time and in call order.
//!
//! As in a ticket lock, a call takes the next number, waits until that number is served, and then
//! takes a lock. The time for which the call holds the lock is its *turn*.
//!
//! There is a fast path. A call that finds the queue empty takes no ticket, and only takes the
//! lock. That saves two of the three atomic instructions.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::base::{Result, SpinGuard, SpinLock, lock};
use crate::wait::{Awaited, LONGEST_SLEEP, Progress, Wait};

/// The longest that a thread sleeps while a call on the fast path holds the lock.
///
/// Such a call has no ticket, and ends with no memory fence. So it may overlook a thread that has
/// just gone to sleep, and that thread must then wake by itself.
const SLEEP_BEHIND_UNTICKETED: Duration = Duration::from_millis(10);

/// Gives calls access to a `T`, one at a time and in ticket order.
///
/// A thread that goes to sleep raises `sleepers` and then reads `serving`. A thread that ends its
/// turn raises `serving` and then reads `sleepers`. Both use `SeqCst`, so at least one sees the
/// other's write, and no wake-up is lost.
pub(crate) struct Queue<T> {
    /// The number of the next ticket to give out.
    next: AtomicU64,
    /// The number of the ticket whose turn it is.
    serving: AtomicU64,
    /// How many threads are sleeping on `turn_ended`, or are about to.
    sleepers: AtomicUsize,
    /// The timeout of the call whose turn it is, in [`nanoseconds`]. `Relaxed` is enough, since a
    /// waiter that reads a stale value corrects itself after its next sleep.
    running_timeout: AtomicU64,
    sleep_lock: Mutex<()>,
    turn_ended: Condvar,
    guarded: SpinLock<T>,
}

/// A place in the queue. A ticket that is never used blocks all later tickets for ever, so code
/// that abandons a ticket must end the communicator.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Ticket(u64);

impl Ticket {
    pub fn following(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A call's turn to run. The fields are dropped in order, so the lock is free before the next
/// ticket is served.
pub(crate) struct Turn<'a, T> {
    pub guarded: SpinGuard<'a, T>,
    _end: End<'a, T>,
}

/// Ends a turn when dropped: serves the next ticket, and wakes the sleeping threads.
struct End<'a, T> {
    queue: &'a Queue<T>,
    /// 1 if the call has a ticket, and otherwise 0. This is a `u64` for speed: a `bool` would be
    /// stored as one byte and then copied as 8 bytes, which stalls the CPU.
    tickets: u64,
}

impl<T> Queue<T> {
    pub fn new(guarded: T) -> Self {
        Self {
            next: AtomicU64::new(0),
            serving: AtomicU64::new(0),
            sleepers: AtomicUsize::new(0),
            running_timeout: AtomicU64::new(0),
            sleep_lock: Mutex::new(()),
            turn_ended: Condvar::new(),
            guarded: SpinLock::new(guarded),
        }
    }

    pub fn ticket(&self) -> Ticket {
        Ticket(self.next.fetch_add(1, SeqCst))
    }

    /// Waits until a call may run, and returns its turn.
    ///
    /// - `ticket` is the call's place, if it has taken one already. A call with no ticket comes
    ///   after all the calls made so far.
    /// - `timeout` is the call's own timeout. The calls that wait behind it read this value, to
    ///   decide whether they may time out (see [`TurnWait`]).
    /// - `get_in_line` is called unless the call takes the fast path. It returns the call's ticket,
    ///   and the `Wait` to use.
    #[inline]
    pub fn enter<'w>(
        &self,
        ticket: Option<Ticket>,
        timeout: Option<Duration>,
        get_in_line: impl FnOnce() -> Result<(Ticket, Wait<'w>)>,
    ) -> Result<Turn<'_, T>> {
        let turn = if ticket.is_none()
            && self.is_empty()
            && let Some(guarded) = self.guarded.try_lock()
        {
            Turn { guarded, _end: End { queue: self, tickets: 0 } }
        } else {
            let (ticket, wait) = get_in_line()?;
            let guarded = self.wait_for_turn(ticket, &wait)?;
            Turn { guarded, _end: End { queue: self, tickets: 1 } }
        };
        self.running_timeout.store(nanoseconds(timeout), Relaxed);
        Ok(turn)
    }

    /// Waits until `ticket` is served, and takes the lock.
    #[inline(never)]
    fn wait_for_turn(&self, ticket: Ticket, wait: &Wait<'_>) -> Result<SpinGuard<'_, T>> {
        let timeout = wait.timeout();
        // A call with no ticket may take the lock between the wait and `try_lock`, hence the loop.
        loop {
            wait.until(&mut TurnWait { queue: self, ticket, timeout, needs_lock: true })?;
            if let Some(guarded) = self.guarded.try_lock() {
                return Ok(guarded);
            }
        }
    }

    /// Waits until every ticket before this one has had its turn.
    pub fn reach(&self, ticket: Ticket, wait: &Wait<'_>) -> Result<()> {
        wait.until(&mut TurnWait {
            queue: self,
            ticket,
            timeout: wait.timeout(),
            needs_lock: false,
        })
    }

    /// Whether every call that has been started has had its turn.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.serving.load(SeqCst) == self.next.load(SeqCst)
    }

    /// Whether every ticket before `ticket` has had its turn.
    pub fn has_reached(&self, ticket: Ticket) -> bool {
        self.serving.load(SeqCst) >= ticket.0
    }

    pub fn wake(&self) {
        let _guard = lock(&self.sleep_lock);
        self.turn_ended.notify_all();
    }
}

impl<T> Drop for End<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.tickets > 0 {
            self.queue.serving.fetch_add(self.tickets, SeqCst);
        }
        if self.queue.sleepers.load(SeqCst) > 0 {
            self.queue.wake();
        }
    }
}

/// Converts a timeout to a number that fits in an atomic. No timeout, or one that is too long to
/// fit, becomes `u64::MAX`.
#[inline]
fn nanoseconds(timeout: Option<Duration>) -> u64 {
    timeout.and_then(|timeout| timeout.as_nanos().try_into().ok()).unwrap_or(u64::MAX)
}

/// A wait for a ticket to be served.
///
/// This wait never times out while the running call has the same timeout or a shorter one. If the
/// running call is stuck, it will time out by itself, and its error is the more useful one, because
/// it can name the missing ranks.
struct TurnWait<'a, T> {
    queue: &'a Queue<T>,
    ticket: Ticket,
    timeout: Option<Duration>,
    /// Whether the waiter is going to run a call, and so must also wait for the lock to be free.
    needs_lock: bool,
}

impl<T> TurnWait<'_, T> {
    fn is_served(&self) -> bool {
        self.queue.has_reached(self.ticket)
    }

    fn is_over(&self) -> bool {
        if !self.is_served() {
            return false;
        }
        !self.needs_lock || !self.queue.guarded.is_locked()
    }
}

impl<T> Awaited for TurnWait<'_, T> {
    fn poll(&mut self) -> Result<Progress> {
        Ok(Progress::of(self.is_over(), false))
    }

    fn rest(&mut self, _stalled: Duration, limit: Duration) -> Result<Progress> {
        let queue = self.queue;
        // If the running call times out first, this wait has no deadline to wake up for.
        let running_times_out_first =
            queue.running_timeout.load(Relaxed) <= nanoseconds(self.timeout);
        let limit = if running_times_out_first { LONGEST_SLEEP } else { limit };

        // Register as a sleeper before the last check, so that no wake-up is lost.
        let sleep_lock = lock(&queue.sleep_lock);
        let serving_before = queue.serving.load(SeqCst);
        queue.sleepers.fetch_add(1, SeqCst);
        if !self.is_over() {
            // If this ticket is being served already, a call with no ticket holds the lock.
            let limit = if self.is_served() { limit.min(SLEEP_BEHIND_UNTICKETED) } else { limit };
            drop(queue.turn_ended.wait_timeout(sleep_lock, limit));
        }
        queue.sleepers.fetch_sub(1, SeqCst);

        // A wait times out only if it makes no progress. So claim progress if this wait must not
        // time out, as well as if the queue has really moved.
        let has_moved = running_times_out_first || queue.serving.load(SeqCst) != serving_before;
        Ok(Progress::of(false, has_moved))
    }

    fn stall(&self) -> String {
        "an earlier call on this communicator has not finished".to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Settings;

    #[test]
    fn calls_keep_their_order_behind_one_that_has_no_ticket() {
        let (queue, settings) = (Queue::new(Vec::new()), Settings::default());
        let enter = |ticket: Option<Ticket>| {
            queue
                .enter(ticket, None, || {
                    Ok((ticket.unwrap_or_else(|| queue.ticket()), Wait::new(&"test", 0, &settings)))
                })
                .unwrap()
        };
        let mut first = enter(None);
        let (second, third) = (queue.ticket(), queue.ticket());
        std::thread::scope(|scope| {
            for (number, ticket) in [(4, None), (3, Some(third)), (2, Some(second))] {
                scope.spawn(move || enter(ticket).guarded.push(number));
            }
            assert!(crate::wait::sleep_until(settings.timeout, || queue.sleepers.load(SeqCst) == 3));
            first.guarded.push(1);
            drop(first);
        });
        assert_eq!(*enter(None).guarded, [1, 2, 3, 4]);
    }
}
