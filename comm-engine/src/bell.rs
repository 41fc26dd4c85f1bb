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
    /// `armed` and `rung` make up a private bell, which is used if there is no shared one.
    armed: AtomicU32,
    rung: AtomicU32,
    /// How many of the program's threads are asleep. Each reads the network when it wakes.
    sleepers: AtomicUsize,
    /// The hub's thread. It is called the reader because it reads the network when none of the
    /// program's threads is waiting in a call.
    pub reader: OnceLock<Thread>,
}

impl Bell {
    fn current(&self) -> MessageBell<'_> {
        match self.shared.get() {
            Some(shared) => shared.get(),
            None => MessageBell { armed: &self.armed, rung: &self.rung },
        }
    }

    /// Arms the bell, and calls `look`. Unless `look` returns true, it then sleeps until the bell
    /// rings or `limit` has passed. A ring that comes during `look` is not missed.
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

    /// Wakes the program's sleeping threads, or the hub's thread if none is asleep. `sleepers` may
    /// still count a thread that has just woken. Then nobody is woken, but the hub's thread reads
    /// the network at its next tick.
    fn wake_by_ref(self: &Arc<Self>) {
        if self.sleepers.load(SeqCst) == 0 {
            self.wake_reader();
        }
        self.ring();
    }
}
