//! What a rank's waiting threads sleep on, and how a transport wakes them.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::thread::Thread;
use std::time::Duration;

use comm_local::{MessageBell, NodeBell};

/// Wakes a rank's sleeping threads when something may have arrived.
#[derive(Default)]
pub struct Bell {
    /// The bell in this machine's shared memory, if the rank shares memory with others. The ranks
    /// on this machine ring that bell, so the network must ring the same one.
    pub shared: OnceLock<NodeBell>,
    /// `armed` and `rung` are the two words of a [`MessageBell`] in this process's own memory,
    /// which is used while `shared` is not set.
    armed: AtomicU32,
    rung: AtomicU32,
    /// How many of the program's threads are asleep. Each reads the network when it wakes.
    sleepers: AtomicUsize,
    /// The hub's background thread, which reads the network when none of the program's threads is
    /// waiting in a call.
    pub hub_thread: OnceLock<Thread>,
}

impl Bell {
    /// The bell in shared memory if there is one, and otherwise this process's own.
    fn current(&self) -> MessageBell<'_> {
        match self.shared.get() {
            Some(shared) => shared.get(),
            None => MessageBell { armed: &self.armed, rung: &self.rung },
        }
    }

    /// Calls `is_ready`, and unless that returns true, sleeps until the bell rings or `limit` has
    /// passed. The bell is armed first, so a ring that comes during `is_ready` is not missed.
    pub fn sleep_unless(&self, limit: Duration, is_ready: impl FnOnce() -> bool) {
        self.sleepers.fetch_add(1, SeqCst);
        self.current().sleep_unless(limit, is_ready);
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Wakes the threads that are asleep in [`sleep_unless`](Self::sleep_unless).
    pub fn ring(&self) {
        self.current().ring();
    }

    pub fn wake_hub_thread(&self) {
        if let Some(hub_thread) = self.hub_thread.get() {
            hub_thread.unpark();
        }
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    /// Wakes the program's sleeping threads, or the hub's thread if none is asleep. `sleepers` may
    /// still count a thread that has just woken. Then nobody is woken, but the hub's thread reads
    /// the network at its next tick.
    fn wake_by_ref(self: &Arc<Self>) {
        if self.sleepers.load(SeqCst) == 0 {
            self.wake_hub_thread();
        }
        self.ring();
    }
}
