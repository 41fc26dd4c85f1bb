//! A started call, which any number of threads may wait for, and the queue that tells of its end.

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use comm_api::{Error, ErrorKind, Result};
use pyo3::prelude::*;

use crate::error::to_python;
use crate::memory::Borrowed;

/// How a call has ended. A receive gives its sender.
type Outcome = Result<Option<usize>>;

/// The library's `Work`, whatever its buffers.
pub trait Pending: Send {
    fn is_done(&self) -> bool;
    fn wait(self: Box<Self>) -> Outcome;
    fn poll(&mut self, waker: &Waker) -> Poll<Outcome>;
    /// Gives the call back unless it is a receive that has not matched.
    fn cancel(self: Box<Self>) -> Option<Box<dyn Pending>>;
    /// Lets the call go on. A receive then still fills its tensor, which a drop would stop.
    fn detach(self: Box<Self>);
}

pub fn pending<B: Send + 'static>(work: comm_api::Work<B>) -> Box<dyn Pending> {
    pending_with(work, |_| Ok(None))
}

/// `outcome` reads what the call gives back.
pub fn pending_with<B: Send + 'static>(
    work: comm_api::Work<B>,
    outcome: impl Fn(B) -> Outcome + Send + 'static,
) -> Box<dyn Pending> {
    Box::new((work, outcome))
}

impl<B: Send + 'static, F: Fn(B) -> Outcome + Send + 'static> Pending for (comm_api::Work<B>, F) {
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    fn wait(self: Box<Self>) -> Outcome {
        self.0.wait().and_then(self.1)
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Outcome> {
        Pin::new(&mut self.0).poll(&mut Context::from_waker(waker)).map(|it| it.and_then(&self.1))
    }

    fn cancel(self: Box<Self>) -> Option<Box<dyn Pending>> {
        let (work, outcome) = *self;
        work.cancel().err().map(|work| pending_with(work, outcome))
    }

    fn detach(self: Box<Self>) {
        self.0.detach();
    }
}

#[pyclass(frozen, module = "comm_torch._native")]
pub struct Work {
    /// Whoever takes it sets `outcome`. It is locked only with the GIL, so a forked child finds it free.
    running: Mutex<Option<(Box<dyn Pending>, Borrowed)>>,
    outcome: OnceLock<Outcome>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Work {
    pub fn new(call: Box<dyn Pending>, borrowed: Borrowed) -> Self {
        Self { running: Mutex::new(Some((call, borrowed))), outcome: OnceLock::new() }
    }

    /// Has `waker` woken when the call ends. Returns false if it has, or if a thread is waiting for it.
    fn wake_at_end(&self, waker: &Waker) -> bool {
        let mut running = lock(&self.running);
        let Some((call, _)) = &mut *running else { return false };
        let Poll::Ready(outcome) = call.poll(waker) else { return true };
        _ = self.outcome.set(outcome);
        // Freeing a tensor may run Python, so the lock goes first.
        let ended = running.take();
        drop((running, ended));
        false
    }
}

#[pymethods]
impl Work {
    fn is_done(&self) -> bool {
        self.outcome.get().is_some()
            || lock(&self.running).as_ref().is_some_and(|it| it.0.is_done())
    }

    /// Returns the sender, if it is a receive.
    fn wait(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        let (call, _borrowed) = lock(&self.running).take().unzip();
        let outcome = py.detach(|| match call {
            Some(call) => self.outcome.get_or_init(|| call.wait()),
            None => self.outcome.wait(),
        });
        outcome.clone().map_err(|error| to_python(py, &error))
    }

    /// Withdraws a receive that has not matched. It then fails with `cause`.
    fn cancel(&self, cause: &str) {
        let mut running = lock(&self.running);
        let Some((call, borrowed)) = running.take() else { return };
        match call.cancel() {
            Some(call) => *running = Some((call, borrowed)),
            None => {
                _ = self.outcome.set(Err(Error::new(ErrorKind::Backend, cause)));
                drop(running);
            }
        }
    }
}

impl Drop for Work {
    /// A call goes on without its work, so its tensors must too.
    fn drop(&mut self) {
        let Some((mut call, borrowed)) = lock(&self.running).take() else { return };
        if !call.is_done() {
            let release = Arc::new(Release(Mutex::new(ManuallyDrop::new(borrowed))));
            if call.poll(&release.clone().into()).is_ready() {
                release.wake();
            }
        }
        call.detach();
    }
}

/// Frees a call's tensors when it is woken, and never otherwise.
struct Release(Mutex<ManuallyDrop<Borrowed>>);

impl Wake for Release {
    fn wake(self: Arc<Self>) {
        let _borrowed = std::mem::take(&mut **lock(&self.0));
    }
}

/// A queue of numbers that stand for calls which have ended. The library's threads fill it, and so never
/// need the GIL.
#[pyclass(frozen, module = "comm_torch._native")]
pub struct Completions(Sender<u64>, Mutex<Receiver<u64>>);

struct Completion(Sender<u64>, u64);

impl Wake for Completion {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(self.1);
    }
}

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = channel();
        Self(sender, Mutex::new(receiver))
    }

    fn put(&self, number: u64) {
        _ = self.0.send(number);
    }

    /// Puts `number` when `work` ends, or at once if another thread is waiting for it.
    fn put_at_end(&self, number: u64, work: &Work) {
        if !work.wake_at_end(&Arc::new(Completion(self.0.clone(), number)).into()) {
            self.put(number);
        }
    }

    fn get(&self, py: Python<'_>) -> u64 {
        // `self` has a sender, so there is no error.
        py.detach(|| lock(&self.1).recv().unwrap_or_default())
    }
}
