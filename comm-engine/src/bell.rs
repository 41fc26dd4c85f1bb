//! What a rank's waiting threads sleep on, and how a transport wakes them.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::thread::Thread;
use std::time::Duration;

use comm_local::{MessageBell, NodeBell};

#[derive(Default)]
pub struct Bell {
    /// The bell in this machine's shared memory, if the rank has any. All a rank's groups must have one
    /// bell, and the ranks on this machine ring that one.
    pub shared: OnceLock<NodeBell>,
    /// The words of the bell that serves otherwise.
    armed: AtomicU32,
    rung: AtomicU32,
    /// How many of the program's threads are asleep. Each reads the network when it wakes.
    sleepers: AtomicUsize,
    /// The thread that reads the network when none of those is there to.
    pub reader: OnceLock<Thread>,
}

impl Bell {
    fn current(&self) -> MessageBell<'_> {
        self.shared
            .get()
            .map_or(MessageBell { armed: &self.armed, rung: &self.rung }, NodeBell::get)
    }

    /// Sleeps until the bell rings or `limit` has passed, unless `look` finds something.
    pub fn sleep_unless(&self, limit: Duration, look: impl FnOnce() -> bool) {
        self.sleepers.fetch_add(1, SeqCst);
        self.current().sleep_unless(limit, look);
        self.sleepers.fetch_sub(1, SeqCst);
    }

    pub fn ring(&self) {
        self.current().ring();
    }

    pub fn wake_reader(&self) {
        if let Some(reader) = self.reader.get() {
            reader.unpark();
        }
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    /// The count of sleepers is only a hint. If it misleads, the reader finds the news at its next tick.
    fn wake_by_ref(self: &Arc<Self>) {
        if self.sleepers.load(SeqCst) == 0 {
            self.wake_reader();
        }
        self.ring();
    }
}
