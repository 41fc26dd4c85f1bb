//! One order, on every rank, for all that a world and its groups queue on NCCL.
//!
//! Threads reach NCCL in an arbitrary order. If one rank queues A before B and another rank queues
//! B before A, on a shared stream or communicator, both ranks wait for ever. So once all of a
//! call's ranks have arrived, they run Skeen's protocol: each rank proposes a timestamp later than
//! any that it has seen, and the latest proposal becomes the call's timestamp. Every rank then
//! queues its calls in timestamp order. A call that is still waiting for a rank to arrive has no
//! timestamp yet, and so delays no other call.
//!
//! The world's collectives need no proposals, since every rank makes them in the same order. Each
//! of these collectives begins an *epoch*. A timestamp has three words: the epoch, a count, and a
//! number that tells ranks apart. The count is 0 only for the collective that begins the epoch.
//! Each world has its own epochs, and so its own order.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use comm_core::Result;
use comm_core::backend::Timestamp;
use comm_core::base::{lock, nonce};
use comm_core::process::spawn;

type Job = Box<dyn FnOnce() + Send>;

/// The count in the timestamp of a collective of the world. Every other call has a higher count.
const BEGINS_EPOCH: u64 = 0;

/// What the waiting calls are sorted by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// The earliest timestamp that the call can still get: this rank's proposal at first, and later
    /// the agreed timestamp.
    timestamp: Timestamp,
    /// This rank's proposal, which tells the call from all others.
    proposal: Timestamp,
}

/// The calls that are waiting for their turns.
#[derive(Default)]
struct Line {
    /// The highest count that this rank has proposed, or has seen in an agreed timestamp.
    clock: u64,
    /// How many of the world's collectives have got a timestamp. This is the current epoch.
    entered: u64,
    /// How many of the world's collectives have been queued on NCCL.
    queued: u64,
    /// The calls that have not been queued yet. For a message whose timestamp is agreed, the value
    /// holds the job that launches the message. For a collective the value is `None`, since the
    /// calling thread launches the collective itself.
    waiting: BTreeMap<Key, Option<(Job, Slot)>>,
    has_thread: bool,
    is_dropped: bool,
}

impl Line {
    /// The call whose turn it is. That is the earliest waiting call, unless the collective that
    /// begins the call's epoch has not been queued yet.
    fn due(&self) -> Option<Key> {
        let (&key, _) = self.waiting.first_key_value()?;
        let [epoch, count, _] = key.timestamp;
        if count == BEGINS_EPOCH || epoch <= self.queued { Some(key) } else { None }
    }

    /// Takes the job of the call that is due, if that call is a message.
    fn take_due_message(&mut self) -> Option<(Job, Slot)> {
        let key = self.due()?;
        self.waiting.get_mut(&key)?.take()
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<Line>,
    /// Signalled when a launch may have become due.
    changed: Condvar,
}

impl Shared {
    /// Changes the waiting calls, and wakes the thread for messages if it may have work now.
    fn change<T>(&self, change: impl FnOnce(&mut Line) -> T) -> T {
        let mut state = lock(&self.state);
        let value = change(&mut state);
        let is_message_first = state.waiting.values().next().is_some_and(|job| job.is_some());
        if state.is_dropped || is_message_first {
            self.changed.notify_one();
        }
        value
    }

    /// The body of the thread that launches messages, each in its turn.
    fn launch_messages(&self) {
        let mut state = lock(&self.state);
        while !state.is_dropped {
            let Some((job, slot)) = state.take_due_message() else {
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(state);
            // A job's panic must not end this thread, which launches all later messages too.
            _ = catch_unwind(AssertUnwindSafe(job));
            drop(slot);
            state = lock(&self.state);
        }
    }
}

/// One rank's view of the order. Dropping it ends its thread.
pub struct Order {
    shared: Arc<Shared>,
    /// A random number. It is the last word of this rank's proposals, so that they differ from
    /// other ranks' proposals.
    own: u64,
}

impl Order {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { shared: Arc::default(), own: nonce() })
    }

    /// The place of the world's next collective, which all its ranks have entered.
    pub fn of_world(&self) -> Slot {
        self.enter(|state| {
            state.entered += 1;
            [state.entered, BEGINS_EPOCH, 0]
        })
    }

    /// Proposes a timestamp later than every timestamp that this rank has seen.
    pub fn propose(&self) -> Slot {
        self.enter(|state| {
            state.clock = state.clock.saturating_add(1);
            [state.entered, state.clock, self.own]
        })
    }

    fn enter(&self, next: impl FnOnce(&mut Line) -> Timestamp) -> Slot {
        let mut state = lock(&self.shared.state);
        let timestamp = next(&mut state);
        let key = Key { timestamp, proposal: timestamp };
        state.waiting.insert(key, None);
        Slot { order: self.shared.clone(), key }
    }

    /// Counts every collective of the world as queued. This is called when the world has failed, so
    /// that no call waits for a collective that will never be queued.
    pub fn end_world(&self) {
        self.shared.change(|state| state.queued = u64::MAX);
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        self.shared.change(|state| state.is_dropped = true);
    }
}

/// A call's place in the order. Dropping it allows later calls to be queued.
pub struct Slot {
    order: Arc<Shared>,
    key: Key,
}

impl Slot {
    pub fn timestamp(&self) -> Timestamp {
        self.key.timestamp
    }

    /// Replaces the proposal with the `agreed` timestamp.
    pub fn commit(&mut self, agreed: Timestamp) {
        self.order.change(|state| {
            state.waiting.remove(&self.key);
            self.key.timestamp = self.key.timestamp.max(agreed);
            state.waiting.insert(self.key, None);
            let [_, agreed_count, _] = agreed;
            state.clock = state.clock.max(agreed_count);
        });
    }

    /// Whether every earlier call has been queued.
    pub fn is_due(&self) -> bool {
        lock(&self.order.state).due() == Some(self.key)
    }

    /// Has the message thread run `job` when this slot is due, starting that thread on first use.
    /// The job must keep the `Order` alive.
    pub fn run_when_due(self, job: Job) -> Result<()> {
        let order = self.order.clone();
        order.change(|state| {
            if !state.has_thread {
                let order = order.clone();
                spawn("nccl-messages", move || order.launch_messages())?;
                state.has_thread = true;
            }
            Result::Ok(())
        })?;
        order.change(|state| state.waiting.insert(self.key, Some((job, self))));
        Ok(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.order.change(|state| {
            state.waiting.remove(&self.key);
            let [epoch, count, _] = self.key.proposal;
            if count == BEGINS_EPOCH {
                state.queued = state.queued.max(epoch);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use comm_core::wait::sleep_until;

    use super::*;

    #[test]
    fn calls_go_by_their_agreed_timestamps_and_wait_for_their_epoch() {
        let order = Order::new();
        let (mut first, second) = (order.propose(), order.propose());
        assert!(!second.is_due(), "the first may yet get an earlier timestamp");

        // A peer has already queued the world's first collective.
        first.commit([1, 100, 0]);
        assert_eq!((first.is_due(), second.is_due()), (false, true));
        drop(second);
        assert!(!first.is_due(), "this rank has not");
        let collective = order.of_world();
        assert_eq!((collective.is_due(), first.is_due()), (true, false));
        drop(collective);
        assert!(first.is_due());
        assert!(order.propose().timestamp() > first.timestamp());
    }

    #[test]
    fn the_thread_runs_the_last_job_and_ends() {
        let (order, (sender, ran)) = (Order::new(), std::sync::mpsc::channel());
        let (shared, slot) = (Arc::downgrade(&order.shared), order.propose());
        slot.run_when_due(Box::new(move || sender.send(order.own).unwrap())).unwrap();
        assert!(
            sleep_until(Some(std::time::Duration::from_secs(60)), || shared.strong_count() == 0)
        );
        ran.try_recv().unwrap();
    }
}
