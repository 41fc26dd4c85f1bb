//! The queue that tells Python's threads which calls have ended.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::Wake;

use pyo3::prelude::*;

use crate::work::{Work, lock};

/// A queue of numbers that stand for calls. The library's threads fill it, and so never need the GIL.
#[pyclass(frozen, module = "comm_torch._native")]
pub struct Completions {
    sender: Sender<u64>,
    receiver: Mutex<Receiver<u64>>,
}

/// Puts a number in the queue when it is woken.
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

    /// Puts `number` when `work` ends, or at once if another thread is waiting for it.
    ///
    /// Call it only once for a work, since the library keeps only the last waker.
    fn put_at_end(&self, number: u64, work: &Work) {
        let completion = Completion { sender: self.sender.clone(), number };
        if !work.wake_at_end(&Arc::new(completion).into()) {
            self.put(number);
        }
    }

    fn get(&self, py: Python<'_>) -> u64 {
        // `self` has a sender, so there is no error.
        py.detach(|| lock(&self.receiver).recv().unwrap_or_default())
    }
}
