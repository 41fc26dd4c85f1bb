//! One order, on every rank, for all that a process queues on NCCL.
//!
//! Threads reach NCCL in whatever order they happen to. If one rank queues A before B and another B before
//! A, on a stream or a communicator that they share, both wait for ever. So once a call's ranks have all
//! arrived they run Skeen's protocol: each proposes a timestamp later than any that it has seen, the latest
//! proposal becomes the call's timestamp, and a process queues calls by timestamp. A call that is still
//! waiting for a rank has no timestamp, and so holds up no other.
//!
//! The world's collectives need no such round, since every rank makes them in one order. Each begins an
//! epoch, which is the first word of every timestamp. The others are a count and a number that tells
//! processes apart.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, LazyLock, Mutex, PoisonError};

use comm_core::Result;
use comm_core::backend::Timestamp;
use comm_core::base::{lock, nonce};
use comm_core::process::spawn;

static PROCESS: LazyLock<u64> = LazyLock::new(nonce);

type Job = Box<dyn FnOnce() + Send>;

/// A timestamp, and the proposal that tells its call from the others.
type Key = (Timestamp, Timestamp);

struct Order {
    /// The latest count that has been proposed or agreed here.
    clock: u64,
    /// How many of the world's collectives have taken their places, and how many have been queued.
    entered: u64,
    queued: u64,
    /// The waiting calls, by the earliest timestamp that each can still have. A message has its launch here.
    waiting: BTreeMap<Key, Option<(Job, Slot)>>,
    has_thread: bool,
}

static ORDER: Mutex<Order> = Mutex::new(Order {
    clock: 0,
    entered: 0,
    queued: 0,
    waiting: BTreeMap::new(),
    has_thread: false,
});
/// Signalled when a launch may have become due.
static CHANGED: Condvar = Condvar::new();

impl Order {
    fn due(&self) -> Option<Key> {
        let (&key @ ([epoch, count, _], _), _) = self.waiting.first_key_value()?;
        (count == 0 || epoch <= self.queued).then_some(key)
    }

    fn notify(&self) {
        if let Some((_, Some(_))) = self.waiting.first_key_value() {
            CHANGED.notify_one();
        }
    }
}

/// A call's place in this process's order. Dropping it lets later calls go.
pub struct Slot(Key);

impl Slot {
    /// For the world's next collective, which all its ranks have entered.
    pub fn of_world() -> Self {
        let mut order = lock(&ORDER);
        order.entered += 1;
        let timestamp = [order.entered, 0, 0];
        order.waiting.insert((timestamp, timestamp), None);
        Self((timestamp, timestamp))
    }

    pub fn propose() -> Self {
        let mut order = lock(&ORDER);
        order.clock = order.clock.saturating_add(1);
        let timestamp = [order.entered, order.clock, *PROCESS];
        order.waiting.insert((timestamp, timestamp), None);
        Self((timestamp, timestamp))
    }

    pub fn timestamp(&self) -> Timestamp {
        self.0.0
    }

    /// Replaces the proposal with the `agreed` timestamp.
    pub fn commit(&mut self, agreed: Timestamp) {
        let mut order = lock(&ORDER);
        order.waiting.remove(&self.0);
        self.0.0 = self.0.0.max(agreed);
        order.waiting.insert(self.0, None);
        order.clock = order.clock.max(agreed[1]);
        order.notify();
    }

    /// Whether every earlier call has been queued.
    pub fn is_due(&self) -> bool {
        lock(&ORDER).due() == Some(self.0)
    }

    /// Has the thread for messages run `job` when this is due.
    pub fn run_when_due(self, job: Job) -> Result<()> {
        let mut order = lock(&ORDER);
        if !order.has_thread {
            let spawned = spawn("nccl-messages", launch_messages);
            order.has_thread = spawned.is_ok();
            if let Err(error) = spawned {
                drop(order);
                return Err(error);
            }
        }
        order.waiting.insert(self.0, Some((job, self)));
        order.notify();
        Ok(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut order = lock(&ORDER);
        order.waiting.remove(&self.0);
        if let [epoch, 0, _] = self.0.1 {
            order.queued = order.queued.max(epoch);
        }
        order.notify();
    }
}

/// The world has failed, so nothing waits for its collectives any more.
pub fn end_world() {
    let mut order = lock(&ORDER);
    order.queued = u64::MAX;
    order.notify();
}

/// Launches each message alone: NCCL runs a group's sends and receives in an order of its own.
fn launch_messages() {
    let mut order = lock(&ORDER);
    loop {
        let due = order.due().and_then(|key| order.waiting.get_mut(&key)?.take());
        let Some((job, slot)) = due else {
            order = CHANGED.wait(order).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        drop(order);
        _ = catch_unwind(AssertUnwindSafe(job));
        drop(slot);
        order = lock(&ORDER);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_go_by_their_agreed_timestamps_and_wait_for_their_epoch() {
        let (mut first, second) = (Slot::propose(), Slot::propose());
        assert!(!second.is_due(), "the first may yet get an earlier timestamp");

        // A peer has already queued the world's first collective.
        first.commit([1, 100, 0]);
        assert_eq!((first.is_due(), second.is_due()), (false, true));
        drop(second);
        assert!(!first.is_due(), "this rank has not");
        let collective = Slot::of_world();
        assert_eq!((collective.is_due(), first.is_due()), (true, false));
        drop(collective);
        assert!(first.is_due());
        assert!(Slot::propose().timestamp() > first.timestamp());
    }
}
