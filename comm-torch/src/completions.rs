//! The queue that tells Python's threads which calls have ended.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::Wake;

use pyo3::prelude::*;

use crate::work::{Work, lock};

/// A queue of the numbers by which Python identifies calls. The library's threads add a call's
/// number when the call ends. They run no Python code to do so, and so never need the GIL.
#[pyclass(frozen, module = "comm_torch._native")]
pub struct Completions {
    sender: Sender<u64>,
    receiver: Mutex<Receiver<u64>>,
}

/// A waker that adds `number` to the queue.
struct Completion {
    sender: Sender<u64>,
    number: u64,
}

impl Wake for Completion {
    fn wake(self: Arc<Self>) {
        _ = self.sender.send(self.number);
    }
}

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = channel();
        Self { sender, receiver: Mutex::new(receiver) }
    }

    fn put(&self, number: u64) {
        _ = self.sender.send(number);
    }

    /// Adds `number` to the queue when `work` ends. If `work` has already ended, or another thread
    /// is waiting for `work`, the number is added at once.
    ///
    /// Call this only once for each `Work`, since the library keeps only the last waker.
    fn put_at_end(&self, number: u64, work: &Work) {
        let completion = Completion { sender: self.sender.clone(), number };
        if !work.wake_at_end(&Arc::new(completion).into()) {
            self.put(number);
        }
    }

    /// Waits for the next number, with the GIL released.
    fn get(&self, py: Python<'_>) -> u64 {
        // `recv` fails only when all senders are gone, and `self` holds a sender.
        py.detach(|| lock(&self.receiver).recv().unwrap_or_default())
    }
}
